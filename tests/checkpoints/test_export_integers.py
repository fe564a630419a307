"""`export` writes integer formats as compressed-tensors does, and refuses what it cannot hold."""

import checkpoint_files as files
import numpy as np
import pytest
import reference
from exported import Exported, weight

import jax_mxmma as mx

pytestmark = pytest.mark.filterwarnings("error")

FAMILIES = [name for name in reference.INTEGERS if name.count("_") == 1]


def integers(rng, family, *shape, dtype="bfloat16", offsets=False):
    """Random codes, zero points, and scales of either sign; and the values that they stand for."""
    element, _, block = family.partition("_")
    bits, (*rows, k) = int(element[-1]), shape
    size = k if block == "row" else int(block[2:])
    codes = rng.integers(2**bits, size=(*rows, k + k % 2 * (bits == 4)), dtype=np.uint8)
    data = codes[..., ::2] | codes[..., 1::2] << 4 if bits == 4 else codes
    # With three bits of its own, a scale times a zero point is exact in float16.
    blocks = (*rows, -(-k // size))
    scale = rng.integers(-7, 8, blocks) * 2.0 ** rng.integers(-9, 0, blocks)
    codes, zero, extra = codes[..., :k].astype(int), np.zeros(blocks), {}
    if element.startswith("u"):
        zero = rng.integers(2**bits, size=blocks, dtype=np.uint8)
        extra = {"offset": (-scale * zero).astype(dtype)} if offsets else {"zero_point": zero}
    else:
        codes -= (codes >> (bits - 1)) << bits
    values = (codes - zero.repeat(size, -1)[..., :k]) * scale.repeat(size, -1)[..., :k]
    return mx.MXArray(data, scale.astype(dtype), format=family, shape=shape, **extra), values


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_in_each_scale_type(family, rng, tmp_path):
    """Neither the zero points of 13 rows nor a row of 101 codes fill their last word."""
    shape = 13, 101 if family.endswith("row") else 256
    made = {x: integers(rng, family, *shape, dtype=x) for x in ("bfloat16", "float16", "float32")}
    tensors = {f"{dtype}.weight": q for dtype, (q, _) in made.items()}
    out = Exported(tmp_path, tensors | {"flax.weight": made["float16"][0].T})
    assert out.quantization["format"] == "pack-quantized"
    assert out.group("flax")["input_activations"] is None
    np.testing.assert_array_equal(out.values("flax"), made["float16"][1])
    for dtype, (_, values) in made.items():
        assert out.stored[f"{dtype}.weight_scale"].dtype == dtype
        assert (f"{dtype}.weight_zero_point" in out.stored) == family.startswith("u")
        np.testing.assert_array_equal(out.values(dtype), values)
    np.testing.assert_array_equal(mx.dequantize(mx.load(tmp_path)["float32.weight"]), values)


@pytest.mark.parametrize(
    ("source", "layer"),
    [("packed", f"{x}_proj") for x in ("q", "k", "v", "o")] + [("w8a8", "q_proj")],
)
def test_llm_compressors_layers_come_back_as_it_wrote_them(source, layer, tmp_path):
    folder = files.DATA / f"llm-compressor-{source}"
    tensors = mx.load(folder, f"*.{layer}.weight")
    out = Exported(tmp_path, tensors, {"round_inputs": source == "w8a8"})
    theirs = files.read(folder / "model.safetensors")[0]
    files.assert_same_bits(out.stored, {n: x for n, x in theirs.items() if f".{layer}.w" in n})


@pytest.mark.parametrize("family", ["uint4_1x32", "uint8_row"])
def test_offsets_that_are_whole_zero_points_become_those(family, rng, tmp_path):
    q, values = integers(rng, family, 40, 64, dtype="float16", offsets=True)
    assert (np.asarray(q.scale) == 0).any()
    np.testing.assert_array_equal(Exported(tmp_path, {"a.weight": q}).values("a"), values)


def test_only_int8_by_row_has_its_inputs_rounded(rng, tmp_path):
    made = {x: integers(rng, x, 5, 64) for x in ("int8_row", "int8_1x32", "uint8_row", "int4_row")}
    tensors = {f"{family}.weight": q for family, (q, _) in made.items()}
    out = Exported(tmp_path, tensors, {"round_inputs": True})
    assert [x for x in made if out.group(x)["input_activations"]] == ["int8_row"]
    assert out.group("int8_row")["format"] == "int-quantized"
    assert out.group("int8_row")["input_activations"] == {
        "type": "int",
        "num_bits": 8,
        "symmetric": True,
        "dynamic": True,
        "strategy": "token",
    }
    assert out.stored["int8_row.weight"].dtype == np.int8
    for family, (_, values) in made.items():
        np.testing.assert_array_equal(out.values(family), values)


def test_each_expert_packs_its_own_zero_points(rng, tmp_path):
    q, values = integers(rng, "uint4_1x32", 2, 20, 64)
    out = Exported(tmp_path, {"experts.gate_up_proj": q})
    for n in range(2):
        np.testing.assert_array_equal(out.values(f"experts.{n}.gate_proj"), values[n, :10])
        np.testing.assert_array_equal(out.values(f"experts.{n}.up_proj"), values[n, 10:])


def test_joined_matrices_need_one_family(rng, tmp_path):
    tensors = {"q_proj.weight": integers(rng, "int4_1x32", 8, 64, dtype="float16")[0]}
    Exported(tmp_path / "a", tensors | {"k_proj.weight": integers(rng, "int4_1x32", 8, 64)[0]})
    with pytest.raises(ValueError, match=r"'q_proj' \(int4_1x32\) and 'k_proj' \(uint4_1x32\)"):
        Exported(tmp_path / "b", tensors | {"k_proj.weight": integers(rng, "uint4_1x32", 8, 64)[0]})


def unsigned(scale, **zero):
    """Two blocks, of which the second has the given scale and zero point or offset."""
    dtype = np.uint8 if "zero_point" in zero else np.float32
    zero = {name: np.array([[0, value]], dtype) for name, value in zero.items()}
    data, scale = np.zeros((1, 32), np.uint8), np.float32([[1, scale]])
    return mx.MXArray(data, scale, format="uint4_1x32", shape=(1, 64), **zero)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: unsigned(1, zero_point=16), "zero point of 16; expected 0 to 15.*Quantise"),
        (lambda: unsigned(2, offset=-3), "offset of -3 beside a scale of 2.*Quantise"),
        (lambda: unsigned(1, offset=-3.0000002), "offset of -3.0000002 beside"),
        (lambda: unsigned(2, offset=2), "offset of 2 beside"),
        (lambda: unsigned(2, offset=-32), "offset of -32 beside.*from -15 to 0"),
        (lambda: unsigned(0, offset=-1), "offset of -1 beside a scale of 0"),
        (lambda: unsigned(1, offset=np.nan), "offset of nan"),
        (lambda: unsigned(1, offset=-np.inf), "offset of -inf"),
        (lambda: unsigned(np.nan, zero_point=3), "not finite"),
        (lambda: weight("int4_1x128", 4, 192), "multiple of 128.*smaller blocks or by row"),
    ],
)
def test_what_the_layout_cannot_hold_is_refused(make, message, tmp_path):
    with pytest.raises(ValueError, match=rf"tensors\['a\.weight'\].*{message}"):
        Exported(tmp_path, {"a.weight": make()})
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["a.input_scale", "a.input_zero_point"])
def test_inputs_are_not_calibrated(name, rng, tmp_path):
    tensors = {"a.weight": integers(rng, "int8_row", 4, 32)[0], name: np.ones(1, np.float32)}
    with pytest.raises(ValueError, match=rf"'{name}'\].*beside a int8_row weight.*Without it"):
        Exported(tmp_path, tensors)
