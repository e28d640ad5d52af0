"""Writes this version's fixtures, which every later release must open: python -m tests.release"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.release import archive
from thor_trt.errors import Error


def is_tagged(version):
    tags = ["git", "-C", archive.ROOT, "tag", "--list", version, f"v{version}"]
    done = subprocess.run(tags, capture_output=True, text=True)
    if done.returncode:
        raise Error(f"git cannot tell whether {version} is released: {done.stderr.strip()}")
    return bool(done.stdout.strip())


def check_may_write(version, replace):
    if replace not in (None, version):
        raise Error(
            f"this tree is version {version}, so it cannot write the fixtures of {replace}."
        )
    if not (archive.HERE / version).exists():
        return
    if is_tagged(version):
        raise Error(f"{version} is released, so its fixtures stay. Raise pyproject.toml's version.")
    if not replace:
        raise Error(f"{version} has fixtures. If it is not released yet, add --replace {version}.")


def write(destination):
    from tests.release import page, saved_plugins, surface, tiny_bundles  # They import torch.

    with tempfile.TemporaryDirectory() as scratch:
        draft, bundles = Path(scratch, "draft"), Path(scratch, "bundles")
        draft.mkdir()
        texts = {archive.PLUGINS: saved_plugins.describe_all(), archive.SURFACE: surface.describe()}
        for name, content in texts.items():
            lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
            (draft / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")
        tiny_bundles.write(bundles)
        archive.pack(bundles, draft / archive.BUNDLES)
        shutil.copytree(draft, destination, dirs_exist_ok=True)
    page.write()


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m tests.release", description=__doc__)
    parser.add_argument("--replace", metavar="VERSION", help="write an unreleased version's again")
    replace, destination = parser.parse_args(arguments).replace, archive.HERE / archive.VERSION
    try:
        check_may_write(archive.VERSION, replace)
        write(destination)
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    size = sum(path.stat().st_size for path in destination.iterdir())
    print(f"Wrote {destination} ({size / 1e6:.2f} MB) and updated docs/reference/compatibility.md.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
