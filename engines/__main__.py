"""python -m engines build DIR"""

from __future__ import annotations

import argparse
import logging
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from engines import cli
from thor_trt.errors import Error


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m engines", allow_abbrev=False)
    summary = "build a TensorRT engine for each part of a bundle"
    commands = parser.add_subparsers(dest="command", required=True)
    build = commands.add_parser("build", help=summary, description=summary, allow_abbrev=False)
    build.add_argument("bundle", type=Path, metavar="DIR", help="what `python -m export` wrote")
    build.add_argument(
        "--dry-run", action="store_true", help="check the bundle and print the trtexec commands"
    )
    cli.add_build_options(build)
    args = parser.parse_args(argv)
    try:
        if args.dry_run:
            from engines import planning, trtexec

            jobs = planning.plan_jobs(
                args.bundle, args.size, args.frames, args.max_context, args.embed_weights
            )
            print(trtexec.script(jobs))
        else:
            cli.build_from_args(args.bundle, args)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    return 0


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    logging.getLogger("thor_trt").setLevel(logging.INFO)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it too cleans up.
    sys.exit(main())
