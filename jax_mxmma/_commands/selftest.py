"""Checks products, quantising and training on this machine's devices."""

import argparse

import jax

from jax_mxmma._backends import cuda, rocm, rocm_plugin
from jax_mxmma._backends.backend import devices_of
from jax_mxmma._backends.table import IMPLEMENTATIONS
from jax_mxmma._commands.selftest_checks import Check, Runner, against, against_float64
from jax_mxmma._core.formats import E3M2, E4M3, E5M2, Format
from jax_mxmma._core.problem import UnsupportedError
from jax_mxmma._cuda.many_rows import is_float8
from jax_mxmma._rocm.hardware.chips import chip_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--implementation",
        choices=[name for name in IMPLEMENTATIONS if name],
        help="by default native on CPUs and on AMD and NVIDIA GPUs, and xla elsewhere",
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="the checks whose names hold it")


def run(arguments: argparse.Namespace) -> int:
    if reason := rocm_plugin.failure():
        print(f"FAILED: {reason}\nTo check the CPU alone, set JAX_PLATFORMS=cpu")
        return 1
    verdicts, devices = [], _devices()
    for device in devices:
        has_kernels = device.platform == "cpu" or device in rocm.devices() + cuda.devices()
        runner = Runner(device, arguments.implementation or ("native" if has_kernels else "xla"))
        groups = {"worst error / sum(|a| |b|), against float64": against_float64()}
        if other := _other(runner, devices[0]):
            groups[f"against {other.implementation} on {other.device}"] = against(other)
        for title, checks in groups.items():
            print(f"{device} ({device.device_kind}), {runner.implementation}: {title}")
            verdicts += [_passes(x, runner) for x in checks if arguments.only in x.name]
    if arguments.only and not verdicts:
        print(f"FAILED: --only is {arguments.only!r}; expected a part of a check's name")
        return 1
    failures = verdicts.count(False)
    print(f"{failures} checks FAILED" if failures else "all checks passed")
    return int(failures > 0)


def _passes(check: Check, runner: Runner) -> bool:
    """Prints its line. The name comes first, in case the check ends the process."""
    print(f"  {check.name:<44}", end=" ", flush=True)
    try:
        error = check.error(runner)
    except (RuntimeError, UnsupportedError) as reason:
        print(f"FAILED: {reason}")
        return False
    bound = 0.0
    if check.formats:
        bound = error_bound(runner.device, *check.formats, runner.implementation)
    print(f"{error:8.1e}  {'ok' if error <= bound else f'FAILED, above {bound}'}")
    return bool(error <= bound)


def error_bound(device: jax.Device, a: Format, b: Format, implementation: str = "native") -> float:
    """The largest error that a product may have, as a fraction of `sum(|a| |b|)`."""
    if a.is_plain_integer:
        return 0
    chip = cuda.chip_of(device).name if device in cuda.devices() else ""
    if implementation.startswith("simulate:sm_"):
        chip = implementation.removeprefix("simulate:")
    if chip == "sm_90" and is_float8(a, b):
        return 2e-3  # Hopper cuts sums of FP8 to 14 bits.
    # gfx950 cuts narrow products to 13 bits below the largest of each eight. The rest of FP6 and
    # FP4 span too few bits to lose any, and against a wider type FP8 is expanded first.
    elements = {a.element, b.element}
    is_narrow = max(element.bits for element in elements) <= 8
    is_cut = is_narrow and (elements & {E4M3, E5M2} or elements == {E3M2})
    is_gfx950 = device in rocm.devices() and chip_name(device.compute_capability) == "gfx950"
    if is_cut and is_gfx950:
        return 1e-3
    has_matrix_units = chip or device.platform != "cpu" or implementation.startswith("simulate:")
    return 1e-4 if has_matrix_units else 1e-5


def _devices() -> list[jax.Device]:
    """One CPU and every accelerator. `JAX_PLATFORMS` may omit the CPU, or make it the default."""
    others = [device for device in jax.local_devices() if device.platform != "cpu"]
    return list(dict.fromkeys(devices_of("cpu")[:1] + others + rocm.devices() + cuda.devices()))


def _other(runner: Runner, first: jax.Device) -> Runner | None:
    """A second opinion, from the CPU if JAX has one."""
    if runner.implementation != "xla":
        return Runner(first, "xla")
    return Runner(first, "native") if first.platform == "cpu" else None
