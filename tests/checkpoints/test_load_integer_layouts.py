"""Integer layouts in sizes and settings that the kept files lack, packed here bit by bit."""

import checkpoint_files as files
import jax
import numpy as np
import pytest
from checkpoint_files import assert_weight, refusal

import jax_mxmma as mx
from jax_mxmma._checkpoints import bit_strings, integers, tensors


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """Small weights then take several pieces and tiles, of which the last are short."""
    monkeypatch.setattr(bit_strings, "_TILE_ROWS", 3)
    monkeypatch.setattr(bit_strings, "_TILE_COLUMNS", 16)
    for module in (integers, tensors):
        monkeypatch.setattr(module, "PIECE_BYTES", 1000)


def words(codes, bits):
    string = (codes[..., None] >> np.arange(bits) & 1).reshape(*codes.shape[:-1], -1)
    string = np.pad(string, [(0, 0)] * (codes.ndim - 1) + [(0, -string.shape[-1] % 32)])
    return np.packbits(string, -1, "little").copy().view(np.int32)


class Layer:
    def __init__(self, rng, bits=4, group=32, shape=(24, 96), symmetric=False, scattered=False):
        (n, k), self.bits, self.group, self.symmetric = shape, bits, group, symmetric
        self.order = np.arange(k) // (k if group == -1 else group)
        grid = (n, self.order[-1] + 1)
        self.order = rng.permutation(self.order) if scattered else self.order
        self.codes = rng.integers(0, 2**bits, shape)
        self.scale = np.float16(rng.standard_normal(grid))
        self.zero = np.full(grid, 2**bits // 2) if symmetric else rng.integers(1, 2**bits, grid)

    @property
    def values(self):
        return (self.codes - self.zero[:, self.order]) * np.float64(self.scale)[:, self.order]

    def gptq(self, less=1, **config):
        parts = {
            "qweight": words(self.codes, self.bits).T,
            "qzeros": words(self.zero.T - less, self.bits),
            "scales": self.scale.T,
            "g_idx": np.int32(self.order),
        }
        own = {"bits": self.bits, "group_size": self.group, "sym": self.symmetric}
        return parts, {"quant_method": "gptq", **own, **config}

    def gptq_v2(self):
        return self.gptq(0, checkpoint_format="gptq_v2")

    def awq(self, **config):
        def pack(x):
            return words(x.T.reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].reshape(x.T.shape), 4)

        parts = {"qweight": pack(self.codes), "qzeros": pack(self.zero), "scales": self.scale.T}
        own = {"bits": 4, "group_size": self.group, "zero_point": not self.symmetric}
        return parts, {"quant_method": "awq", "version": "GEMM", **own, **config}

    def compressed(self, format="pack-quantized", **args):
        parts = {
            "weight_packed": words(self.codes, self.bits),
            "weight_scale": self.scale,
            "weight_shape": np.array(self.codes.shape),
        }
        if not self.symmetric:
            parts["weight_zero_point"] = words(self.zero.T, self.bits).T
        if args.get("actorder") == "group":
            parts["weight_g_idx"] = np.int32(self.order)
        own = {"num_bits": self.bits, "group_size": self.group, "symmetric": self.symmetric}
        groups = {"a": {"targets": ["Linear"], "weights": {"type": "int", **own, **args}}}
        return parts, {
            "quant_method": "compressed-tensors",
            "format": format,
            "config_groups": groups,
        }

    def compressed_bytes(self, **args):
        middle, config = 2**self.bits // 2, self.compressed("int-quantized", **args)[1]
        parts = {"weight": np.int8(self.codes - middle), "weight_scale": self.scale}
        return parts | {"weight_zero_point": np.int8(self.zero - middle)}, config


@pytest.fixture
def load(tmp_path):
    def load(parts, config, layer="a", others=(), **options):
        stored = {f"{layer}.{name}": x for name, x in parts.items()} | dict(others)
        return mx.load(files.write_model(tmp_path, stored, config), **options)[f"{layer}.weight"]

    return load


@pytest.mark.parametrize(
    ("layout", "bits"),
    [
        *(("gptq", 3), ("gptq", 4), ("gptq_v2", 2), ("gptq_v2", 8), ("awq", 4)),
        *(("compressed", 4), ("compressed", 5), ("compressed", 8)),
        *(("compressed_bytes", 4), ("compressed_bytes", 8)),
    ],
)
@pytest.mark.parametrize(
    ("group", "k", "block", "symmetric"),
    [
        (32, 331, "1x32", True),
        (128, 320, "1x128", False),
        (256, 640, "1x128", True),
        (96, 320, "1x32", False),
        (-1, 331, "row", False),
        (512, 320, "row", True),
        (48, 331, None, False),
        (48, 320, None, True),
    ],
)
def test_every_width_and_group(layout, bits, group, k, block, symmetric, rng, load):
    layer = Layer(rng, bits, group, (24, k), symmetric)
    format = block and f"{'' if symmetric else 'u'}int{4 if bits <= 4 else 8}_{block}"
    assert_weight(load(*getattr(layer, layout)()), format, layer.values)


@pytest.mark.parametrize("bits", range(1, 9))
def test_strings_of_bits(bits, rng):
    codes = rng.integers(0, 2**bits, (2, 3, 75))
    found = bit_strings.unpacked(words(codes, bits).view(np.uint8), bits, 75)
    np.testing.assert_array_equal(found, np.uint8(codes), strict=True)


@pytest.mark.parametrize("symmetric", [False, True])
def test_act_order(symmetric, rng, load):
    layer = Layer(rng, symmetric=symmetric, scattered=True)
    for parts, config in (layer.gptq(desc_act=True), layer.compressed(actorder="group")):
        assert_weight(load(parts, config), None, layer.values)
        with refusal("g_idx'", "missing"):
            load({name: x for name, x in parts.items() if "g_idx" not in name}, config)
    # The list of groups counts, whatever the config says.
    assert_weight(load(*layer.gptq(desc_act=False)), None, layer.values)


def test_act_order_that_leaves_groups_together_is_packed(rng, load):
    layer = Layer(rng)
    assert_weight(load(*layer.gptq(desc_act=True)), "uint4_1x32", layer.values)
    assert_weight(load(*layer.compressed(actorder="weight")), "uint4_1x32", layer.values)
    parts, config = layer.compressed(actorder="group")
    parts["weight_g_idx"][:] = -1
    assert_weight(load(parts, config), "uint4_1x32", layer.values)


def test_zero_points_count_whatever_the_config_says(rng, load):
    layer = Layer(rng, symmetric=True)
    layer.zero[-1, -1] = 7
    for written in (layer.gptq(), layer.awq()):
        assert_weight(load(*written), "uint4_1x32", layer.values)


@pytest.mark.parametrize(("bits", "format"), [(4, "uint4_1x32"), (8, None)])
def test_the_highest_code_as_a_zero_point_of_the_first_version(bits, format, rng, load):
    layer = Layer(rng, bits)
    layer.zero[3, 1] = 2**bits
    assert_weight(load(*layer.gptq()), format, layer.values)
    with refusal("'a.qzeros'", "GPTQModel", "gptq_v2"):
        load(*layer.gptq(meta={"quantizer": ["gptqmodel:2.2.0"]}))


def test_the_first_pattern_of_dynamic_that_matches_counts(rng, load):
    layer = Layer(rng, 8, 64, (24, 128))
    dynamic = {"-:up": {}, r"+:.*\.up": {"bits": 8, "group_size": 64}, ".*": {"bits": 2}}
    parts, config = layer.gptq(bits=4, group_size=32, dynamic=dynamic)
    assert_weight(load(parts, config, "mlp.up"), "uint8_1x64", layer.values)
    with refusal("'up.qweight'", "leaves it plain"):
        load(parts, config, "up")


@pytest.mark.parametrize(
    ("layout", "settings", "named"),
    [
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"format": "bitblas"}, "bitblas"),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"bits": 6}, "6 bits"),
        ("gptq", {"rotation": "hadamard"}, "rotation"),
        ("gptq", {"quant_method": "auto-round"}, "auto-round"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("awq", {"bits": 8}, "8 bits"),
        ("awq", {"backend": "llm-awq"}, "backend"),
        ("compressed", {"format": "marlin-24"}, "marlin-24"),
        ("compressed", {"strategy": "tensor_group"}, "tensor_group"),
    ],
)
def test_a_layout_that_we_do_not_know(layout, settings, named, rng, load):
    with refusal("model.safetensors", "tensor 'a.", "unsupported", named):
        load(*getattr(Layer(rng), layout)(**settings))


@pytest.mark.parametrize(
    "settings", [{"group_size": 0}, {"group_size": "32"}, {"dynamic": {"(": {}}}]
)
def test_a_malformed_config(settings, rng, load):
    with refusal("config.json", "'a.qweight'", "malformed"):
        load(*Layer(rng).gptq(**settings))


def test_codes_whose_meaning_is_in_doubt(rng, load):
    with refusal("'a.weight_packed'", "cross words"):
        load(*Layer(rng, 3, -1, (32, 20)).compressed())
    with refusal("'a.weight'", "4 bits"):
        load(*Layer(rng, 8, symmetric=True).compressed_bytes(num_bits=4))
    with refusal("'embed_tokens.qweight'", "embedding"):
        load(*Layer(rng).gptq(), "embed_tokens")


def test_awq_that_divides_an_activation(rng, load):
    layer = Layer(rng)
    with refusal("'mlp.down.qweight'", "'mlp.act.scales'"):
        load(*layer.awq(), "mlp.down", {"mlp.act.scales": np.ones(96)})
    weight = load(*layer.awq(), "mlp.up", {"mlp.act.scales": np.ones(24)})
    assert_weight(weight, "uint4_1x32", layer.values)


def test_scales_for_blocks_of_rows(rng, load):
    layer = Layer(rng, 8, 64, (24, 128), symmetric=True)
    layer.scale = layer.scale[::16].repeat(16, 0)[:24]
    parts, config = layer.compressed_bytes(strategy="block", block_structure=[16, 64])
    weight = load(parts | {"weight_scale": layer.scale[::16]}, config)
    assert_weight(weight, "int8_1x64", layer.values)


@pytest.mark.parametrize("layout", ["gptq", "awq", "compressed"])
def test_experts_are_stacked_and_split(layout, rng, tmp_path):
    layers = [Layer(rng) for _ in range(4)]
    written = [getattr(layer, layout)() for layer in layers]
    stored = {
        f"experts.{n}.up.{name}": x
        for n, (parts, _) in enumerate(written)
        for name, x in parts.items()
    }
    sharding = jax.NamedSharding(jax.make_mesh((2,), ("x",)), jax.P("x"))
    folder = files.write_model(tmp_path, stored, written[0][1])
    (weight,) = mx.load(folder, stack_experts=True, sharding=lambda *_: sharding).values()
    assert all(x.sharding.is_equivalent_to(sharding, 3) for x in jax.tree.leaves(weight))
    assert_weight(weight, "uint4_1x32", [layer.values for layer in layers])


@pytest.mark.parametrize("n", [8, 6])
def test_experts_that_were_stacked_and_joined_after_packing(n, rng, load):
    layers = [[Layer(rng, shape=(n, 96)) for _ in range(2)] for _ in range(3)]
    parts, config = layers[0][0].compressed()
    parts = {
        name: np.stack([np.concatenate([x.compressed()[0][name] for x in pair]) for pair in layers])
        for name in parts
    }
    if n % 8:
        with refusal("'a.weight_packed'", "zero points"):
            load(parts, config)
    else:
        values = [np.concatenate([x.values for x in pair]) for pair in layers]
        assert_weight(load(parts, config), "uint4_1x32", values)
