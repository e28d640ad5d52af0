"""EasyCache's rule, on a model whose change is known."""

import numpy as np
import pytest

from thor_trt.video.sampling import Step
from thor_trt.video.step_cache import StepCache


def computed_steps(threshold, experts):
    """The latents rise by 1 a step, and the prompt's velocity by 1% of its first value."""
    cache, computed = StepCache(threshold, [Step(0, name, 2) for name in experts]), []
    for index in range(len(experts)):
        latents = np.full(3, float(index))
        if (reused := cache.reuse(index, latents)) is None:
            cache.record(100 + latents, guided=5 * latents)
            computed.append(index)
        else:
            np.testing.assert_allclose(reused, latents + 4 * computed[-1])
    assert cache.calls_saved == 2 * (len(experts) - len(computed))
    return computed


@pytest.mark.parametrize(
    ("threshold", "experts", "later"),
    [
        (0.005, "a" * 10, [7, 8, 9]),
        (0.025, "a" * 18, [9, 12, 15, 17]),  # Each step adds a little under 0.01.
        (9, "a" * 18, [17]),
        (9, "a" * 10 + "b" * 8, [10, 11, 17]),
    ],
)
def test_the_steps_that_run(threshold, experts, later):
    assert computed_steps(threshold, experts) == [*range(7), *later]
