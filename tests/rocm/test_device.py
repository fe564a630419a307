"""Each kind of kernel on an AMD GPU. Sizes are small enough to emulate."""

import functools
import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import quantizing
from reference import (
    PLAIN,
    QUANTISED,
    SCALED,
    assert_biased,
    assert_by_rows,
    assert_product,
    decode,
    densify,
    matrix_of_rows,
    random_index,
    random_nvfp4,
    random_operand,
    random_plain,
)  # fmt: skip
from simulated import choose

import jax_mxmma as mx
from jax_mxmma._backends import rocm
from jax_mxmma._commands.selftest import error_bound
from jax_mxmma._core.formats import E4M3, F32, FORMATS
from jax_mxmma._core.products import Matmul
from jax_mxmma._core.rounding import SCALE_RULES
from jax_mxmma._rocm.hardware.chips import CHIPS
from jax_mxmma._rocm.hardware.instructions import FNUZ, INSTRUCTIONS
from jax_mxmma._rocm.kernels.expanded import candidates

pytestmark = pytest.mark.device


def tolerance(a_format, b_format):
    return error_bound(rocm.devices()[0], FORMATS[a_format], FORMATS[b_format])


def product(a_format, b_format, **options):
    names = {"a_format": a_format, "b_format": b_format}
    formats = {argument: name for argument, name in names.items() if name in QUANTISED}
    return functools.partial(mx.scaled_matmul, implementation="native", **formats, **options)


def check(rng, a_format, a_shape, b_format, b_shape, **options):
    a, b = random_operand(rng, a_format, a_shape), random_operand(rng, b_format, b_shape)
    out = jax.jit(product(a_format, b_format, **options))(*a, *b)
    assert out.device in rocm.devices()
    assert_product(out, decode(a_format, *a), decode(b_format, *b), tolerance(a_format, b_format))


def check_sparse(rng, dtype, m, n, k, **options):
    a, b = random_plain(rng, dtype, (m, k)), random_plain(rng, dtype, (n, k // 2))
    index = random_index(rng, (n, k))
    out = mx.sparse_matmul(a, b, index, implementation="native", **options)
    assert_product(out, a.astype(np.float64), densify(b, index), tolerance(dtype, dtype))


def large_tile(a_format, b_format, sparse=False):
    problem = Matmul(FORMATS[a_format], FORMATS[b_format], F32, 8192, 8192, 8192, sparse=sparse)
    config = choose(problem, rocm.target_chip())
    # An edge tile, and enough of K for the main loop to go round before a tail.
    return config, (config.tile_m + 5, config.tile_n, 5 * config.tile_k + 32)


@pytest.mark.parametrize(
    ("a_format", "b_format"),
    [*((name, name) for name in QUANTISED), ("mxfp8_e4m3", "mxfp4"), ("mxfp6_e3m2", "mxfp8_e5m2")],
)
def test_scaled(rng, a_format, b_format):
    check(rng, a_format, (35, 608), b_format, (70, 608))


@pytest.mark.parametrize(
    ("dtype", "format"), [*(("bfloat16", name) for name in QUANTISED), ("float16", "mxfp4")]
)
def test_weight_only(rng, dtype, format):
    check(rng, dtype, (3, 608), format, (70, 608))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16", "float8_e4m3fn", "int8"])
def test_dense(rng, dtype):
    check(rng, dtype, (35, 160), dtype, (37, 160))


@pytest.mark.parametrize(
    "dtype",
    ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "int8", "uint8", "int4", "uint4"],
)
def test_sparse(rng, dtype):
    check_sparse(rng, dtype, 35, 37, 288)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("split_k", [1, 3])
def test_split_k_and_result_types(rng, split_k, dtype):
    options = {"config": mx.KernelConfig(split_k=split_k), "preferred_element_type": dtype}
    check(rng, "mxfp4", (1, 1824), "mxfp4", (33, 1824), **options)


@pytest.mark.parametrize("workspace", [50000, candidates.WORKSPACE_BYTES])
def test_operands_that_are_expanded_beforehand(rng, monkeypatch, workspace):
    monkeypatch.setattr(candidates, "WORKSPACE_BYTES", workspace)
    a, b = random_operand(rng, "mxint8", (90, 288)), random_operand(rng, "mxfp4", (150, 288))
    a[1].view(np.uint8)[89], b[1].view(np.uint8)[3] = 30, 140
    config = mx.KernelConfig(expand="both", tile_m=32 if workspace == 50000 else 64)
    out = jax.jit(product("mxint8", "mxfp4", config=config))(*a, *b)
    assert_product(out, decode("mxint8", *a), decode("mxfp4", *b))


def test_batches_broadcast(rng):
    check(rng, "mxfp8_e4m3", (2, 1, 17, 160), "mxfp4", (3, 33, 160))


@pytest.mark.parametrize(
    ("a_format", "b_format"),
    [("mxfp4", "mxfp4"), ("mxfp8_e4m3",) * 2, ("fp8_1x128",) * 2, ("bfloat16", "mxfp4")],
)
def test_large_tile(rng, a_format, b_format):
    config, (m, n, k) = large_tile(a_format, b_format)
    check(rng, a_format, (m, k), b_format, (n, k), config=config)


def test_large_sparse_tile(rng):
    config, shape = large_tile("float16", "float16", sparse=True)
    check_sparse(rng, "float16", *shape, config=config)


@pytest.mark.parametrize("split_k", [1, 3])
def test_global_scales_and_bias(rng, split_k):
    (a, a_values), (b, b_values) = random_nvfp4(rng, (35, 1824)), random_nvfp4(rng, (70, 1824))
    bias = 100 * random_plain(rng, "float32", 70)
    options = {"config": mx.KernelConfig(split_k=split_k), "preferred_element_type": jnp.bfloat16}
    out = product("nvfp4", "nvfp4", **options)(a, None, b, None, bias=bias)
    assert_biased(out, a_values, b_values, bias, tolerance("nvfp4", "nvfp4"))


def on_cpu():
    return jax.default_device(jax.devices("cpu")[0])


@pytest.mark.parametrize("is_stochastic", [False, True])
@pytest.mark.parametrize("format", QUANTISED)
def test_quantize(rng, format, is_stochastic):
    turn = QUANTISED.index(format) + is_stochastic
    x = quantizing.hard_values(rng, (70, 200), (np.float32, jnp.bfloat16, np.float16)[turn % 3])

    def quantize(implementation):
        options = {"axis": turn % 2, "scale_rule": SCALE_RULES[turn % len(SCALE_RULES)]}
        key = jax.random.key(1) if is_stochastic else None
        q = mx.quantize(x, format, key=key, implementation=implementation, **options)
        return dict(enumerate(jax.tree.leaves(q)))

    actual = quantize("native")
    assert actual[0].device in rocm.devices()
    with on_cpu():
        quantizing.assert_same_bytes(actual, quantize("xla"))


@pytest.mark.parametrize("seed", range(14))
def test_quantizing_in_both_directions_and_rotated(seed):
    """The public API reaches these forms only inside a gradient, where their bits are hidden."""

    def launch(kernel, inputs):
        return jax.jit(functools.partial(rocm.launch, kernel))(inputs)

    problem = quantizing.random_problem(seed)
    inputs = quantizing.random_inputs(np.random.default_rng(seed), problem)
    actual = quantizing.on_chip(problem, inputs, rocm.target_chip(), launch)
    with on_cpu():
        quantizing.assert_same_bytes(actual, quantizing.on_xla(problem, inputs), problem)


EXPERT_PAIRS = [("mxfp8_e4m3", "mxfp4"), ("bfloat16", "mxfp4"), ("nvfp4",) * 2, ("fp8_1x128",) * 2]


def experts(rng, call, formats, a_shape, b_shape):
    """A check of one compiled product, which takes a table and the matrix that each row gets."""
    a, b = random_operand(rng, formats[0], a_shape), random_operand(rng, formats[1], b_shape)
    bias = random_plain(rng, "float32", b_shape[:2])
    run = jax.jit(functools.partial(call, **product(*formats).keywords))
    values = decode(formats[0], *a), decode(formats[1], *b)

    def check_table(table, matrix):
        out = run(*a, *b, np.int32(table), bias=bias)
        assert out.device in rocm.devices()
        assert_by_rows(out, *values, matrix, bias, tolerance(*formats))

    return check_table


@pytest.mark.parametrize("formats", EXPERT_PAIRS, ids="-".join)
def test_grouped(rng, formats):
    check_table = experts(rng, mx.grouped_matmul, formats, (150, 160), (4, 37, 160))
    for sizes in ([33, 0, 71, 46], [0, 150, 0, 0], [0, 0, 0, 0], [40, -7, 3, 5], [99, 99, 0, 99]):
        check_table(sizes, matrix_of_rows(sizes, 150))


@pytest.mark.parametrize("formats", EXPERT_PAIRS, ids="-".join)
def test_gather(rng, formats):
    check_table = experts(rng, mx.gather_matmul, formats, (3, 2, 608), (4, 37, 608))
    for index in ([3, 0, 3], [-1, 4, 2]):
        check_table(index, np.int32(index)[:, None])


def test_gradients_of_experts(rng):
    """The weight's is a ragged contraction. NaN lies in the dead rows and the unused expert."""
    sizes = np.int32([37, 0, 5, 41])
    x, w, g = (random_plain(rng, "float32", x) for x in ((90, 70), (4, 70, 40), (90, 40)))
    x[83:] = g[83:] = w[1] = np.nan
    recipe = mx.Recipe(*[mx.ProductRecipe("mxfp8_e4m3", "mxfp4")] * 3)

    def products(implementation):
        dot = functools.partial(mx.ragged_dot, recipe=recipe, implementation=implementation)
        out, backward = jax.vjp(lambda x, w: dot(x, w, sizes), x, w)
        return out, *backward(g)

    actual = products("native")
    with on_cpu():
        expected = products("xla")
    for ours, exact in zip(actual, expected, strict=True):
        bound = 10 * tolerance("mxfp8_e4m3", "mxfp4") * np.abs(exact).max()
        np.testing.assert_allclose(ours, exact, atol=bound, equal_nan=False)


def formats_for(instruction, operand):
    """Those that the public API takes, and that reach it as they are stored."""
    takes = {(E4M3 if x == FNUZ else x, instruction.scale) for x in operand.layouts}
    names = FORMATS if instruction.is_sparse else [*SCALED, *PLAIN, "int8"]
    return [name for name in names if (FORMATS[name].element, FORMATS[name].scale) in takes]


def check_instruction(rng, instruction, a_format, b_format):
    n, m, k = instruction.shape
    m, n, k = m + 3, n + 5, max(96, 2 * k + 32)
    config = mx.KernelConfig(instruction=instruction.mnemonic, wave_size=instruction.wave_size)
    a = random_operand(rng, a_format, (m, k))
    if instruction.is_sparse:
        b = random_plain(rng, b_format, (n, k // 2)), random_index(rng, (n, k))
        out, b_values = (
            mx.sparse_matmul(a[0], *b, implementation="native", config=config),
            densify(*b),
        )
    else:
        b = random_operand(rng, b_format, (n, k))
        out, b_values = product(a_format, b_format, config=config)(*a, *b), decode(b_format, *b)
    bound = tolerance(a_format, b_format)
    if instruction.accumulator.bits == 16:  # It is rounded after every instruction.
        bound = 2 * float(ml_dtypes.finfo(instruction.accumulator.dtype).eps)
    assert_product(out, decode(a_format, *a), b_values, bound)


@pytest.mark.parametrize("wave_size", [32, 64])
def test_every_instruction_of_this_chip(rng, wave_size):
    """Some lane layouts rest on a single source, so this names every form that disagrees."""
    rows = INSTRUCTIONS[CHIPS[rocm.target_chip()].family]
    forms = [
        (row, *formats)
        for row in rows
        if row.wave_size == wave_size
        for formats in itertools.product(formats_for(row, row.b), formats_for(row, row.a))
    ]
    if not forms:
        pytest.skip(f"this chip has no wave{wave_size}")
    wrong = []
    for row, a_format, b_format in forms:
        try:
            check_instruction(rng, row, a_format, b_format)
        except AssertionError as error:
            wrong.append(f"{row.mnemonic}, {a_format} x {b_format}: {error}")
    assert not wrong, "\n".join(wrong)


def test_a_command_buffer_replays_with_new_operands(rng):
    options = {"xla_gpu_enable_command_buffer": "CUSTOM_CALL", "xla_gpu_graph_min_graph_size": 1}
    run = jax.jit(product("mxfp4", "mxfp4"), compiler_options=options)
    cases = [[random_operand(rng, "mxfp4", (rows, 256)) for rows in (5, 40)] for _ in range(3)]
    results = [run(*a, *b) for a, b in cases]
    for out, (a, b) in zip(results, cases, strict=True):
        assert_product(out, decode("mxfp4", *a), decode("mxfp4", *b))


def test_every_device_runs_one_kernel_to_the_same_bits(rng):
    a, b = random_operand(rng, "mxfp4", (5, 2048)), random_operand(rng, "mxfp4", (40, 2048))
    run = jax.jit(product("mxfp4", "mxfp4"))
    results = [run(*jax.device_put((*a, *b), device)) for device in rocm.devices() * 2]
    assert [out.device for out in results] == rocm.devices() * 2
    assert_product(results[0], decode("mxfp4", *a), decode("mxfp4", *b))
    assert len({np.asarray(out).tobytes() for out in results}) == 1
