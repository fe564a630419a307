"""Times `jax-mxmma convert` in turns with llm-compressor's `model_free_ptq`, on one model folder.

Each run is a new process, whose time includes its imports. For Linux.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

SCHEMES = {
    "nvfp4": "NVFP4A16",
    "mxfp4": "MXFP4A16",
    "fp8_row": "FP8_DYNAMIC",
    "int4_1x128": "W4A16",
}
PEER = """
import sys, llmcompressor
llmcompressor.model_free_ptq(*sys.argv[1:], ignore=["lm_head", "re:.*embed.*"], device="cpu")
"""


def measure(command):
    """Seconds, and the peak of resident memory in GB."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(command, stdout=log, stderr=log)
        _, process.returncode, usage = os.wait4(process.pid, 0)
        if process.returncode:
            log.seek(0)
            sys.exit(log.read())
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a model folder")
    parser.add_argument("--peer", default=sys.executable, help="a Python with llm-compressor")
    parser.add_argument("--formats", nargs="+", default=[*SCHEMES], choices=SCHEMES)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    ours, peer = [sys.executable, "-m", "jax_mxmma", "convert"], [arguments.peer, "-c", PEER]
    print("| format | ours | llm-compressor | ratio |\n|---|--:|--:|--:|")
    for format in arguments.formats:
        runs = [], []
        for _ in range(arguments.rounds):
            with tempfile.TemporaryDirectory() as out:
                runs[0].append(measure([*ours, arguments.source, f"{out}/a", "--format", format]))
                runs[1].append(measure([*peer, arguments.source, f"{out}/b", SCHEMES[format]]))
        medians = [[*map(statistics.median, zip(*own, strict=True))] for own in runs]
        cells = [f"{seconds:.1f} s, {memory:.2f} GB" for seconds, memory in medians]
        print("|", format, "|", " | ".join(cells), f"| {medians[1][0] / medians[0][0]:.2f} |")


if __name__ == "__main__":
    main()
