"""Runs a Python script with myop's drop-ins in place of the extensions that it imports."""

import argparse
import runpy
import sys
from pathlib import Path

from myop.compat._install import ORIGINALS, install


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m myop.compat", description=__doc__)
    parser.add_argument(
        "--replace",
        action="append",
        default=[],
        choices=ORIGINALS,
        help="serve this one even if its original is installed",
    )
    parser.add_argument("script", type=Path)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="the script's own")
    args = parser.parse_args()
    if not args.script.is_file():
        parser.error(f"there is no file {args.script}")
    install()
    install(*args.replace)
    # As if Python had been given the script, with its folder in place of the current one.
    sys.path[: 0 if getattr(sys.flags, "safe_path", False) else 1] = [str(args.script.resolve().parent)]
    sys.argv = [str(args.script), *args.arguments]
    runpy.run_path(str(args.script), run_name="__main__")


if __name__ == "__main__":
    main()
