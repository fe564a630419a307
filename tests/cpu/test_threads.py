import os
import subprocess
import sys

from reference import __file__ as reference_file

SCRIPT = """
import concurrent.futures, hashlib, os, time
import jax
import numpy as np
from reference import random_operand
import jax_mxmma as mx
from jax_mxmma._backends import cpu

rng, digest = np.random.default_rng(0), hashlib.sha256()
products = [
    (*random_operand(rng, a, (m, 4160)), *random_operand(rng, "mxfp4", (333, 4160)))
    for a, m in [("mxfp4", 2), ("bfloat16", 3), ("mxfp4", 530), ("mxfp8_e4m3", 300)]
]
# A row with NaN is summed again, which must not change the rows that were read beside it.
data, scale = random_operand(rng, "mxfp8_e4m3", (512, 4160))
data[5, 7] = np.nan
products.append((*random_operand(rng, "float32", (1, 4160)), data, scale))
across = [
    (rng.standard_normal((m, n), np.float32), mx.quantize(rng.random((n, k), np.float32), "nvfp4"))
    for m, n, k in [(1, 9000, 96), (9, 2100, 900), (300, 300, 700)]
]
for name in cpu.instruction_sets():
    os.environ["JAX_MXMMA_CPU_ISA"] = name
    jax.clear_caches()
    for operands in products:
        digest.update(np.asarray(mx.scaled_matmul(*operands)).tobytes())
    for x, q in across:
        digest.update(np.asarray(x @ q).tobytes())
# Calls that overlap share the crew.
expected = [np.asarray(mx.scaled_matmul(*operands)) for operands in products[:2]]
def is_right(i):
    return np.array_equal(mx.scaled_matmul(*products[i % 2]), expected[i % 2])
with concurrent.futures.ThreadPoolExecutor(12) as pool:
    assert all(pool.map(is_right, range(400)))
time.sleep(0.1)
before = time.process_time()
time.sleep(0.3)
print(digest.hexdigest(), len(os.listdir("/proc/self/task")), time.process_time() - before)
"""


def run_with(threads):
    folder = os.path.dirname(reference_file)
    environment = {"PJRT_NPROC": str(threads), "PYTHONPATH": folder, "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-P", "-c", SCRIPT]
    return subprocess.check_output(command, env=os.environ | environment).split()


def test_same_bits_for_any_number_of_threads_which_then_sleep():
    (one, few_threads, _), (seven, more_threads, idle_seconds) = run_with(1), run_with(7)
    assert int(more_threads) >= int(few_threads) + 6
    assert one == seven
    assert float(idle_seconds) < 0.03
