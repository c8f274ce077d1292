"""The `faltung` command."""

import argparse
import sys
from collections.abc import Sequence

from faltung import FaltungError, __version__
from faltung.bench import check, info, warm
from faltung.bench import command as bench
from faltung.patching import command as patching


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
    summary = (patching.__doc__ or "").partition("\n")[0]
    commands.add_parser("run", help=summary, description=patching.__doc__, formatter_class=command.formatter_class)
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        if words[:1] == ["run"] and words[1:2] not in (["-h"], ["--help"]):  # The rest is for python to parse.
            return patching.run_patched(words[1:])
        arguments = parser.parse_args(words)
        return int(arguments.run(arguments))
    except (FaltungError, OSError, MemoryError, ImportError) as error:
        print(f"faltung: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
