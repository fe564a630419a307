"""From public calls through NVRTC, XLA and the real handler to a double of NVIDIA's driver.

The double keeps the driver's rules, and runs each cubin's source in the simulator.
test_cuda_handler.py runs this file. The rules that both vendors share are in HIP's scenarios.
"""

import ctypes
import dataclasses
import functools
import json

import jax
import numpy as np
import pytest
from launcher import doubles
from reference import (
    assert_by_rows,
    assert_product,
    decode,
    matrix_of_rows,
    random_integers,
    random_operand,
)

import jax_mxmma as mx
from jax_mxmma.__main__ import main
from jax_mxmma._backends import cuda, extension, table
from jax_mxmma._commands import tune
from jax_mxmma._core.formats import F32, FORMATS
from jax_mxmma._core.products import Matmul
from jax_mxmma._cuda import nvrtc, selecting, simulator
from jax_mxmma._cuda.chips import CHIPS
from jax_mxmma._gpu import tuned

INVALID_VALUE, INVALID_HANDLE, NOT_FOUND, CAPTURE_UNSUPPORTED = 1, 400, 500, 900
MAX_DYNAMIC_SHARED_SIZE_BYTES, SWIZZLES = 8, {2: 64, 3: 128}
CHIP = CHIPS["sm_90"]


def numbers(kind, address, count):
    return [*(kind * count).from_address(address)]


class Driver(doubles.Double):
    def __init__(self):
        super().__init__("libcuda.so.1")
        self.kernels, self.allowed = {}, {}

    def cuCtxGetCurrent(self, result):
        ctypes.c_void_p.from_address(result).value = 0xC0000000_00 + self.device

    def cuModuleLoadData(self, result, image):
        if self.capturing:
            return CAPTURE_UNSUPPORTED
        header = ctypes.string_at(image, 64)
        alike = (code for code in self.kernels if code.startswith(header))
        code = next(code for code in alike if ctypes.string_at(image, len(code)) == code)
        return self._make(result, self.device, code)

    def cuModuleUnload(self, module):
        del self._objects[module]

    def cuModuleGetFunction(self, result, module, name):
        device, code = self._objects[module]
        if b"\0.text." + ctypes.string_at(name) + b"\0" not in code:
            return NOT_FOUND
        return self._make(result, device, code)

    def cuFuncSetAttribute(self, function, attribute, value):
        if attribute != MAX_DYNAMIC_SHARED_SIZE_BYTES or value > CHIP.shared_bytes:
            return INVALID_VALUE
        self.allowed[function] = value

    def cuTensorMapEncodeTiled(self, map, type, rank, address, sizes, strides, box, steps, *modes):
        row_bytes, rows = numbers(ctypes.c_uint64, sizes, 2)
        box_bytes, box_rows = numbers(ctypes.c_uint32, box, 2)
        interleave, swizzle, _, fill = modes
        if (
            (type, rank, interleave, fill) != (0, 2, 0, 0)
            or map % 64
            or (address | row_bytes) % 16
            or numbers(ctypes.c_uint64, strides, 1) != [row_bytes]
            or numbers(ctypes.c_uint32, steps, 2) != [1, 1]
            or SWIZZLES.get(swizzle) != box_bytes
        ):
            return INVALID_VALUE
        (ctypes.c_uint64 * 5).from_address(map)[:] = address, rows, row_bytes, box_rows, box_bytes

    def cuLaunchKernel(self, function, *rest):
        *grid, threads, block_y, block_z, shared_bytes, stream, arguments, extra = rest
        device, code = self._objects[function]
        if device != self.device:
            return INVALID_HANDLE
        is_plain = (block_y, block_z, stream, extra) == (1, 1, doubles.STREAM, 0)
        if not is_plain or shared_bytes > self.allowed.get(function, 48 << 10):
            return INVALID_VALUE
        sizes = {"grid": (*grid,), "threads": threads, "shared_bytes": shared_bytes}
        self.launches.append(kernel := dataclasses.replace(self.kernels[code], **sizes))
        simulator.launch(kernel, arguments)

    @property
    def names(self):
        return [kernel.name.removeprefix("mxmma_") for kernel in self.launches]


@pytest.fixture(scope="module")
def host():
    return doubles.register_on_cpu("cuda")


@pytest.fixture(autouse=True)
def cuda_backend_on_the_cpu(host, monkeypatch):
    rows = (dataclasses.replace(x, platform="cpu") for x in table.BACKENDS if x.platform == "cuda")
    monkeypatch.setattr(table, "BACKENDS", (*rows, *table.BACKENDS))
    monkeypatch.setenv("JAX_MXMMA_CHIP", CHIP.name)
    jax.clear_caches()


load_driver = functools.cache(Driver)


@pytest.fixture
def driver(host, monkeypatch):
    driver, compile_kernel = load_driver(), nvrtc.compile_kernel

    def noted(kernel):
        simulator.prepare(kernel)
        driver.kernels[(cubin := compile_kernel(kernel)).code_object] = kernel
        return cubin

    monkeypatch.setattr(nvrtc, "compile_kernel", noted)
    driver.reset(host)
    return driver


def multiply(m, n, format="mxfp4"):
    rng = np.random.default_rng(0)
    a, b = random_operand(rng, "bfloat16", (m, 160)), random_operand(rng, format, (n, 160))
    out = mx.scaled_matmul(*a, *b, b_format=format)
    assert_product(out, np.float64(a[0]), decode(format, *b), 1e-4)


def refused(message):
    return pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message)


def test_a_process_with_no_driver_gets_an_error():
    assert not load_driver.cache_info().currsize, "this test must come first"
    with refused(r"no libcuda\.so\.1.*plugin"):
        multiply(3, 40)


@pytest.mark.parametrize(
    ("m", "format", "names"),
    [
        (3, "mxfp4", ["few_rows"]),
        (150, "mxfp4", ["many_rows"]),
        (150, "mxfp8_e4m3", ["many_rows", "mend"]),
        (150, "mxfp6_e2m3", ["expand", "mend"]),
    ],
)
def test_products_by_default(driver, m, format, names):
    multiply(m, 40, format)
    assert driver.names == names


def test_integers_on_both_sides(driver):
    rng = np.random.default_rng(0)
    x, left = random_integers(rng, "int8_row", (150, 160))
    w, right = random_integers(rng, "uint4_1x64_bf16_offset", (40, 160))
    assert_product(mx.scaled_matmul(x, None, w, None), left, right, 1e-4)
    assert driver.names == ["many_rows", "mend"]


def test_quantising_then_groups_in_a_scan(driver):
    rng, sizes = np.random.default_rng(0), np.int32([70, 9])
    x, w = rng.normal(size=(3, 90, 64)).astype("f"), random_operand(rng, "mxfp4", (2, 24, 64))
    outs = jax.lax.map(lambda x: mx.grouped_matmul(x, None, *w, sizes, a_format="nvfp4"), x)
    for out, rows in zip(outs, x, strict=True):
        live = rows * (np.arange(90) < 79)[:, None]
        rounded = mx.dequantize(mx.quantize(live, "nvfp4", implementation="xla"))
        assert_by_rows(out, rounded, decode("mxfp4", *w), matrix_of_rows(sizes, 90), None, 1e-4)
    assert driver.names == ["peaks", "quantize", "expand", "many_rows"] * 3


def test_loads_once_for_each_context(driver):
    for driver.device in (0, 1, 0, 1):
        multiply(3, 41)
    assert (driver.calls["cuModuleLoadData"], driver.calls["cuLaunchKernel"]) == (2, 4)


FUNCTIONS = "CtxGetCurrent ModuleLoadData ModuleGetFunction FuncSetAttribute TensorMapEncodeTiled"


@pytest.mark.parametrize(("device", "name"), [*enumerate([*FUNCTIONS.split(), "LaunchKernel"], 2)])
def test_a_failure_is_an_xla_error_and_is_not_remembered(driver, device, name):
    driver.device, driver.failing = device, {f"cu{name}": 209}
    with refused(f"many_rows for sm_90: cu{name} failed with CUDA error 209: what CUDA calls it"):
        multiply(150, 40)
    assert driver.calls["cuModuleUnload"] == (name in ("ModuleGetFunction", "FuncSetAttribute"))
    driver.failing = {}
    multiply(150, 40)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("code_object", lambda code: code[:-99], "not a whole CUDA ELF"),
        ("code_object", lambda code: code[:18] + b"\xe0" + code[19:], "not a whole CUDA ELF"),
        ("grid", lambda grid: grid * [1, 65536, 1], "three axes"),
        ("shared_bytes", lambda size: -size, "shared_bytes is out of range"),
        ("tensor_maps", lambda maps: maps[:-1], "tensor map 0 does not describe"),
        ("tensor_maps", lambda maps: maps + (np.arange(8) == 4), "tensor map 1 does not describe"),
        ("tensor_maps", lambda maps: maps * (np.arange(8) != 1), "tensor map 0 does not describe"),
        ("tensor_maps", lambda maps: np.tile(maps, 3), "tensor map 2 does not describe"),
    ],
)
def test_wrong_attributes_never_reach_the_kernel(driver, monkeypatch, name, change, message):
    def changed(*arguments, right=extension.kernel_attributes):
        attributes = right(*arguments)
        return attributes | {name: change(attributes[name])}

    monkeypatch.setattr(extension, "kernel_attributes", changed)
    with refused(message):
        multiply(150, 40)
    assert not driver.launches


def test_tuning_keeps_the_quickest_for_later_calls(driver, monkeypatch, tmp_path, capsys):
    def clock():
        """Only the kernel for few rows takes any time."""
        return 1e-6 * driver.names.count("few_rows")

    monkeypatch.setenv("JAX_MXMMA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cuda, "devices", lambda: jax.devices()[:1])
    monkeypatch.setattr(cuda, "chip_of", lambda device: CHIP)
    monkeypatch.setattr(tune, "perf_counter", clock)
    monkeypatch.setattr(tune, "_MOST_COPIES", 2)
    problem = Matmul(FORMATS["bfloat16"], FORMATS["mxfp4"], F32, 3, 40, 160)
    assert selecting.select(problem, CHIP).route == "few_rows"
    assert (
        main(
            ["tune", "--shape", "3,40,160", "--a", "bfloat16", "--rounds", "1", "--candidates", "3"]
        )
        == 0
    )
    text = capsys.readouterr().out
    assert all(route in text for route in ("few_rows", "many_rows", "expanded"))
    assert [*json.loads(tuned.path(CHIP).read_text())["configs"].values()] == ["expanded"]
    driver.launches.clear()
    multiply(3, 40)
    assert driver.names == ["expand", "mend"]
