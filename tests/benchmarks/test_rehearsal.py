"""The rehearsal's commands, layouts and checks. `--miniature` runs all of it, in minutes."""

import json
import sys

import pytest
from safetensors import safe_open

from benchmarks.rehearsal import judging, qwen_release, readme, wan_release
from benchmarks.rehearsal.child import Run, run_child
from export.qwen.source import open_source as open_qwen
from export.wan.source.config import DEFAULTS
from export.wan.source.opening import open_source as open_wan


def saved(repositories, folder):
    for repository, files in repositories.items():
        for name, content in files.items():
            (path := folder / repository / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"".join(content.pieces))
    return [folder / repository for repository in repositories]


def test_the_readme_names_the_models_that_are_served():
    commands = readme.commands()
    assert commands["doctor"] == ["thor-trt", "doctor"]
    for stage, model in {
        "export wan22": "t2v-a14b-4step",
        "export qwen3-next": "qwen3-next",
    }.items():
        assert commands[stage][commands[stage].index("--model") + 1] == model


def test_an_expert_is_as_long_as_the_released_file():
    assert wan_release.expert_file(DEFAULTS | {"in_channels": 36}, "i2v").size == 8_379_833_592


def test_wan_is_read_as_lightx2v_writes_it(tmp_path):
    experts, base = saved(wan_release.repositories(miniature=True), tmp_path)
    source = open_wan(sorted(map(str, experts.iterdir())), str(base))
    source.fetch()
    assert source.base and len(source.parts) == 2
    for part in source.parts.values():
        assert part.stored.convention == "lightx2v"
        assert "fit the codes swizzled" in part.stored.why_convention
        assert part.tensor("blocks.1.attn1.to_q.weight").std() == pytest.approx(1 / 16, rel=0.2)


def test_qwen_is_read_as_modelopt_writes_it(tmp_path):
    (folder,) = saved(qwen_release.repositories(miniature=True), tmp_path)
    source = open_qwen(str(folder))
    source.fetch()
    assert source.stored.convention == "modelopt"
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    for key, dtype in {
        "model.layers.0.mlp.experts.15.down_proj.weight": "U8",
        "model.layers.0.linear_attn.out_proj.weight_scale": "F8_E4M3",
        "model.layers.0.linear_attn.in_proj_qkvz.weight": "BF16",
        "model.layers.3.self_attn.v_proj.v_scale": "F32",
        "mtp.layers.0.mlp.experts.0.up_proj.weight": "BF16",
    }.items():
        assert safe_open(folder / homes[key], "pt").get_slice(key).get_dtype() == dtype


@pytest.mark.parametrize(
    ("answer", "seconds", "fails"),
    [(b"light is scattered", 59, False), (b"light is scattered", 61, True), (b"!" * 32, 1, True)],
)
def test_a_late_or_constant_answer_fails(answer, seconds, fails):
    run = Run(0, seconds + 1, stdout=answer, first_stdout_seconds=seconds)
    assert bool(judging.judge_chat(run).failure) == fails


def test_a_command_is_ended_at_its_limit(tmp_path):
    run = run_child([sys.executable, "-Sc", "import time; time.sleep(60)"], tmp_path, {}, "", 0.2)
    assert run.status is None and run.seconds < 30 and run.host_bytes > 0
