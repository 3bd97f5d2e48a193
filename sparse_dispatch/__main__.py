"""The command line: `python -m sparse_dispatch check`."""

import argparse
import re
import sys
from collections.abc import Sequence

from sparse_dispatch._selfcheck.cases import variants
from sparse_dispatch._selfcheck.report import check


def _architecture(text: str) -> int:
    if not re.fullmatch(r"sm_\d{2,3}", text) or int(text[3:]) < 80:
        raise argparse.ArgumentTypeError(f"{text!r} is not sm_80 or a later architecture, such as sm_90")
    return int(text[3:])


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m sparse_dispatch")
    about = "run each kernel against its reference on every device, and exit with 1 on a mismatch"
    command = parser.add_subparsers(required=True, dest="command").add_parser(
        "check", help=about, description=about
    )
    command.add_argument(
        "--arch",
        action="append",
        default=[],
        type=_architecture,
        metavar="sm_90",
        help="also compile the GPU kernels for this target, and fail if one spills; needs no GPU",
    )
    command.add_argument("--compile-only", action="store_true", help="with --arch: run no kernel")
    command.add_argument("--every-width", action="store_true", help="try every tile in every dtype")
    names = sorted({variant.name for variant in variants()})
    command.add_argument(
        "--only", nargs="+", choices=names, default=names, metavar="CASE", help=", ".join(names)
    )
    options = parser.parse_args(arguments)
    if options.compile_only and not options.arch:
        command.error("--compile-only needs --arch")
    chosen = [variant for variant in variants(options.every_width) if variant.name in options.only]
    return int(check(options.arch, chosen, runs=not options.compile_only) > 0)


if __name__ == "__main__":
    sys.exit(main())
