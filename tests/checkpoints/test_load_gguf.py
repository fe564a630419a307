"""GGUF's multipliers, the types of other writers, and its order of rows."""

import struct

import checkpoint_files as files
import gguf
import ml_dtypes
import numpy as np
import pytest
from checkpoint_files import assert_weight, refusal
from gguf import GGMLQuantizationType as Type

import jax_mxmma as mx


@pytest.fixture
def file(tmp_path):
    return tmp_path / "m.gguf"


def renumber(file, name, number):
    """Changes the type of a tensor, which follows its name, its rank and its sizes."""
    raw = bytearray(file.read_bytes())
    at = raw.index(name.encode()) + len(name)
    struct.pack_into("<I", raw, at + 4 + 8 * raw[at], number)
    file.write_bytes(raw)


def test_nvfp4_with_its_multipliers(rng, file):
    blocks = rng.integers(0, 256, (3, 5, 2, 36), np.uint8)
    blocks[..., :4] &= 0x7F
    blocks[0, 0, 0, :2] = 0, 0x7F
    blocks, factors = blocks.reshape(3, 5, 72), np.float32([0.5, 2, 4])
    values = gguf.dequantize(blocks, Type.NVFP4)
    tensors = {
        "exps.weight": (blocks, "NVFP4"),
        "exps.scale": (factors, "F32"),
        "exps.input_scale": (factors, "F32"),
        "q.weight": (blocks[0], "NVFP4"),
        "q.scale": (factors[:1], "F32"),
        "k.weight": (blocks[1], "NVFP4"),
    }
    files.write_gguf(file, tensors)
    loaded = mx.load(file)
    assert list(loaded) == ["exps.input_scale", "exps.weight", "k.weight", "q.weight"]
    assert_weight(loaded["exps.weight"], "nvfp4", values * factors[:, None, None])
    assert_weight(loaded["q.weight"], "nvfp4", values[0] / 2)
    assert_weight(loaded["k.weight"], "nvfp4", values[1])
    assert list(mx.load(file, "*.scale")) == ["exps.scale", "q.scale"]


@pytest.mark.parametrize("kind", ["F32", "F16", "BF16", "Q8_0", "Q4_1"])
def test_a_multiplier_beside_a_type_that_is_expanded(kind, rng, file):
    x, factors = files.varied(rng, 3, 5, 64), rng.random(3, np.float32)
    files.write_gguf(file, {"a.weight": (x, kind), "a.scale": (factors, "F32")})
    values = gguf.dequantize(gguf.quantize(x, Type[kind]), Type[kind])
    (weight,) = mx.load(file).values()
    assert_weight(weight, None, values * factors[:, None, None])


@pytest.mark.parametrize(("span", "format"), [(17, "nvfp4"), (18, None)])
def test_mxfp4_with_a_multiplier_is_exact(span, format, rng, file):
    blocks, factors = rng.integers(0, 256, (3, 5, 7, 17), np.uint8), np.float32([0.3, -7.1, 0])
    blocks[..., 0] = rng.integers(90, 140, (3, 5, 1)) + rng.integers(0, span, (3, 5, 7))
    blocks[0, 0, :, 0] = 100 + np.array([0, span, 1, 2, 3, 4, 5])
    blocks[1, 1, 2] = blocks[1, 2] = 0
    blocks = blocks.reshape(3, 5, -1)
    files.write_gguf(file, {"a.weight": (blocks, "MXFP4"), "a.scale": (factors, "F32")})
    (weight,) = mx.load(file).values()
    assert_weight(weight, format, gguf.dequantize(blocks, Type.MXFP4) * factors[:, None, None])


def test_a_scale_of_another_shape(rng, file):
    x = files.varied(rng, 3, 32)
    files.write_gguf(file, {"router.weight": (x, "F32"), "router.scale": (x[0], "F32")})
    files.assert_same_bits(mx.load(file), {"router.weight": x, "router.scale": x[0]})
    files.write_gguf(file, {"a.weight": (x, "Q8_0"), "a.scale": (x[0], "F32")})
    with refusal("a.weight", "'a.scale'", "may change"):
        mx.load(file)


def test_ollamas_mxfp4(rng, file):
    blocks = rng.integers(0, 256, (2, 5, 3, 17), np.uint8)
    blocks[..., 0] = rng.integers(115, 135, (2, 5, 3))
    codes = np.stack([blocks[..., 1:] & 15, blocks[..., 1:] >> 4], -1).reshape(2, 5, 3, 32)
    values = np.float64(codes.view(ml_dtypes.float4_e2m1fn)) * 2.0 ** (blocks[..., :1] - 127.0)
    files.write_gguf(file, {"exps.weight": (blocks.reshape(2, 5, -1), "MXFP4")})
    renumber(file, "exps.weight", 4)
    assert_weight(mx.load(file)["exps.weight"], "mxfp4", values.reshape(2, 5, -1))


@pytest.mark.parametrize("odd", ["first.weight", "last.weight"])
@pytest.mark.parametrize("number", [97, 4, Type.NVFP4, Type.Q4_0])
def test_a_type_that_is_unknown_or_has_another_size_than_ggmls(number, odd, rng, file):
    x = files.varied(rng, 8, 64)
    tensors = {"first.weight": (x, "Q8_0"), "norm": (x, "F32"), "last.weight": (x, "Q8_0")}
    files.write_gguf(file, tensors)
    renumber(file, odd, number)
    with refusal(file, odd, f"type {int(number)}", "names="):
        mx.load(file)
    assert len(mx.load(file, tensors.keys() - {odd})) == 2
    stored = gguf.quantize(x, Type.Q8_0).ravel()
    np.testing.assert_array_equal(mx.load(file, decode=False)[odd], stored, strict=True)


def test_a_fork_whose_type_is_smaller_than_ggmls(rng, file):
    x = files.varied(rng, 64, 64)
    files.write_gguf(file, {"odd.weight": (x, "Q4_0"), "norm": (x[0], "F32")})
    renumber(file, "odd.weight", Type.Q8_0)
    with refusal("odd.weight", "not ggml's Q8_0"):
        mx.load(file)
    np.testing.assert_array_equal(mx.load(file, "norm")["norm"], x[0])


def test_without_decoding_every_tensor_is_as_stored(rng, file):
    x = files.varied(rng, 3, 5, 64)
    tensors = {f"{kind}.weight": (x, kind) for kind in ("MXFP4", "Q8_0", "F16", "BF16")}
    files.write_gguf(file, tensors | {"Q8_0.scale": (np.float32([2]), "F32")})
    stored = {t.name: np.array(t.data) for t in gguf.GGUFReader(file).tensors}
    stored["BF16.weight"] = stored["BF16.weight"].view(ml_dtypes.bfloat16)
    files.assert_same_bits(mx.load(file, decode=False), stored)


def test_metadata_of_every_kind_and_another_alignment(rng, file):
    x, writer = files.varied(rng, 3, 64), gguf.GGUFWriter(file, "llama")
    writer.add_custom_alignment(256)
    writer.add_token_list([f"{n}" * (n % 9) for n in range(6000)] + ["long" * 40_000, ""])
    writer.add_array("nested", [[1, 2], [3]])
    for kind in (
        "uint8",
        "int8",
        "uint16",
        "int16",
        "int32",
        "float32",
        "bool",
        "int64",
        "float64",
    ):
        getattr(writer, f"add_{kind}")(kind, 1)
    for name in "ab":
        writer.add_tensor(name, gguf.quantize(x, Type.MXFP4), raw_dtype=Type.MXFP4)
    files.finish_gguf(writer)
    values = gguf.dequantize(gguf.quantize(x, Type.MXFP4), Type.MXFP4)
    assert_weight(mx.load(file)["b"], "mxfp4", values)


def test_metadata_that_rotates_inputs(file):
    writer = gguf.GGUFWriter(file, "llama")
    writer.add_uint32("prism.hadamard.version", 1)
    writer.add_tensor("a.weight", np.ones((2, 2), np.float32))
    files.finish_gguf(writer)
    with refusal("a.weight", "prism.hadamard"):
        mx.load(file)


def test_queries_keep_llama_cpps_order_and_the_manual_undoes_it(rng, file):
    heads, size = 3, 8
    original = gguf.quantize(files.varied(rng, heads * size, 64), Type.MXFP4)
    # The converter puts row i of a head's two halves at 2i and 2i + 1.
    order = [h * size + i // 2 + i % 2 * size // 2 for h in range(heads) for i in range(size)]
    files.write_gguf(file, {"blk.0.attn_q.weight": (original[order], "MXFP4")})
    (weight,) = mx.load(file).values()
    values = gguf.dequantize(original, Type.MXFP4)
    assert_weight(weight, "mxfp4", values[order])
    rows = np.arange(heads * size).reshape(heads, -1, 2).mT.ravel()
    assert_weight(weight[rows], "mxfp4", values)
