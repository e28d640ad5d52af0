"""Quantised copies of the small checkpoints, and what their bundles hold."""

import json
import shutil

from safetensors.torch import load_file

from export.__main__ import main
from tests.export import writers
from tests.support import qwen_models
from thor_trt.bundle.onnx_files import read_model
from thor_trt.runtime.eager.backend import read_weights
from thor_trt.runtime.eager.initializers import read_inline

DELTA, ATTENTION = "model.layers.0.linear_attn", "model.layers.3.self_attn"
MLP = "model.layers.0.mlp"
_NEVER_QUANTISED = ("embed_tokens", "gate.", "in_proj_ba", "in_proj_b.", "in_proj_a.")


def export(out, model, *options):
    return main(["qwen3-next", "--no-build", "--out", str(out), "--model", str(model), *options])


def verify(bundle, model):
    return main(["verify", str(bundle), "--model", str(model), "--backend", "reference"])


def written_by(folder, writer, variant="next", leave_out=("lm_head",)):
    """The miniature with its matrices through `writer`, and what it stores."""
    source, stored = qwen_models.checkpoint(variant), {}
    for file in source.glob("*.safetensors"):
        for key, x in load_file(file).items():
            if x.ndim != 2 or any(word in key for word in (*_NEVER_QUANTISED, *leave_out)):
                stored[key] = x
            else:
                stored |= {key.removesuffix("weight") + n: y for n, y in writer(x).items()}
    writers.save(folder / "model.safetensors", stored)
    shutil.copy(source / "config.json", folder)
    return stored


def initializers(bundle):
    model = read_model(bundle / "decoder.onnx")
    inline = {x.name: read_inline(x) for x in model.graph.initializer if x.raw_data}
    return inline | read_weights(model, bundle / "decoder.onnx", "cpu")


def ports(tensors, node):
    return {k.removeprefix(f"{node}."): x for k, x in tensors.items() if k.startswith(f"{node}.")}


def report(bundle):
    return json.loads((bundle / "quantisation.json").read_text())["parts"]["decoder"]
