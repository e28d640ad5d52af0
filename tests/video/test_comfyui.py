"""The parts that the ComfyUI node gives, called as ComfyUI's stock nodes call them."""

import numpy as np
import pytest
import torch
from diffusers import AutoencoderKLWan, WanTransformer3DModel
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

import thor_trt
from comfyui import parts
from tests.support import exports
from tests.video import bundles


@pytest.fixture
def bundle():
    return parts.OpenBundle(bundles.shared("i2v"), "reference", lambda: None)


@torch.no_grad()
def test_the_vae_takes_comfyuis_ranges(bundle):
    theirs = AutoencoderKLWan.from_pretrained(exports.checkpoint("i2v") / "vae")
    ours = parts.Vae(bundle, "full", lambda: None)
    pixels = torch.rand(6, 18, 24, 4, generator=torch.Generator().manual_seed(0))
    video = (2 * pixels[:5, 1:17, :, :3] - 1).permute(3, 0, 1, 2)[None]
    latents = theirs.encode(video).latent_dist.mode()
    assert (ours.encode_tiled(pixels, tile_x=64) - latents).norm() < 0.02 * latents.norm()
    expected = (theirs.decode(latents).sample.movedim(1, -1) + 1) / 2
    assert (ours.decode(latents) - expected).norm() < 0.02 * expected.norm()


def encoded(bundle, *phrases):
    clip = parts.TextEncoder(bundle, lambda: None, lambda text: phrases)
    return clip.encode_from_tokens_scheduled(clip.tokenize("any"))[0][0]


def test_emphasis_scales_a_phrases_distance_from_no_prompt(bundle):
    def tokens(text):
        return int(encoded(bundle, (text, 1))[0].any(1).sum()) - 1  # Without the closing one.

    expected, empty = encoded(bundle, ("a red fox runs", 1)), encoded(bundle)
    for rows, weight in (slice(tokens("a")), 0.5), (slice(tokens("a red"), tokens("a red fox")), 2):
        expected[0, rows] = empty[0, rows] + weight * (expected - empty)[0, rows]
    actual = encoded(bundle, ("a", 0.5), (" red ", 1), ("fox", 2), (" ", 3), ("runs", 1))
    torch.testing.assert_close(actual, expected)


def test_an_expert_runs_again_after_unloading_and_refuses_patches(bundle):
    text = encoded(bundle, ("a fox", 1))
    expert = parts.Expert(bundle, "transformer_2")
    x = torch.randn(1, expert.patch_embedding.weight.shape[1], 1, 4, 4)
    part = thor_trt.load(bundle.folder, "reference")["transformer_2"]
    expected = part(hidden_states=x, timestep=500, encoder_hidden_states=text)["sample"]
    for _ in range(2):
        actual = expert(x, torch.tensor([500.0]), text, control=None, transformer_options={})
        np.testing.assert_array_equal(actual, expected)
        parts.Parts(bundle, ["transformer_2"]).close()
        assert list(bundle.backend._graphs) == ["text_encoder"]
    for option in "patches_replace", "rope_options", "optimized_attention_override":
        with pytest.raises(thor_trt.Error, match=option):
            expert(x, torch.tensor([500.0]), text, transformer_options={option: {"dit": 1}})
    with pytest.raises(thor_trt.Error, match="context_latents"):
        expert(x, torch.tensor([500.0]), text, {}, clip_fea=x, context_latents=[x])


def test_a_lora_finds_wans_own_names_for_its_layers_and_so_reaches_the_refusal(bundle):
    weights = parts.Expert(bundle, "transformer").state_dict()
    converted = convert_wan_transformer_to_diffusers(dict(weights))
    with torch.device("meta"):
        blocks = WanTransformer3DModel().blocks.named_modules(prefix="blocks")
    assert set(converted) == {f"{x}.weight" for x, y in blocks if isinstance(y, torch.nn.Linear)}


def test_latents_that_do_not_fill_their_patches_wrap_around(bundle):
    expert, text = parts.Expert(bundle, "transformer"), torch.randn(1, 4, 128)
    x = torch.randn(1, expert.patch_embedding.weight.shape[1], 1, 3, 5)
    wrapped = x[:, :, :, [0, 1, 2, 0]][..., [0, 1, 2, 3, 4, 0]]
    odd, even = (expert(latents, torch.tensor([500.0]), text, {}) for latents in (x, wrapped))
    assert torch.equal(odd, even[..., :3, :5])


def test_an_interrupt_stops_the_decoder(bundle):
    bundle.check_interrupt = lambda: 1 / 0
    with pytest.raises(ZeroDivisionError):
        parts.Vae(bundle, "full", lambda: None).decode(torch.zeros(1, 16, 2, 2, 2))
