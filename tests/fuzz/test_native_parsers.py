"""The C++ parsers on damaged input, under ASan, UBSan and LeakSanitizer."""

import dataclasses
import os
import random
import subprocess

import pytest

from tests.fuzz.mutation import damage_bytes
from tests.fuzz.native_seeds import SEEDS, with_fields
from tests.release import archive, saved_plugins
from tests.support import host_build, trt_driver

RUNS, SECONDS = 2500, 60
MEMORY_CAPS = "hard_rss_limit_mb=1024:max_allocation_size_mb=64"


def accepted(inputs):
    done = subprocess.run(
        [host_build.build(sanitize=True) / "fuzz_parsers"],
        input=b"".join(len(x).to_bytes(4, "little") + x for x in inputs),
        env=os.environ | {"ASAN_OPTIONS": MEMORY_CAPS},
        capture_output=True,
        timeout=SECONDS,
    )
    culprit = inputs[len(done.stdout) :][:1]
    assert done.returncode == 0, f"{culprit}\n{done.stderr.decode(errors='replace')}"
    assert len(done.stdout) == len(inputs)
    return [answer == ord("1") for answer in done.stdout]


@pytest.mark.parametrize("target", SEEDS)
def test_damage_is_refused_or_harmless(target):
    if target.endswith("fields"):
        trt_driver.built_folder()  # Skips without TensorRT's headers.
    seeds, generator = list(SEEDS[target]()), random.Random(0)
    damaged = [damage_bytes(generator.choice(seeds), generator) for _ in range(RUNS)]
    answers = accepted(seeds + damaged)
    assert all(answers[: len(seeds)])
    assert 0 < sum(answers[len(seeds) :]) < RUNS * 0.9


def test_the_text_of_attributes_has_a_limit():
    sound = next(SEEDS["nodes"]())
    op, attributes, shapes = sound.split(b"\n", 2)
    padded = [b"\n".join((op, attributes.ljust(size, b";"), shapes)) for size in (4096, 4097)]
    assert accepted(padded) == [True, False]


def test_saved_fields_that_only_look_sound_are_refused():
    trt_driver.built_folder()
    saved = archive.read_json(archive.RELEASES[0], archive.PLUGINS)["ffn"]
    fields = saved_plugins.plan_of(saved).fields
    grants = fields["workspace_grants"]
    changes = (
        trt_driver.Field.of("default_tactic", 0),
        dataclasses.replace(grants, length=grants.length - 1, data=grants.data[:-1]),
    )
    inputs = [with_fields("r", saved["op"], (fields | {x.name: x}).values()) for x in changes]
    assert accepted(inputs) == [False, False]
