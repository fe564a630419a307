"""Times the likeliest kernels for products on a GPU, and keeps the fastest for later calls."""

import argparse
import collections
import dataclasses
import functools
import statistics
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

import jax
import jax.numpy as jnp

from jax_mxmma._backends import cuda, rocm, rocm_devices, rocm_plugin, table
from jax_mxmma._backends.backend import Arrays
from jax_mxmma._commands import products
from jax_mxmma._commands.exact_inputs import exact_inputs
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._core.products import Matmul
from jax_mxmma._cuda import selecting as nvidia_selecting
from jax_mxmma._cuda.chips import NvidiaChip
from jax_mxmma._gpu import tuned
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import Chip
from jax_mxmma._rocm.kernels import selecting

# One call multiplies several copies of the operands, so that weights come from memory, as a
# model's do, and so that dispatching it takes little of the time.
_WORKING_SET, _MOST_COPIES = 1 << 30, 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--shape", type=products.shape, action="append", required=True, metavar="M,N,K",
        help="may be given several times",
    )  # fmt: skip
    products.add_arguments(parser)
    parser.add_argument(
        "--candidates", type=products.count, default=8, help="how many to time; %(default)s"
    )
    parser.add_argument(
        "--rounds", type=products.count, default=20, help="how often to time each; %(default)s"
    )


@dataclasses.dataclass(frozen=True)
class Bench:
    """The GPU to time on, and its vendor's ways.

    Attributes:
      shortlist: gives so many configurations for a product, each with its estimated time if any.
    """

    device: jax.Device
    platform: str
    chip: tuned.AnyChip
    tables: tuned.Tables[Any]
    shortlist: Callable[[Matmul, Any, int], Mapping[Any, float | None]]


def run(arguments: argparse.Namespace) -> int:
    problems = [products.problem(arguments, sizes) for sizes in arguments.shape]
    bench = _bench()
    chip = bench.chip
    print(f"{chip.name} with {chip.units} units, the median of {arguments.rounds} rounds")
    with jax.default_device(bench.device):
        wrong = sum(_tune(x, bench, arguments.candidates, arguments.rounds) for x in problems)
    if wrong:
        print(f"{wrong} kernels gave WRONG results, and none of those is kept; please report it")
    return int(wrong > 0)


def _bench() -> Bench:
    if not cuda.devices():
        return Bench(_amd_gpu(), "rocm", rocm.target(), selecting.TUNED, _amd_shortlist)
    chip = cuda.checked_target()
    if not (alike := [x for x in cuda.devices() if cuda.chip_of(x) == chip]):
        raise UnsupportedError(f"JAX_MXMMA_CHIP is {chip.name}; expected one of the GPUs' chips")
    return Bench(alike[0], "cuda", chip, nvidia_selecting.TUNED, _nvidia_shortlist)


def _amd_gpu() -> jax.Device:
    if not (devices := rocm.devices()):
        raise UnsupportedError(
            rocm_plugin.failure() or "JAX sees no AMD or NVIDIA GPU to time kernels on"
        )
    chip = rocm.target_chip()
    if not (alike := rocm_devices.with_chip(devices, chip)):
        raise UnsupportedError(f"JAX_MXMMA_CHIP is {chip}; expected the chip of one of the GPUs")
    return min(alike, key=lambda device: device.core_count)


def _tune(problem: Matmul, bench: Bench, count: int, rounds: int) -> int:
    """Times one product's kernels and keeps the fastest. Returns how many gave wrong results."""
    print(f"\n{tuned.key(problem)}\n  measured us  estimated us  configuration", flush=True)
    estimates = bench.shortlist(problem, bench.chip, count)
    copies = _copies(problem)
    expected = jax.jit(lambda x: table.lower(problem, x, None, "xla", None)["out"])(copies[0])
    calls = {config: _call(problem, bench.platform, config, copies) for config in estimates}
    right = [
        config
        for config, call in calls.items()
        if all(jnp.array_equal(out, expected) for out in call())
    ]
    samples = [[_seconds(calls[config]) for config in right] for _ in range(rounds)]
    times = dict(zip(right, map(statistics.median, zip(*samples, strict=True)), strict=True))
    for config, estimate in estimates.items():
        measured = f"{1e6 * times[config] / len(copies):.1f}" if config in times else "WRONG"
        estimated = "" if estimate is None else f"{estimate:.1f}"
        print(f"  {measured:>11}  {estimated:>12}  {config}")
    if times:
        winner = min(times, key=times.__getitem__)
        bench.tables.store(problem, bench.chip, winner)
        number = [*estimates].index(winner) + 1
        print(f"  kept number {number} in {tuned.path(bench.chip)}", flush=True)
    return len(calls) - len(right)


def _nvidia_shortlist(problem: Matmul, chip: NvidiaChip, count: int) -> dict[str, None]:
    return dict.fromkeys([*nvidia_selecting.candidates(problem, chip)][:count])


def _amd_shortlist(problem: Matmul, chip: Chip, count: int) -> dict[KernelConfig, float]:
    """The best of each route first, and at most two alike while there are others."""
    routes: collections.Counter[object] = collections.Counter()
    tiles: collections.Counter[object] = collections.Counter()
    choices, urgency = selecting.candidates(problem, chip), {}
    for config, choice in choices.items():
        route = choice.route
        tile = route, choice.product.tile_m, choice.product.tile_n
        urgency[config] = routes[route] > 0, tiles[tile] >= 2
        routes[route] += 1
        tiles[tile] += 1
    chosen = sorted(choices, key=urgency.__getitem__)[:count]
    return {x: choice.microseconds for x, choice in choices.items() if x in chosen}


def _copies(problem: Matmul) -> list[Arrays]:
    """Copies of the operands. They share nothing, or XLA could expand one once for them all."""
    inputs = jax.device_put(exact_inputs(problem))
    count = min(_MOST_COPIES, _WORKING_SET // sum(x.nbytes for x in problem.buffers.values()))
    return [inputs, *(jax.tree.map(jnp.copy, inputs) for _ in range(count - 1))]


def _call(
    problem: Matmul, platform: str, config: object, copies: list[Arrays]
) -> Callable[[], list[jax.Array]]:
    def multiply(copies: list[Arrays]) -> list[jax.Array]:
        return [table.lower(problem, x, platform, "native", config)["out"] for x in copies]

    return functools.partial(jax.jit(multiply), copies)


def _seconds(call: Callable[[], object]) -> float:
    start = perf_counter()
    jax.block_until_ready(call())
    return perf_counter() - start
