"""Random quantising problems, inputs that are hard to round, and a comparison with the xla path."""

import dataclasses
import functools
import itertools

import jax
import ml_dtypes as md
import numpy as np

from jax_mxmma._backends import rocm_rounding
from jax_mxmma._backends.xla import quantizing
from jax_mxmma._core.formats import INTEGER_FORMATS, SCALED_FORMATS, WIDE_FLOATS
from jax_mxmma._core.rounding import SCALE_RULES, Peaks, Quantize, Rotation, Rounding
from jax_mxmma._rocm.hardware.chips import find_chip

CHIPS = ("gfx950", "gfx1250", "gfx942", "gfx1201")
SHAPES = [
    (1, 1), (1, 300), (3, 31), (300, 2), (33, 65), (64, 32), (37, 100), (128, 128), (64, 256),
    (130, 264), (161, 96), (2, 35, 70), (3, 1, 32, 64), (5, 2, 7),
]  # fmt: skip
BYTE_SCALED = [format for format in SCALED_FORMATS.values() if not format.has_float_scale]
FLOAT_BLOCKS = [SCALED_FORMATS["fp8_1x128"], SCALED_FORMATS["fp8_128x128"]]
INTEGERS = [format for format in INTEGER_FORMATS.values() if not format.has_offset]


def random_problem(seed, formats=BYTE_SCALED, shapes=SHAPES):
    """Formats, kinds of rounding and input types take turns, and the rest is drawn."""
    rng = np.random.default_rng(seed)

    def pick(*options):
        return options[rng.integers(len(options))]

    def rounding(format, kind):
        rotation = pick(None, None, Rotation(pick(16, 32), pick(None, 2, 5)))
        draws = ({}, {"stream": pick(0, 4)}, {}, {"is_seeded": True})[kind % 4]
        return Rounding(format, pick(*SCALE_RULES), rotation, **draws)

    first = rounding(formats[seed % len(formats)], seed)
    second = pick(None, rounding(pick(*formats), rng.integers(4)))
    directions = pick((first, second), (second, first))
    problem = Quantize(WIDE_FLOATS[seed % 3], pick(*shapes), *directions)
    return dataclasses.replace(problem, has_peaks=problem.first_pass is not None)


def random_float_problem(seed):
    """With float32 scales. Most shapes have several blocks in one direction or in both."""
    shapes = [(3, 31), (2, 35, 70), (1, 300), (300, 2), (161, 96), (130, 264), (257, 140)]
    return random_problem(seed, FLOAT_BLOCKS, shapes)


def random_cut_problem(seed, formats=(*BYTE_SCALED, *FLOAT_BLOCKS)):
    """Blocks restart down the columns. Its rows, if any, are rounded each by itself."""
    shapes = [(1, 1), (3, 300), (70, 33), (2, 100, 70), (161, 96), (130, 264)]
    either = random_problem(seed, [x for x in formats if not x.has_global_scale], shapes)
    columns, rows = [*either.roundings.values(), None][:2]
    rows = None if rows and rows.format.shares_scales else rows
    runs = -(-either.shape[-2] // 32) + 1 + seed % 6
    return Quantize(either.input, either.shape, rows, columns, runs=runs)


def random_cuts(rng, problem):
    """Runs that are empty, short and full, in any order."""

    def of_matrix():
        sizes, left = [], problem.shape[-2]
        for later in reversed(range(problem.runs)):
            wanted = rng.choice([0, 1, 32, rng.integers(33)])
            sizes.append(np.clip(wanted, left - 32 * later, left))
            left -= sizes[-1]
        return np.cumsum([0, *rng.permutation(sizes)])

    cuts = [of_matrix() for _ in np.ndindex(problem.batch)]
    return np.int32(cuts).reshape(problem.inputs["cuts"].shape)


def hard_values(rng, shape, dtype, *, has_subnormals=True):
    """Patches differ in magnitude and in kind, so that both directions meet every case."""

    def by_patch(values):
        coarse = rng.choice(values, (*shape[:-2], -(-shape[-2] // 32), -(-shape[-1] // 16)))
        return coarse.repeat(32, -2).repeat(16, -1)[..., : shape[-2], : shape[-1]]

    info = md.finfo(dtype)
    low = info.minexp if has_subnormals else max(info.minexp, -60)
    exponents = pick_exponents(rng, low, info.maxexp)
    kind, x = by_patch(np.arange(8)), rng.uniform(-2, 2, shape)
    x = np.where(kind < 3, np.round(x * 2.0 ** by_patch([2, 4, 7])) / 128, x)  # Ties.
    x = x * np.where(kind % 2, 2.0 ** -rng.integers(0, 20, shape), 1)
    x = np.where((kind == 7) | (rng.random(shape) < 0.02), np.copysign(0, x), x)
    x = np.clip(x * 2.0 ** by_patch(exponents), float(info.min), float(info.max))
    rare = rng.choice([np.nan, -np.nan, np.inf, -np.inf], shape)
    return np.where(rng.random(shape) < 0.002, rare, x).astype(dtype)


def pick_exponents(rng, low, high):
    """A global scale spans a matrix, so it may be all tiny, all moderate or all huge."""
    choices = [low + np.array([-8, -2, 0, 3, 9]), np.arange(-6, 6), high - np.array([1, 2, 5, 9])]
    return [*choices, np.concatenate(choices)][rng.integers(4)]


def random_inputs(rng, problem):
    """All but the peaks. Some seeds are zero, and give a threshold of zero."""
    is_rotated = any(each.rotation for each in problem.roundings.values())
    words = {
        name: rng.integers(0, 2**32, x.shape, np.uint32) * (rng.random(x.shape) < 0.9)
        for name, x in problem.inputs.items()
        if x.dtype == np.uint32
    }
    x = hard_values(rng, problem.shape, problem.input.dtype, has_subnormals=not is_rotated)
    return words | {"x": x} | ({"cuts": random_cuts(rng, problem)} if problem.runs else {})


@functools.partial(jax.jit, static_argnums=0)
def _on_xla(problem, inputs):
    peaks = quantizing.peaks(problem.first_pass, inputs) if problem.first_pass else {}
    return quantizing.quantize(problem, inputs | peaks)


def on_xla(problem, inputs):
    """With `runs`, the columns are those of a copy that is laid out here."""
    if not problem.runs:
        return _on_xla(dataclasses.replace(problem, finds_peaks=False), inputs)
    x = np.zeros((*problem.batch, problem.places, problem.shape[-1]), inputs["x"].dtype)
    for matrix in np.ndindex(problem.batch):
        for run, (start, end) in enumerate(itertools.pairwise(inputs["cuts"][matrix][0])):
            x[matrix][32 * run :][: end - start] = inputs["x"][matrix][start:end]
    columns = _on_xla(Quantize(problem.input, x.shape, None, problem.columns), inputs | {"x": x})
    return columns | (_on_xla(problem.without("columns"), inputs) if problem.rows else {})


def simulated(kernel, inputs):
    from jax_mxmma._rocm.simulator import simulate  # The Arm tests have no `rocm` extra.

    return simulate(kernel, inputs).outputs


def on_chip(problem, inputs, chip, run=simulated):
    """Both passes, each through `run`."""
    if first := problem.first_pass:
        given = {name: inputs[name] for name in first.inputs}
        lower = rocm_rounding.lowerings(lambda: find_chip(chip), run)[Peaks].function
        inputs = inputs | {name: np.array(x) for name, x in lower(first, given, None).items()}
    from jax_mxmma._rocm.kernels.quantizer.kernel import generate

    return run(generate(problem, chip), inputs)


def assert_same_bytes(actual, expected, context=""):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        pair = (np.asarray(x).view(np.uint8) for x in (actual[name], array))
        np.testing.assert_array_equal(*pair, f"{name}: {context}")
