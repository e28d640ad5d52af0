"""Runs the feed-forward layers of a diffusers Wan model on the FP8 kernels, as torch ops.

python samples/diffusers_ops.py [CHECKPOINT]

Without a checkpoint it makes a small random model. Without a GPU the ops run their definitions.
"""

import argparse

import torch
from diffusers import WanTransformer3DModel
from torch import Tensor, nn

from thor_trt import ops

E4M3_MAX = 448


class Fp8Linear(nn.Module):
    def __init__(self, linear: nn.Linear, epilogue: str = "none") -> None:
        super().__init__()
        weight = linear.weight.detach().float()
        scale = weight.abs().max().reshape(1) / E4M3_MAX
        self.codes = nn.Buffer((weight / scale).to(torch.float8_e4m3fn).view(torch.int8))
        self.scale = nn.Buffer(scale)
        self.bias = linear.bias
        self.epilogue = epilogue

    def forward(self, x: Tensor) -> Tensor:
        return ops.fused_linear(  # type: ignore[attr-defined]
            x, self.codes, self.scale, self.bias, weight_format="fp8", epilogue=self.epilogue
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description="Put the FP8 kernels inside a diffusers model.")
    parser.add_argument("checkpoint", nargs="?", help="a diffusers folder or a Hugging Face id")
    checkpoint = parser.parse_args().checkpoint
    torch.manual_seed(0)
    if checkpoint:
        model = WanTransformer3DModel.from_pretrained(checkpoint, subfolder="transformer")
    else:
        model = WanTransformer3DModel(num_attention_heads=2, ffn_dim=768, num_layers=2)
    like = torch.empty(
        0, dtype=torch.bfloat16, device="cuda" if torch.cuda.is_available() else "cpu"
    )
    model = model.to(like).eval()

    latents = torch.randn(1, model.config.in_channels, 3, 16, 24).to(like)
    text = torch.randn(1, 512, model.config.text_dim).to(like)
    timestep = torch.tensor([900], device=like.device)
    before = model(latents, timestep, text).sample.float()

    for block in model.blocks:
        up, down = block.ffn.net[0].proj, block.ffn.net[2]
        block.ffn = nn.Sequential(Fp8Linear(up, epilogue="gelu"), Fp8Linear(down))

    after = model(latents, timestep, text).sample.float()
    print(f"FP8 changes the output by {(after - before).norm() / before.norm():.4f}")


if __name__ == "__main__":
    main()
