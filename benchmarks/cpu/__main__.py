"""Times the CPU kernels beside XLA and llama.cpp, and prints tables for docs/results.md.

    python benchmarks/cpu [SECTION ...]

It needs Linux, a C++ compiler and the `examples` extra. llama.cpp, with its ggml, is an
optional peer, built for this machine by
`pip install --no-binary llama-cpp-python llama-cpp-python`. So is torch.
"""

import argparse
import importlib.metadata
import re
from pathlib import Path

import ggml
import jax
import limits
import sections

from jax_mxmma._backends import cpu

SECTIONS = {
    "headline": sections.headline,
    "models": sections.whole_models,
    "chain": sections.chain,
    "cores": sections.cores,
    "torch": sections.beside_torch,
    "gradients": sections.gradients,
    "few_rows": sections.few_rows,
    "products": sections.products,
    "fp8": sections.fp8,
    "integers": sections.integers,
    "quantize": sections.quantize,
    "experts": sections.experts,
    "attention": sections.attention,
    "threads": sections.threads,
    "rows": sections.rows,
    "layers": sections.layers,
    "memory": sections.memory,
}


def describe_machine() -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    facts = dict(re.findall(r"^(model name|cpu family|model|cache size)\s*: (.*)", cpuinfo, re.M))
    peers = f"JAX {jax.__version__}"
    if ggml.is_installed():
        peers += f", ggml from llama-cpp-python {importlib.metadata.version('llama-cpp-python')}"
    amx = " It has AMX, which XLA may use for bfloat16: compare with float32 too."
    return (
        f"{limits.THREADS} cores of {facts.get('model name')} (family {facts.get('cpu family')}, "
        f"model {facts.get('model')}, cache {facts.get('cache size')}), "
        f"running the `{cpu.instruction_set()}` kernels; {peers}."
        f"{amx if 'amx_bf16' in cpuinfo else ''}\nMeasured limits: {limits.describe()}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    arguments = parser.parse_args()
    if unknown := set(arguments.sections) - set(SECTIONS):
        parser.error(f"no section is called {unknown.pop()!r}; expected {', '.join(SECTIONS)}")
    print(describe_machine())
    for name in arguments.sections or SECTIONS:
        for line in SECTIONS[name]():
            print(line, flush=True)


if __name__ == "__main__":
    main()
