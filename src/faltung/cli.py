"""The `faltung` command."""

import argparse
import sys
from collections.abc import Sequence

from faltung import FaltungError, __version__
from faltung.bench import check, info, warm
from faltung.bench import command as bench


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="faltung", description="Inspect and measure the convolution engine.")
    parser.add_argument("--version", action="version", version=f"faltung {__version__}")
    commands = parser.add_subparsers(required=True, metavar="command")
    for name, module in (("info", info), ("bench", bench), ("warm", warm), ("check", check)):
        command = commands.add_parser(
            name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (FaltungError, OSError) as error:
        print(f"faltung: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
