"""The native quantiser gives the bits of the xla path, on every instruction set."""

import dataclasses
import functools
import os
from unittest import mock

import jax
import numpy as np
import pytest
from quantizing import assert_same_bytes, on_xla, random_cut_problem, random_cuts
from ties import blocks_of_every_size, near_nvfp4_ties

import jax_mxmma as mx
from jax_mxmma._backends import cpu, cpu_rounding, extension
from jax_mxmma._backends.xla import quantizing
from jax_mxmma._core.formats import BF16, F16, F32, INTEGER_FORMATS, SCALED_FORMATS
from jax_mxmma._core.rounding import SCALE_RULES, Peaks, Quantize, Rotation, Rounding

MXFP4, NVFP4 = SCALED_FORMATS["mxfp4"], SCALED_FORMATS["nvfp4"]
GROUPS = [format for format in INTEGER_FORMATS.values() if format.block and not format.has_offset]
NATIVE = [x for x in SCALED_FORMATS.values() if x.block or not x.is_lopsided]
FLOAT_SCALED = [format for format in NATIVE if format.has_float_scale and format not in GROUPS]
SHAPES = [(1, 1), (3, 700), (2, 3, 37, 50), (290, 33), (160, 256), (131, 389), (2, 64, 96)]
ROTATIONS = [None, Rotation(32, 2), None, Rotation(16, 5), None, Rotation(32), None, Rotation(16)]
DRAWS = [{}, {"stream": 0}, {"is_seeded": True}]


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def awkward_values(rng, problem):
    """Squares of 32, each of its own size and kind, so that both directions meet every kind."""
    shape, dtype = problem.shape, problem.input.dtype

    def by_square(low, high):
        squares = rng.integers(low, high, (*shape[:-2], *(-(-x // 32) for x in shape[-2:])))
        return squares.repeat(32, -2).repeat(32, -1)[..., : shape[-2], : shape[-1]]

    low, high = (-26, 16) if problem.input == F16 else (-150, 128)
    exponents = [by_square(low, high), by_square(low, low + 40), by_square(-3, 3), high - 1]
    size = np.exp2(np.choose(by_square(0, 4), exponents))
    ties = rng.integers(-127, 128, shape) / 64
    wide = rng.normal(size=shape) * np.exp2(rng.integers(-30, 1, shape))
    zeros = np.copysign(rng.random(shape) < 0.01, ties)
    with np.errstate(over="ignore"):
        kinds = [ties, rng.uniform(-2, 2, shape), wide, zeros]
        x = (np.choose(by_square(0, 4), kinds) * size).astype(dtype)
    for special in (np.nan, -np.nan, np.inf, -np.inf, -0.0):
        x[rng.random(shape) < 0.0005] = special
    return x


def random_inputs(rng, problem):
    inputs = problem.inputs.items()
    words = {name: rng.integers(0, 2**32, x.shape, np.uint32) for name, x in inputs if name != "x"}
    for name in words.keys() & {"rows_seeds", "columns_seeds"}:
        words[name][..., ::3, :] = 0  # Such a block's first element rounds up unless it is exact.
    return words | {"x": awkward_values(rng, problem)}


def both_passes(peaks, quantize, problem, buffers):
    if first := problem.first_pass:
        buffers = buffers | peaks(first, {name: buffers[name] for name in first.inputs})
    return quantize(dataclasses.replace(problem, has_peaks=True), buffers)


def check(problem, *cases):
    @jax.jit
    def run(buffers):
        results = {}
        for name in cpu.instruction_sets():
            with mock.patch.dict(os.environ, JAX_MXMMA_CPU_ISA=name):
                results[name] = both_passes(cpu_rounding.run, cpu_rounding.run, problem, buffers)
        return results, both_passes(quantizing.peaks, quantizing.quantize, problem, buffers)

    for buffers in cases:
        results, expected = jax.tree.map(lambda x: np.asarray(x).view(np.uint8), run(buffers))
        for name, result in results.items():
            for part, wanted in expected.items():
                np.testing.assert_array_equal(result[part], wanted, f"{part} on {name}")


@pytest.mark.parametrize("seed", range(24))
def test_blocks_restart_at_each_cut(rng, monkeypatch, seed):
    problem, sets = random_cut_problem(seed, [x for x in NATIVE if x.block]), cpu.instruction_sets()
    if seed % 4 == 0:  # Several tiles, in both directions.
        problem = dataclasses.replace(problem, shape=(2, 300, 389), runs=14)
    inputs = random_inputs(rng, problem) | {"cuts": random_cuts(rng, problem)}
    monkeypatch.setenv("JAX_MXMMA_CPU_ISA", sets[seed % len(sets)])
    assert_same_bytes(cpu_rounding.run(problem, inputs), on_xla(problem, inputs), problem)


def sample(seed):
    """Every format meets every kind of draw, and the rest is left to chance."""
    rng, formats = np.random.default_rng(seed), NATIVE

    def pick(choices):
        return choices[rng.integers(len(choices))]

    first = Rounding(formats[seed % 7], pick(SCALE_RULES), pick(ROTATIONS), **DRAWS[seed % 3])
    second = Rounding(pick(formats), pick(SCALE_RULES), pick(ROTATIONS), **pick(DRAWS))
    directions = pick([(first, None), (None, first), (first, second), (second, first)])
    return Quantize(pick([F32, F32, BF16, F16]), pick(SHAPES), *directions)


@pytest.mark.parametrize("seed", range(21))
def test_a_sample_of_problems(rng, seed):
    problem = sample(seed)
    check(problem, *(random_inputs(rng, problem) for _ in range(3)))


@pytest.mark.parametrize(
    "rounding",
    [
        Rounding(SCALED_FORMATS["mxint8"], "ceil"),
        Rounding(SCALED_FORMATS["mxint8"], "floor", is_seeded=True),
        Rounding(SCALED_FORMATS["mxfp8_e5m2"], "even"),
        Rounding(MXFP4, "rceil", Rotation(32, 2), stream=1),
    ],
    ids=lambda x: f"{x.format}-{x.scale_rule}",
)
def test_blocks_of_every_size_and_of_any_bits(rng, rounding):
    x = blocks_of_every_size(rng)
    problem = Quantize(F32, x.shape, rounding)
    check(problem, random_inputs(rng, problem) | {"x": x})


@pytest.mark.parametrize("format", GROUPS, ids=str)
def test_groups_of_integers(format):
    rng = np.random.default_rng(list(format.name.encode()))
    rows, columns = (
        Rounding(format, rotation=rng.choice(ROTATIONS), **rng.choice(DRAWS)) for _ in range(2)
    )
    shape = [*SHAPES, (2, 4200)][rng.integers(len(SHAPES) + 1)]
    problem = Quantize(rng.choice([F32, BF16, F16]), shape, rows, columns)
    check(problem, *(random_inputs(rng, problem) for _ in range(4)))


@pytest.mark.parametrize("rule", ["floor", "rceil"])
@pytest.mark.parametrize("rows", [32, 256])  # The larger matrices are rounded with no division.
def test_nvfp4_under_every_global_scale(rng, rule, rows):
    x = near_nvfp4_ties(rng, 64, rows)
    x[1], x[2::5, 9, 20], x[3::5, 7, 3] = 0, np.nan, -np.inf
    check(Quantize(F32, x.shape, Rounding(NVFP4, rule), Rounding(NVFP4, rule)), {"x": x})


@pytest.mark.parametrize(
    ("shape", "columns"),
    [((2, 33001), None), ((1100, 70), Rounding(NVFP4)), ((2, 260, 520), Rounding(MXFP4, stream=1))],
)
def test_lines_that_cross_tiles_and_threads(rng, shape, columns):
    problem = Quantize(BF16, shape, Rounding(NVFP4, stream=3), columns)
    x = rng.normal(size=shape).astype(BF16.dtype)
    x[-1, -1] = 9
    check(problem, random_inputs(rng, problem) | {"x": x})


@pytest.mark.parametrize("format", FLOAT_SCALED, ids=str)
@pytest.mark.parametrize(
    ("input", "shape", "rows", "columns"),
    [
        (F32, (2, 150, 300), {}, {"stream": 1}),
        (BF16, (290, 70), {"is_seeded": True}, {"rotation": Rotation(32, 2)}),
        (F32, (2, 33001), {}, None),
    ],
)
def test_float_scales(rng, format, input, shape, rows, columns):
    roundings = Rounding(format, **rows), columns and Rounding(format, **columns)
    problem = Quantize(input, shape, *roundings)
    awkward = random_inputs(rng, problem)
    finite = np.where(np.isfinite(awkward["x"]), awkward["x"], input.dtype.type(0))
    # Values within a few ulps of a tie show whether the division is a true one.
    ties = rng.integers(-28, 29, shape) * rng.uniform(1, 2)
    sizes = (1, 2.0**-124, 2.0**-133)
    others = [finite, *((ties * size).astype(input.dtype) for size in sizes)]
    check(problem, awkward, *(awkward | {"x": x} for x in others))


def test_peaks_of_lines_beside_those_of_a_matrix(rng):
    problem = Quantize(F16, (2, 300, 270), Rounding(NVFP4), Rounding(SCALED_FORMATS["fp8_row"]))
    check(problem, random_inputs(rng, problem))


@pytest.mark.parametrize(
    ("format", "axis", "calls"),
    [("mxfp4", 0, 1), ("nvfp4", 1, 2), ("fp8_128x128", 0, 1), ("fp8_row", 1, 2)],
)
def test_nothing_but_custom_calls_touches_the_values(format, axis, calls):
    quantize = jax.jit(functools.partial(mx.quantize, format=format, axis=axis))
    text = quantize.lower(np.ones((50, 61), BF16.dtype)).as_text()
    assert text.count("custom_call") == calls
    assert not any(f"stablehlo.{name}" in text for name in ("pad", "transpose", "convert"))


PROBLEM = Quantize(
    F32, (3, 40), Rounding(NVFP4, stream=0), Rounding(MXFP4, is_seeded=True), has_peaks=True
)
ATTRIBUTES = cpu_rounding.attributes(PROBLEM)


def refuses(message, buffers=PROBLEM.buffers, problem=PROBLEM, **changes):
    inputs = [x for name, x in buffers.items() if name not in problem.outputs]
    outputs = [x for name, x in buffers.items() if name in problem.outputs]
    arrays = {x.name: np.zeros(x.shape, x.dtype) for x in inputs}
    target = extension.QUANTIZE_TARGET if problem is PROBLEM else extension.PEAKS_TARGET
    attributes = cpu_rounding.attributes(problem) | changes
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        call = jax.jit(lambda x: extension.call(target, inputs, outputs, x, attributes))
        jax.block_until_ready(call(arrays))


@pytest.mark.parametrize(
    ("problem", "name"),
    [*((PROBLEM, name) for name in PROBLEM.buffers), (PROBLEM.first_pass, "rows_peaks")],
)
def test_a_buffer_of_the_wrong_size(problem, name):
    buffer = problem.buffers[name]
    longer = dataclasses.replace(buffer, shape=(2, *buffer.shape))
    message = f" {name} has {longer.nbytes} bytes; expected {buffer.nbytes}"
    refuses(message, problem.buffers | {name: longer}, problem)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("key", "key is missing"),
        ("origin", "origin is missing"),
        ("rows_peaks", "rows_peaks is missing"),
        ("columns", "no kernel takes columns_seeds"),
        ("rows columns", "no result for rows or for columns"),
    ],
)
def test_a_missing_buffer(names, message):
    refuses(message, {name: x for name, x in PROBLEM.buffers.items() if name not in names.split()})


def test_peaks_for_a_format_that_has_no_global_scale():
    problem = Peaks(F32, (3, 40), Rounding(MXFP4))
    refuses("this format has no peaks", problem.buffers, problem)


def changed(attribute, **fields):
    old = ATTRIBUTES[attribute]
    return {attribute: old | {name: type(old[name])(value) for name, value in fields.items()}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sizes": np.array([1, 3, 40])}, "four sizes"),
        ({"sizes": np.array([1, -3, -40, 1])}, "not positive"),
        ({"sizes": np.array([2**40, 2**40, 1, 1])}, "overflow"),
        (changed("input", bits=8), "input type"),
        ({"instruction_set": "sve"}, "cannot run the sve kernels"),
        (changed("rows", block=8), "block size"),
        (changed("rows", block_lines=128), "block size"),
        (changed("rows", block=128), "needs 8-bit elements"),
        (changed("rows", rotation=64), "rotation"),
        (changed("rows", shift=1), "scale rule"),
        (changed("rows", scale_carry=-1), "scale rule"),
        (changed("rows", stream=-2), "stream is negative"),
        (changed("rows_element", bits=5), "rounds to this type"),
        (changed("rows_element", is_integer=True), "need wide scales for groups"),
        (changed("rows_element", mantissa_bits=4), "out of range"),
        (changed("rows_scale", largest=np.nan), "out of range"),
        (changed("rows_scale", is_integer=True), "must be a float8"),
        (changed("rows_element", largest_code=8), "out of range"),
        (changed("rows_element", bits=6), "needs 4-bit elements"),
    ],
)
def test_attributes_that_do_not_fit(changes, message):
    refuses(message, **changes)
