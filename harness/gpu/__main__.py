"""Runs a module on the simulated GPU: `python -m harness.gpu [--if-possible] MODULE ARGUMENTS`."""

import argparse
import os
import runpy
import sys

from . import runtime, start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--if-possible", action="store_true", help="where it cannot be built, say so and succeed")
    parser.add_argument("module")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if missing := runtime.missing():
        print(f"NOT RUN: the simulated GPU needs {missing}.", file=sys.stderr)
        is_required = bool(os.environ.get("CI")) and runtime.missing_platform() is None
        sys.exit(is_required or not args.if_possible)
    start()
    sys.argv = [args.module, *args.arguments]
    runpy.run_module(args.module, run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    main()
