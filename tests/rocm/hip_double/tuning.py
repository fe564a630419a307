"""`tune` against the double: the simulator runs each launch, which advances a made-up clock."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scenarios import hip, host  # noqa: F401

import jax_mxmma as mx
from jax_mxmma.__main__ import main
from jax_mxmma._backends import extension
from jax_mxmma._commands import tune
from jax_mxmma._gpu import tuned
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.kernels.selecting import TUNED
from jax_mxmma._rocm.simulator import simulate

CHIP = CHIPS["gfx950"]


@dataclasses.dataclass
class Gpu:
    """The later a product's kernel is first launched, the faster it is."""

    kernels: dict = dataclasses.field(default_factory=dict)
    launched: list = dataclasses.field(default_factory=list)
    spoiled: tuple = ()
    clock: float = 0.0

    def run(self, launch):
        kernel = self.kernels[launch.code_object, launch.grid]
        memory = launch.buffers([x.nbytes for x in (*kernel.inputs, *kernel.outputs)])
        inputs = {x.name: data for x, data in zip(kernel.inputs, memory, strict=False)}
        results = simulate(kernel, inputs).outputs.values()
        for target, result in zip(memory[len(inputs) :], results, strict=True):
            target[:] = result.ravel().view(np.uint8)
        if kernel.outputs[0].name not in ("out", "partial_sums"):
            return
        if launch.code_object not in self.launched:
            self.launched.append(launch.code_object)
        number = self.launched.index(launch.code_object)
        self.clock += 1e-6 * (100 - number)
        if number in self.spoiled:
            memory[-1][-4] ^= 1  # The lowest bit of the last element.


@pytest.fixture
def gpu(hip, monkeypatch, tmp_path):  # noqa: F811
    gpu, attributes = Gpu(), extension.kernel_attributes

    def noted(kernel, code_object):
        gpu.kernels[code_object, kernel.grid] = kernel
        return attributes(kernel, code_object)

    hip.run = gpu.run
    monkeypatch.setattr(extension, "kernel_attributes", noted)
    monkeypatch.setattr(tune, "_amd_gpu", lambda: jax.devices()[0])
    monkeypatch.setattr(tune, "perf_counter", lambda: gpu.clock)
    monkeypatch.setattr(tune, "_MOST_COPIES", 2)
    monkeypatch.setattr(tuned, "path", lambda chip: tmp_path / f"{chip.name}.json")
    monkeypatch.setenv("JAX_MXMMA_CHIP", CHIP.name)
    jax.clear_caches()
    return gpu


def run_tune(options):
    return main(["tune", "--rounds", "1", "--candidates", "2", *options.split()])


def code_objects(gpu, call, *shapes):
    """Those of a public call, as it is lowered for ROCm."""
    gpu.kernels.clear()
    arrays = [jax.ShapeDtypeStruct(*shape) for shape in shapes]
    jax.jit(call).trace(*arrays).lower(lowering_platforms=("rocm",))
    return [code for code, _ in gpu.kernels]


def mxfp4(*rows):
    return [((*rows, 128 // count), jnp.uint8) for count in (2, 32)]


@pytest.mark.parametrize(
    ("options", "call", "shapes"),
    [
        ("--shape 3,40,128", mx.scaled_matmul, [*mxfp4(3), *mxfp4(40)]),
        ("--shape 3,40,128 --batch 6", mx.scaled_matmul, [*mxfp4(6, 3), *mxfp4(6, 40)]),
        ("--shape 3,40,128 --batch 2", mx.scaled_matmul, [*mxfp4(2, 3, 1), *mxfp4(2, 1, 40)]),
        ("--shape 3,40,128 --grouped 2", mx.grouped_matmul,
         [*mxfp4(3), *mxfp4(2, 40), ((2,), jnp.int32)]),
        ("--shape 3,40,128 --gathered 2", mx.gather_matmul,
         [*mxfp4(3, 1), *mxfp4(2, 40), ((3,), jnp.int32)]),
    ],
)  # fmt: skip
def test_a_later_call_gets_the_fastest(gpu, capsys, options, call, shapes):
    assert run_tune(options) == 0
    assert len(gpu.launched) == 2 and " 99.0 " in capsys.readouterr().out
    assert code_objects(gpu, call, *shapes) == gpu.launched[-1:]


def test_one_wrong_bit_rules_out_the_fastest(gpu, capsys):
    gpu.spoiled = (1,)
    assert run_tune("--shape 3,40,128") == 1
    assert capsys.readouterr().out.count("WRONG") == 2
    assert len(TUNED.read(CHIP)) == 1
    assert code_objects(gpu, mx.scaled_matmul, *mxfp4(3), *mxfp4(40)) == gpu.launched[:1]


def test_nothing_is_kept_if_all_are_wrong(gpu):
    gpu.spoiled = (0, 1)
    assert run_tune("--shape 3,40,128") == 1
    assert not tuned.path(CHIP).exists()


def test_expanding_beforehand_can_win(gpu):
    assert run_tune("--shape 20,16,64 --a fp8_row --b nvfp4") == 0
    (config,) = json.loads(tuned.path(CHIP).read_text())["configs"].values()
    assert mx.KernelConfig.parse(config).expand != "neither"
