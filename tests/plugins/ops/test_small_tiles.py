import dataclasses

import pytest

from tests.plugins.ops import harness
from tests.plugins.ops.cases import linear_case
from tests.support.gpu import needs_gpu


@needs_gpu
@pytest.mark.parametrize("weight_format", ["fp8", "bf16"])
@pytest.mark.parametrize(
    ("outputs", "epilogue"),
    [(1000, "gated_residual"), (4040, "gelu"), (8136, "none"), (12232, "residual")],
    ids=["64x64", "64x128", "128x128", "128x192"],
)
def test_hoppers_small_tiles_give_the_bits_of_its_large_one(weight_format, outputs, epilogue):
    options = {"weight_format": weight_format, "epilogue": epilogue, "device": "cuda"}
    op, inputs = linear_case((1, 250), 2064, outputs, shards=1, **options)
    (small,), (large,) = (
        harness.run_guarded(one, inputs, harness.find_tactic(one, "sm90"))
        for one in (op, dataclasses.replace(op, shards=2))
    )
    assert harness.same_bits(small, large)
