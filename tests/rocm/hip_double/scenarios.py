"""The real handler, called by XLA, against the double. test_handler.py runs this file."""

import concurrent.futures
import ctypes
import dataclasses
import functools
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hip_double import Hip
from launcher import doubles
from reference import assert_product, random_buffers

from jax_mxmma._backends import extension, rocm, rocm_devices, table
from jax_mxmma._commands import tune
from jax_mxmma._core.formats import BF16, FORMATS
from jax_mxmma._core.problem import Buffer
from jax_mxmma._core.products import Matmul
from jax_mxmma._gpu.kernel import Kernel
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.kernels.staged.candidates import make_plan
from jax_mxmma._rocm.simulator import simulate
from jax_mxmma._rocm.toolchain.compiler import compile_kernel

SOURCE = "gpu.module @m { gpu.func @add(%a: memref<8xi8>) kernel { gpu.return } }"
SIZES = {"a": 8, "empty": 0, "b": 8, "sum": 8, "difference": 8}
BUFFERS = tuple(Buffer(name, (size,), np.dtype(np.uint8)) for name, size in SIZES.items())
KERNEL = Kernel(SOURCE, "add", "gfx950", 64, (5, 3, 2), 128, BUFFERS[:3], BUFFERS[3:])
OPERANDS = (np.arange(8, dtype=np.uint8), np.zeros((3, 0), np.int8), np.ones(2, np.float32))
EXPECTED = OPERANDS[0] + OPERANDS[2].view(np.uint8)
SERIAL = itertools.count()


load_hip = functools.cache(Hip)


@pytest.fixture(scope="module", autouse=True)
def host():
    return doubles.register_on_cpu("rocm")


@pytest.fixture
def hip(host):
    def add(launch):
        a, _, b, total, difference = launch.buffers(SIZES.values())
        total[:], difference[:] = a + b, a - b

    hip = load_hip()
    hip.reset(host, run=add)
    return hip


def attributes_of(kernel):
    return extension.kernel_attributes(kernel, compile_kernel(kernel).code_object)


@pytest.fixture
def attributes():
    """Those of a kernel that no other test has loaded: the bytes after the ELF file differ."""
    attributes = attributes_of(KERNEL)
    attributes["code_object"] += b"%d" % next(SERIAL)
    return attributes


def call(attributes, operands=OPERANDS, result_bytes=(8, 8), which=0):
    results = [jax.ShapeDtypeStruct((size,), np.uint8) for size in result_bytes]
    attributes = extension.buffer_attributes(KERNEL.inputs, KERNEL.outputs) | attributes
    return jax.ffi.ffi_call(extension.ROCM_TARGET, results)(*operands, **attributes)[which]


def refused(message):
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


def test_a_process_with_no_hip_gets_an_error(attributes):
    assert not load_hip.cache_info().currsize, "this test must come first"
    with refused(r"no libamdhip64\.so\.7.*plugin"):
        call(attributes).block_until_ready()


def test_launches_the_code_object_on_xlas_stream(hip, attributes):
    np.testing.assert_array_equal(call(attributes), EXPECTED)
    (launch,) = hip.launches
    assert (launch.code_object, launch.name) == (compile_kernel(KERNEL).code_object, "add")
    assert (launch.grid, launch.block, launch.stream) == ((5, 3, 2), (128, 1, 1), doubles.STREAM)


def test_every_result_reaches_the_kernel(hip, attributes):
    expected = OPERANDS[0] - OPERANDS[2].view(np.uint8)
    np.testing.assert_array_equal(call(attributes, which=1), expected)


def test_is_declared_safe_in_command_buffers(host):
    # The double also refuses to load during any execute stage, as if that were being captured.
    host.IsCommandBufferCompatible.restype = ctypes.c_bool
    assert host.IsCommandBufferCompatible()


def test_loads_once_for_each_device_and_code_object(hip, attributes):
    twice = jax.jit(
        lambda a: call(attributes, (call(attributes, (a, *OPERANDS[1:])), *OPERANDS[1:]))
    )
    for hip.device in (0, 1, 0, 1):
        twice(OPERANDS[0]).block_until_ready()
        call(attributes).block_until_ready()
    assert [launch.device for launch in hip.launches] == [0, 0, 0, 1, 1, 1] * 2
    assert hip.calls["hipModuleLoadData"] == 2

    other = dataclasses.replace(KERNEL, chip="gfx942")
    call(attributes_of(other)).block_until_ready()
    assert hip.launches[-1].code_object == compile_kernel(other).code_object


def test_threads_that_race_load_once(hip, attributes):
    hip.capturing = False
    run = jax.jit(lambda: call(attributes)).lower().compile()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda _: np.asarray(run()), range(32)))
    np.testing.assert_array_equal(results, [EXPECTED] * 32)
    assert hip.calls["hipModuleLoadData"] == 1


def test_a_kernel_outlives_its_executable(hip, attributes):
    call(attributes).block_until_ready()
    jax.clear_caches()
    hip.device = 1
    np.testing.assert_array_equal(call(attributes), EXPECTED)
    assert hip.calls["hipModuleUnload"] == 0


@pytest.mark.parametrize(
    "function",
    ["hipGetDevice", "hipModuleLoadData", "hipModuleGetFunction", "hipModuleLaunchKernel"],
)
def test_a_hip_failure_is_an_xla_error_and_is_not_remembered(hip, attributes, function):
    hip.failing = {function: 209}
    with refused(f"add for gfx950: {function} failed with HIP error 209: what HIP calls it"):
        call(attributes).block_until_ready()
    assert hip.last_error == 0
    assert hip.calls["hipModuleUnload"] == (function == "hipModuleGetFunction")
    hip.failing = {}
    np.testing.assert_array_equal(call(attributes), EXPECTED)


@pytest.mark.parametrize(
    ("compiled_for", "reported", "revision", "error"),
    [
        ("gfx1250", "gfx1250", 1, None),
        ("gfx1250", "gfx1250", 0, "first silicon; compile for gfx1250-strict"),
        ("gfx1250-strict", "gfx1250", 0, None),
        ("gfx1250-strict", "gfx1250", 1, None),
        ("gfx1250-strict", "gfx1250-strict", 0, None),
        ("gfx1250-strict", "gfx1201", 0, "hipModuleLoadData failed with HIP error 209"),
    ],
)
def test_each_silicon_of_gfx1250_loads_what_it_can_run(
    hip, compiled_for, reported, revision, error
):
    machines = {"gfx1201": 0x4E, "gfx1250": 0x49, "gfx1250-strict": 0xEB}  # From LLVM's ELF.h.
    hip.machine, hip.revisions = machines[reported], {hip.device: revision}
    attributes = attributes_of(dataclasses.replace(KERNEL, chip=compiled_for, wave_size=32))
    attributes["code_object"] += b"%d" % next(SERIAL)
    code = attributes["code_object"]
    # Some versions of LLVM say that XNACK is on, and ROCr knows no such gfx1250.
    assert code[49] & 3 < 2
    if error:
        with refused(error):
            call(attributes).block_until_ready()
        assert not hip.launches
    else:
        np.testing.assert_array_equal(call(attributes), EXPECTED)
        assert code[49:].startswith(hip.launches[0].code_object[49:])
    assert hip.last_error == 0


@pytest.mark.parametrize(
    ("reported", "revisions", "chips"),
    [
        (["gfx1250:sramecc+"], {0: 1}, ["gfx1250"]),
        (["gfx1250"], {0: 0}, ["gfx1250-strict"]),
        (["gfx1250"], {}, ["gfx1250-strict"]),
        (["gfx1250", "gfx1250"], {0: 1, 1: 0}, ["gfx1250-strict"] * 2),
        (["gfx1250", "gfx1250-strict"], {0: 1, 1: 0}, ["gfx1250-strict"] * 2),
        (["gfx950", "gfx1250"], {0: 0, 1: 2}, ["gfx950", "gfx1250"]),
    ],
)
def test_a_gfx1250_gets_strict_kernels_unless_all_are_later(
    hip, monkeypatch, reported, revisions, chips
):
    hip.revisions = revisions
    gpus = [
        types.SimpleNamespace(compute_capability=name, local_hardware_id=number, core_count=256)
        for number, name in enumerate(reported)
    ]
    assert rocm_devices.chip_names(gpus) == chips
    monkeypatch.setattr(rocm, "devices", lambda: gpus)
    monkeypatch.setenv("JAX_MXMMA_CHIP", chips[0])
    assert tune._amd_gpu() is gpus[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"operands": OPERANDS[:2]}, "got 2 inputs; expected 3"),
        ({"operands": OPERANDS * 2}, "got 6 inputs; expected 3"),
        ({"operands": (OPERANDS[0][:7], *OPERANDS[1:])}, ": a has 7 bytes; expected 8"),
        ({"operands": (OPERANDS[0],) * 3}, "empty has 8 bytes; expected 0"),
        ({"operands": (*OPERANDS[:2], np.zeros(8, jnp.float4_e2m1fn))}, ": b .* narrower"),
        ({"result_bytes": (8, 4)}, "difference has 4 bytes; expected 8"),
        ({"result_bytes": (8,)}, "got 1 outputs; expected 2"),
    ],
)
def test_wrong_buffers_never_reach_the_kernel(hip, attributes, arguments, message):
    with refused(message):
        call(attributes, **arguments).block_until_ready()
    assert not hip.launches


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("code_object", lambda code: code[:20], "not a whole AMDGPU ELF"),
        ("code_object", lambda code: code[:-99], "not a whole AMDGPU ELF"),
        ("code_object", lambda code: b"?" + code[1:], "not a whole AMDGPU ELF"),
        ("name", lambda name: name + "_", "hipModuleGetFunction failed with HIP error 500"),
        ("grid", lambda grid: grid[:2], "three axes"),
        ("grid", lambda grid: grid * [1, 0, 1], "three axes"),
        ("grid", lambda grid: grid * [2**25, 1, 1], "three axes"),
        ("grid", lambda grid: grid * [2**60, 1, 1], "three axes"),
        ("threads", lambda threads: threads * 16, "1 to 1024 threads"),
    ],
)
def test_wrong_attributes_never_reach_the_kernel(hip, attributes, name, change, message):
    with refused(message):
        call(attributes | {name: change(attributes[name])}).block_until_ready()
    assert not hip.launches


def test_another_releases_call_never_reaches_the_kernel(hip, attributes):
    with refused(r"made by release 9\.0\+abc of jax_mxmma, and this is"):
        call({"release": "9.0+abc", "new": 1}).block_until_ready()
    assert not hip.launches


@pytest.mark.parametrize("split_k", [1, 2])
def test_a_product_from_the_backend_to_the_launch(hip, monkeypatch, split_k):
    monkeypatch.setenv("JAX_MXMMA_CHIP", "gfx950")
    problem = Matmul(FORMATS["mxfp8_e4m3"], FORMATS["mxfp4"], BF16, 5, 24, 1024, (2,), (1,))
    config = KernelConfig(split_k=split_k)
    kernel = make_plan(problem, "gfx950", config).kernel()

    def run(launch):
        *inputs, out = launch.buffers([x.nbytes for x in (*kernel.inputs, *kernel.outputs)])
        (result,) = simulate(
            kernel, dict(zip(problem.inputs, inputs, strict=True))
        ).outputs.values()
        out[:] = result.ravel().view(np.uint8)

    hip.run = run
    buffers, a, b = random_buffers(np.random.default_rng(0), problem)
    outputs = jax.jit(lambda x: table.lower(problem, x, "rocm", "native", config))(buffers)
    assert_product(outputs["out"], a, b)
    (launch,) = hip.launches
    assert (launch.code_object, launch.grid) == (compile_kernel(kernel).code_object, kernel.grid)
