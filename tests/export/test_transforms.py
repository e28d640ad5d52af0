"""OFT, BOFT and GLoRA: PEFT's against its merge, and LyCORIS's against dense matrices."""

import json

import pytest
import torch
from torch.testing import assert_close

from export.checkpoints.lora import Lora, merged
from export.checkpoints.weights import Computed, Weights
from tests.export import writers
from thor_trt import Error
from thor_trt.adapters.key_names import KeyFinder
from thor_trt.adapters.lora_keys import LoraKeys

ROWS, COLUMNS = 16, 32


def noise(*shape):
    return 0.2 * torch.randn(shape)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def merge(folder, base, tensors, config=None, strength=1.0):
    files = writers.layers(folder, tensors).files
    model = Weights({key: Computed(tuple(x.shape), x.__getitem__) for key, x in base.items()})
    stored = {key: x.shape for key, x in files.entries.items()}
    find = KeyFinder({key: key for key in base})
    keys = LoraKeys(files.where, stored, model.shapes, find, {}, config or {})
    assert not keys.unused
    result = merged(model, [Lora(files, keys, strength)])
    assert torch.equal(result.tensor("x.weight", slice(3, 9)), result.tensor("x.weight")[3:9])
    return {key: result.tensor(key) for key in base}


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *(("OFT", {"num_cayley_neumann_terms": n}) for n in range(1, 7)),
        ("OFT", {"use_cayley_neumann": False}),
        ("OFT", {"block_share": True}),
        ("OFT", {"coft": True, "eps": 0.5}),
        *(("BOFT", {"boft_n_butterfly_factor": n}) for n in (1, 3)),
        ("GLORA", {}),
        ("GLORA", {"config_A_B": "vector", "config_C": "vector", "config_D_E": "vector"}),
        ("GLORA", {"config_A_B": "constant", "config_C": "none", "config_D_E": "constant"}),
    ],
    ids=str,
)
def test_pefts_own(tmp_path, monkeypatch, method, settings):
    import peft
    from peft.tuners.boft import layer

    def block_diagonals(stages):
        return torch.stack([torch.block_diag(*blocks) for blocks in stages])

    # Without its CUDA extension for block-diagonal matrices, PEFT drops all stages but one.
    monkeypatch.setattr(layer, "get_fbd_cuda", lambda: True)
    monkeypatch.setattr(layer.FastBlockDiag, "apply", block_diagonals)
    model = torch.nn.ModuleDict({"x": torch.nn.Linear(COLUMNS, ROWS)})
    base = {key: x.clone() for key, x in model.state_dict().items()}
    settings = settings | ({"oft_block_size": 4} if method == "OFT" else {})
    config = peft.get_peft_config({"peft_type": method, "target_modules": ["x"], **settings})
    tuned = peft.get_peft_model(model, config)
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            parameter.data += noise(*parameter.shape)
    config.save_pretrained(tmp_path)
    stored = json.loads((tmp_path / "adapter_config.json").read_text())
    ours = merge(tmp_path, base, peft.get_peft_model_state_dict(tuned), stored)
    assert_close(ours, dict(tuned.merge_and_unload().state_dict()))


def rotations(blocks, limit, strength):
    skew, identity = blocks - blocks.mT, torch.eye(blocks.shape[-1])
    skew = skew * min(1, limit / skew.norm()) if limit else skew
    return strength * (identity + skew) @ (identity - skew).inverse() + (1 - strength) * identity


@pytest.mark.parametrize(("limit", "strength"), [(0, 1), (0.5, 0.7), (100, -1)])
def test_lycoris_oft_and_boft(tmp_path, limit, strength):
    weight, blocks, scales = noise(ROWS, COLUMNS), noise(3, 4, 4, 4), 1 + noise(ROWS, 1)

    def check(tensors, turned):
        tensors["x.alpha"] = torch.tensor(float(limit))
        ours = merge(tmp_path, {"x.weight": weight}, tensors, strength=strength)
        assert_close(ours["x.weight"], weight + strength * (turned - weight))

    dense = torch.block_diag(*rotations(blocks[0], limit, strength))
    check({"x.oft_blocks": blocks[0]}, dense.T @ weight)
    turned = weight
    for stage, turns in enumerate(rotations(blocks, limit, strength)):
        gap = 2 << stage  # Each row goes next to the one that lies this far after it.
        order = [row + x for row in range(ROWS) if row // gap % 2 == 0 for x in (0, gap)]
        shuffle = torch.eye(ROWS)[order]
        turned = shuffle.T @ torch.block_diag(*turns) @ shuffle @ turned
    check({"x.oft_blocks": blocks, "x.rescale": scales}, turned * scales)


@pytest.mark.parametrize("rows", [ROWS, COLUMNS])
@pytest.mark.parametrize("names", ["a1 a2 b1 b2", "a2 a1 b2 b1"])
def test_lycoris_glora_in_both_orders(tmp_path, names, rows):
    weight = noise(rows, COLUMNS)
    a, b, c, d = halves = noise(COLUMNS, 4), noise(4, COLUMNS), noise(rows, 4), noise(4, COLUMNS)
    tensors = {f"x.{name}.weight": x for name, x in zip(names.split(), halves, strict=True)}
    ours = merge(tmp_path, {"x.weight": weight}, tensors | {"x.alpha": torch.tensor(2.0)}, None, 3)
    assert_close(ours["x.weight"], weight + 3 * 2 / 4 * (weight @ a @ b + c @ d))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"oft_blocks": (8, 4, 4)}, "does not fit"),
        ({"oft_blocks": (4, 4, 4, 4)}, "does not fit"),
        ({"boft_R": (1, 8, 4, 4)}, "is incomplete"),
        ({"glora_A.Xd": (ROWS, 4)}, "is incomplete"),
        ({"oft_R.weight": (8, 6)}, "adapter_config.json"),
        ({"oft_r": (8, 4, 4)}, "early layout"),
        ({"oft_blocks": (4, 4, 4), "dora_scale": (ROWS, 1)}, "with a DoRA"),
    ],
)
def test_what_is_refused(tmp_path, shapes, message):
    tensors = {f"x.{name}": noise(*shape) for name, shape in shapes.items()}
    with pytest.raises(Error, match=message):
        merge(tmp_path, {"x.weight": noise(ROWS, COLUMNS)}, tensors)
