"""A damaged file gives a `thor_trt.Error` or does no harm, within the caps on time and memory."""

import random

import pytest

from tests.fuzz.caps import BYTES, TookTooLong, capped
from tests.fuzz.stored_files import TARGETS

RUNS = 40


@pytest.mark.parametrize("name", TARGETS)
def test_damage_is_refused_or_harmless(name, tmp_path):
    target = TARGETS[name](tmp_path)
    assert target.accepts(target.sound)
    damaged = (target.damage(target.sound, random.Random(seed)) for seed in range(RUNS))
    assert sum(map(target.accepts, damaged)) < RUNS


def test_the_caps_stop_a_hang_and_a_glutton():
    with pytest.raises(TookTooLong), capped(seconds=0.01):
        while True:
            pass
    with pytest.raises(MemoryError), capped():
        bytearray(2 * BYTES)
