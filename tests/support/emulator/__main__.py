"""Compiles a source for Thor into an object that runs on Hopper. Other flags go to nvcc."""

import argparse
import re
import sys
from pathlib import Path

from tests.support.emulator.back_end import assemble
from tests.support.emulator.front_end import HEADERS, PTX, EmulatorError, translate
from tests.support.emulator.rewrite import Options


def _is_current(folder: Path, command: str) -> bool:
    try:
        if (folder / "command").read_text() != command:
            return False
        translated = (folder / "command").stat().st_mtime
        listing = (folder / HEADERS).read_text().partition(": ")[2].replace("\\\n", "")
        inputs = [name.replace("\\ ", " ") for name in re.findall(r"(?:\\ |\S)+", listing)]
        return (folder / PTX).exists() and all(Path(i).stat().st_mtime < translated for i in inputs)
    except FileNotFoundError:
        return False


def compile_object(source: Path, flags: list[str], output: Path, options: Options) -> None:
    """Keeps Thor's PTX and the host code beside `output`, and reuses them while it can."""
    if not source.is_file():
        raise EmulatorError(f"{source} does not exist; name the source before nvcc's flags")
    if chosen := [
        flag for flag in flags if re.match(r"--?(gencode|generate-code|arch|gpu-)", flag)
    ]:
        raise EmulatorError(f"the target is always sm_110a: leave out {chosen[0]}")
    folder = output.with_suffix(".thor")
    command = repr([source.resolve(), Path.cwd(), flags])
    if not _is_current(folder, command):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / PTX).unlink(missing_ok=True)
        (folder / "command").write_text(command)  # First, so that an edit meanwhile is newer.
        translate(source, flags, folder)
    assemble(folder, output, options)


def main() -> int:
    parser = argparse.ArgumentParser(
        "python -m tests.support.emulator", description=__doc__, allow_abbrev=False
    )
    parser.add_argument("source", type=Path, help="a .cu file")
    parser.add_argument("output", type=Path, help="the object file to write")
    parser.add_argument(
        "--wait-seconds",
        type=float,
        default=Options.wait_seconds,
        help="a block that still waits this long after its start fails (default: %(default)s)",
    )
    parser.add_argument(
        "--lenient-waits",
        action="store_true",
        help="forgive a missing tcgen05.wait, except before an MMA reads an operand",
    )
    arguments, flags = parser.parse_known_args()
    if not 0 < arguments.wait_seconds <= 3600:
        parser.error("--wait-seconds must be above 0 and at most 3600")
    options = Options(arguments.wait_seconds, strict_waits=not arguments.lenient_waits)
    try:
        compile_object(arguments.source, flags, arguments.output, options)
    except EmulatorError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
