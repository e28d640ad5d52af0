"""What these tests share: changes to a private copy of a checkpoint, and a child's environment."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests.support import exports, nvidia

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
ENVIRONMENT = nvidia.environment()


def copy_checkpoint(folder, variant="t2v"):
    return shutil.copytree(exports.checkpoint(variant), folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


def shard(folder, dtype=torch.bfloat16):
    """Has diffusers save one transformer again, in shards, and returns them."""
    from diffusers import WanTransformer3DModel

    model = WanTransformer3DModel.from_pretrained(folder)
    model.load_state_dict(
        {k: v.to(dtype).clone() for k, v in model.state_dict().items()}, assign=True
    )
    shutil.rmtree(folder)
    model.save_pretrained(folder, max_shard_size="2MB")
    shards = sorted(folder.glob("*.safetensors"))
    assert len(shards) > 1
    return shards


def snapshot(folder):
    return {
        path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()
    }
