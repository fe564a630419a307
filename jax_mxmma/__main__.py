"""`jax-mxmma`, or `python -m jax_mxmma`: `convert | info | selftest | kernel | tune`."""

import argparse
import sys
from collections.abc import Sequence

from jax_mxmma._commands import convert, info, kernel, selftest, tune
from jax_mxmma._core.problem import UnsupportedError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="jax-mxmma")
    commands = parser.add_subparsers(required=True, dest="command")
    for module in (convert, info, selftest, kernel, tune):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ModuleNotFoundError, OSError, UnsupportedError, ValueError) as error:
        print(f"{parser.prog} {arguments.command}: error: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
