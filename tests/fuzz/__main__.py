"""A longer run of the Python targets than the tests make: python -m tests.fuzz [TARGET...]

`--corpus DIR` instead writes the seeds of the C++ targets, for libFuzzer.
"""

import argparse
import random
import sys
import tempfile
import time
import traceback
from pathlib import Path

from tests.fuzz.caps import TookTooLong
from tests.fuzz.native_seeds import SEEDS
from tests.fuzz.python_targets import TARGETS


def campaign(name, seconds, seed):
    """Prints each fault once, by where it was raised, and gives their count."""
    faults, runs, taken = set(), 0, 0
    with tempfile.TemporaryDirectory() as scratch:
        target, end = TARGETS[name](Path(scratch)), time.process_time() + seconds
        while time.process_time() < end:
            runs += 1
            try:
                taken += target.accepts(target.damage(target.sound, random.Random(seed + runs)))
            except (Exception, TookTooLong) as error:
                frames = traceback.extract_tb(error.__traceback__)
                ours = [x for x in frames if "site-packages" not in x.filename][-1]
                if (place := f"{ours.filename}:{ours.lineno}") not in faults:
                    print(f"  seed {seed + runs}, {place}: {error!r:.150}", flush=True)
                faults.add(place)
    print(f"{name}: {runs} inputs, {taken} accepted, {len(faults)} faults", flush=True)
    return len(faults)


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=30, help="of CPU time for each target")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--corpus", type=Path, metavar="DIR")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no target is called {', '.join(unknown)}; use {', '.join(TARGETS)}")
    if options.corpus:
        options.corpus.mkdir(parents=True, exist_ok=True)
        for name, seeds in SEEDS.items():
            for index, data in enumerate(seeds()):
                (options.corpus / f"{name}-{index}").write_bytes(data)
        return 0
    names = options.targets or TARGETS
    return int(sum(campaign(name, options.seconds, options.seed) for name in names) > 0)


if __name__ == "__main__":
    sys.exit(main())
