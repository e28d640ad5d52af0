"""The miniature is only a useful fixture if a mistake with any tensor shows in its output."""

import torch
from diffusers import WanPipeline, WanTransformer3DModel

from export.wan.source import miniature
from export.wan.source.opening import open_source
from tests.support import exports

KEY = "blocks.0.attn1.to_q.weight"


@torch.no_grad()
def test_every_tensor_moves_the_output():
    model = WanTransformer3DModel.from_pretrained(exports.checkpoint() / "transformer").float()
    generator = torch.Generator().manual_seed(0)
    latents = torch.randn(1, 16, 2, 6, 8, generator=generator)
    inputs = latents, torch.tensor([700.0]), torch.randn(1, 9, 128, generator=generator)
    expected = model(*inputs).sample
    for key, parameter in model.named_parameters():
        drawn = parameter.data
        parameter.data = torch.full_like(drawn, "norm" in key and key.endswith("weight"))
        change = (model(*inputs).sample - expected).norm() / expected.norm()
        parameter.data = drawn
        assert change > 0.01, key


def test_diffusers_loads_and_runs_the_whole_pipeline():
    pipeline = WanPipeline.from_pretrained(exports.checkpoint("ti2v"))
    video = pipeline("a fox", width=32, height=32, num_frames=5, num_inference_steps=1).frames[0]
    assert video.shape == (5, 32, 32, 3) and video.std() > 0.05


def test_experts_blocks_and_seeds_differ(tmp_path):
    parts = open_source(None).parts
    miniature.write(tmp_path, seed=1, num_layers=1)
    reseeded = open_source(str(tmp_path)).parts["transformer"]
    assert reseeded.config["num_layers"] == 1
    for other in (
        parts["transformer_2"].tensor(KEY),
        parts["transformer"].tensor(KEY.replace("0", "1")),
        reseeded.tensor(KEY),
    ):
        assert not torch.equal(parts["transformer"].tensor(KEY), other)
