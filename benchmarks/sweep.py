"""Estimates the AMD kernels on the layers of three models, and lists the worst cases.

It needs no GPU, and compiles nothing unless --compile is given. Nothing here is a measurement.
Each case is held against its roofline, the longer of its products at the matrix unit's peak and
its bytes at memory's, plus one launch. No fitted constant enters the roofline.
"""

import argparse
import dataclasses
import itertools
import statistics
import time

from jax_mxmma._core.formats import BF16, FORMATS
from jax_mxmma._core.grouped import IndexedMatmul, RaggedMatmul
from jax_mxmma._core.products import Matmul
from jax_mxmma._rocm.config import KernelConfig
from jax_mxmma._rocm.hardware.chips import CHIPS, Fit
from jax_mxmma._rocm.kernels import estimate, selecting
from jax_mxmma._rocm.kernels.feeding import rank_feedings

# N and K, and for experts how many there are and how many a token meets. From each model's
# config.json. Projections that share their input are joined.
LAYERS = {
    "Llama 3 8B qkv": (6144, 4096),
    "Llama 3 8B o": (4096, 4096),
    "Llama 3 8B gate, up": (28672, 4096),
    "Llama 3 8B down": (4096, 14336),
    "gpt-oss qkv": (5120, 2880),
    "gpt-oss o": (2880, 4096),
    "gpt-oss-20b experts' gate, up": (5760, 2880, 32, 4),
    "gpt-oss-20b experts' down": (2880, 2880, 32, 4),
    "DeepSeek-V3 q_a, kv_a": (2112, 7168),
    "DeepSeek-V3 q_b": (24576, 1536),
    "DeepSeek-V3 kv_b": (32768, 512),
    "DeepSeek-V3 o": (7168, 16384),
    "DeepSeek-V3 experts' gate, up": (4096, 7168, 256, 8),
    "DeepSeek-V3 experts' down": (7168, 2048, 256, 8),
}
PAIRS = [
    "mxfp4,mxfp4", "mxfp8_e4m3,mxfp8_e4m3", "mxfp8_e4m3,mxfp4", "nvfp4,nvfp4",
    "fp8_1x128,fp8_1x128", "bfloat16,mxfp4",
]  # fmt: skip
TOKENS = [1, 4, 16, 32, 128, 512, 2048, 8192]
BANDS = {"1 to 16": range(1, 17), "17 to 512": range(17, 513), "above 512": range(513, 1 << 31)}
MOST_GATHERED = 16  # Tokens. More are sorted by expert.


@dataclasses.dataclass
class Case:
    chip: str
    pair: str
    layer: str
    tokens: int
    at_peaks: bool = False
    is_compiled: bool = False

    def __post_init__(self):
        problem = make_problem(self.pair, self.tokens, *LAYERS[self.layer])
        chip, start = CHIPS[self.chip], time.process_time()
        self.choice = selecting.by_estimate(problem, chip)
        self.seconds_to_choose = time.process_time() - start
        if self.is_compiled:
            self.choice = selecting.by_default(problem, chip)
        if self.at_peaks:  # The plan stays the one that users get.
            peaks = dataclasses.replace(chip, fit=Fit())
            self.choice = selecting.by_estimate(problem, peaks, self.choice.config)
        self.launch, self.microseconds = self.choice.product.launch, self.choice.microseconds
        if self.is_compiled:
            from jax_mxmma._rocm.analysis import counting  # It needs the `rocm` extra.

            count = counting.count(self.choice)
            self.launch, self.microseconds = count.launch, count.microseconds
        fastest = rank_feedings(problem, chip, KernelConfig())[0]
        _, least = estimate.roofline(problem, chip, fastest)
        self.share = (least + Fit().launch_microseconds) / self.microseconds


def make_problem(pair, tokens, n, k, experts=0, chosen=1):
    types, rows = (*(FORMATS[name] for name in pair.split(",")), BF16), tokens * chosen
    if not experts:
        return Matmul(*types, rows, n, k)
    if tokens <= MOST_GATHERED:
        return IndexedMatmul(*types, 1, n, k, (tokens, 1), (experts,), index_batch=(tokens, chosen))
    return RaggedMatmul(*types, rows, n, k, (), (experts,), segments=experts + 2)


def table(*columns):
    print(f"\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def summarise(cases):
    print("Estimated share of the roofline, in percent: the median, and the worst in brackets.")
    table("chip", "`a`, `b`", *(f"M {band}" for band in BANDS))
    for (chip, pair), group in itertools.groupby(cases, lambda case: (case.chip, case.pair)):
        alike = list(group)
        bands = [[100 * x.share for x in alike if x.tokens in band] for band in BANDS.values()]
        cells = [f"{statistics.median(x):.0f} ({min(x):.0f})" if x else "" for x in bands]
        row(chip, pair.replace("_e4m3", "").replace(",", ", "), *cells)


def list_worst(cases, count):
    table("share", "chip", "`a`, `b`", "layer", "M", "route", "us", "bound by", "fill")
    for case in sorted(cases, key=lambda case: case.share)[:count]:
        cells = [f"{case.share:.0%}", case.chip, case.pair, case.layer, case.tokens]
        cells += [case.choice.route, f"{case.microseconds:.1f}", case.launch.bound]
        row(*cells, f"{case.launch.fill:.0%}")


def pair(text):
    a, b = text.split(",")
    if not all(name in FORMATS for name in (a, b)):
        raise argparse.ArgumentTypeError(f"got {text!r}; expected two of {', '.join(FORMATS)}")
    make_problem(text, 1, 32, 32)
    return text


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    chips = ["gfx950", "gfx942", "gfx1201", "gfx1250"]
    parser.add_argument("--chips", nargs="+", choices=list(CHIPS), default=chips)
    parser.add_argument("--formats", nargs="+", type=pair, default=PAIRS, metavar="A,B")
    parser.add_argument("--tokens", nargs="+", type=positive, default=TOKENS, metavar="M")
    parser.add_argument("--worst", type=positive, default=20, help="how many cases to list")
    parser.add_argument("--compile", action="store_true", help="count in the compiled loops")
    parser.add_argument("--peaks", action="store_true", help="use no fitted constants")
    arguments = parser.parse_args()
    axes = itertools.product(arguments.chips, arguments.formats, LAYERS, arguments.tokens)
    cases = [Case(*case, arguments.peaks, arguments.compile) for case in axes]
    summarise(cases)
    list_worst(cases, arguments.worst)
    times = [1e3 * case.seconds_to_choose for case in cases]
    print(
        f"\n{len(cases)} cases. Choosing took a median of {statistics.median(times):.0f} ms, "
        f"and at most {max(times):.0f}."
    )


if __name__ == "__main__":
    main()
