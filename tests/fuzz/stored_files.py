"""The files that our Python reads: a sound copy of each, how to damage it, and who reads it.

A reader goes as far as is cheap, since a value that the parser lets through may trip its user.
"""

import contextlib
import dataclasses
import io
import json
import shutil
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

import thor_trt
from engines.planning import plan_jobs
from export.checkpoints.repository import open_repository
from export.checkpoints.text_files import read_json
from export.qwen.source import open_source
from export.wan.source import config as wan_config
from export.wan.source.shapes import tensor_shapes
from tests.fuzz.caps import capped
from tests.fuzz.mutation import VALUES, damage_bytes, damage_json
from tests.release import archive, tiny_bundles
from thor_trt import Lora, cli
from thor_trt.bundle.manifest import read_manifest
from thor_trt.models.wan import PRESETS
from thor_trt.runtime.loading import open_backend
from thor_trt.runtime.trt import records
from thor_trt.video import mp4
from thor_trt.video.canvas import choose_canvas
from thor_trt.video.mp4 import SETTINGS_KEY
from thor_trt.video.sampling import choose_sampling
from thor_trt.video.settings import arguments_like, describe_file, read_settings

_LORA_WORDS = (
    *("", "0", "9", "9" * 5000, "weight", "bias", "alpha", "diff", "diff_m", "lora_A", "lora_up"),
    *("dora_scale", "lokr_w1", "hada_w1_a", "oft_blocks", "ffn", "norm_q", "transformer_2", "head"),
)


@dataclasses.dataclass
class Target:
    path: Path
    damage: Callable
    read: Callable

    def __post_init__(self):
        self.sound = self.path.read_bytes()

    def accepts(self, data):
        """Raises whatever is neither success nor a `thor_trt.Error`."""
        self.path.write_bytes(data)
        terminal = io.TextIOWrapper(io.BytesIO(), "utf-8")
        try:
            with (
                capped(),
                contextlib.redirect_stdout(terminal),
                contextlib.redirect_stderr(io.StringIO()),
            ):
                self.read(self.path.parent)
        except thor_trt.Error:
            return False
        return True


def _copy(name, scratch):
    """Without `bindings`, which are most of a manifest and are for other programs alone."""
    folder = shutil.copytree(archive.bundle(name), scratch / name)
    manifest = read_manifest(folder)
    for part in manifest["parts"].values():
        del part["bindings"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return folder


def _inspect(folder):
    if cli.main(["inspect", str(folder)]):
        raise thor_trt.Error("inspect refused it")


def _describe(folder):
    with contextlib.suppress(thor_trt.Error):
        plan_jobs(folder)
    _inspect(folder)


def _prepare_video(folder):
    manifest, backend = open_backend(folder, "reference", "wan22")
    with contextlib.suppress(thor_trt.Error):
        thor_trt.WanPipeline(folder, "reference")
        str(choose_sampling(manifest))
        choose_canvas(manifest, backend, None, None, None, None)
    _describe(folder)


def _chat(folder):
    with contextlib.suppress(thor_trt.Error):
        model = thor_trt.LanguageModel(folder, "reference", max_context=32)
        next(model.chat([{"role": "user", "content": ""}], seed=0), None)
    _describe(folder)


def wan_manifest(scratch):
    folder = _copy("wan", scratch)
    manifest = read_manifest(folder)
    manifest["config"]["preset"] = dataclasses.asdict(PRESETS["fastwan"])
    del manifest["parts"]["transformer_2"]
    manifest["config"]["boundary_ratio"] = None
    (folder / "manifest.json").write_text(json.dumps(manifest))
    return Target(folder / "manifest.json", damage_json, _prepare_video)


def qwen_manifest(scratch):
    return Target(_copy("qwen", scratch) / "manifest.json", damage_json, _chat)


def _damage_in_place(data, random):
    """Another size would be refused by the manifest."""
    position = random.randrange(len(data))
    return (
        data[:position] + bytes([data[position] ^ 1 << random.randrange(8)]) + data[position + 1 :]
    )


def graph(scratch):
    return Target(_copy("qwen", scratch) / "decoder.onnx", _damage_in_place, _chat)


def engine_record(scratch):
    folder = _copy("wan-vsa", scratch)
    paths = records.PartPaths.of(folder, read_manifest(folder), "transformer")
    paths.engine.write_bytes(b"an engine")
    shapes = {"hidden_states": (1, 16, 1, 4, 4)}
    profiles = [records.Profile("32x32", shapes, shapes)]
    records.write(paths, records.Record("0", False, profiles, {"GPU": "Thor"}, {"A": "1"}, ["-x"]))

    def read(folder):
        with contextlib.suppress(thor_trt.Error):
            _inspect(folder)
        record = records.read(paths)
        records.check_machine(paths, record, {"GPU": "Thor"})
        [(profile.takes(shapes), profile.volume()) for profile in record.profiles]

    return Target(paths.record, damage_json, read)


def _open_checkpoint(folder):
    source = open_source(str(folder))
    source.fetch()
    for key in source.weights.shapes:
        source.weights.tensor(key)


def qwen_config(scratch):
    tiny_bundles.write_qwen_checkpoint(scratch / "checkpoint")
    return Target(scratch / "checkpoint/config.json", damage_json, _open_checkpoint)


def generation_config(scratch):
    path = qwen_config(scratch).path.with_name("generation_config.json")
    return Target(path, damage_json, _open_checkpoint)


def _damage_header(data, random):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    entry = header[key := random.choice(sorted(header.keys() - {"__metadata__"}))]
    match random.randrange(5):  # The first three keep each tensor's bytes, as the library checks.
        case 0:
            entry["dtype"], entry["shape"] = (
                random.choice(("U8", "F8_E4M3", "BOOL", "I8")),
                [
                    *entry["shape"][:-1],
                    2 * entry["shape"][-1],
                ],
            )
        case 1:
            entry["shape"] = random.choice(([1, *entry["shape"]], entry["shape"][::-1]))
        case 2:
            name = random.choice(("weight_scale", "gate_up_proj", "qweight", *map(str, VALUES)))
            header[".".join((*key.split(".")[: -random.randint(1, 3)], name))] = header.pop(key)
        case 3:
            header["__metadata__"] = random.choice(VALUES)
        case _:
            return damage_bytes(data[:end], random) + data[end:]
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def safetensors_header(scratch):
    path = qwen_config(scratch).path.with_name("model.safetensors")
    return Target(path, _damage_header, _open_checkpoint)


def wan_config_file(scratch):
    def read(folder):
        stored = read_json(open_repository(str(folder)), "config.json")
        tensor_shapes(wan_config.parse_config(stored, "config.json"), False)

    (scratch / "config.json").write_text(json.dumps(wan_config.DEFAULTS))
    return Target(scratch / "config.json", damage_json, read)


def _damage_lora(data, random):
    if random.randrange(2):
        return _damage_header(data, random)
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:end])
    if random.randrange(2):
        settings = damage_json(header["__metadata__"]["lora_adapter_metadata"].encode(), random)
        header["__metadata__"]["lora_adapter_metadata"] = settings.decode(errors="replace")
    else:
        words = (key := random.choice(sorted(header))).split(".")
        words[random.randrange(len(words))] = random.choice(_LORA_WORDS)
        header[".".join(words)] = header.pop(key)
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data[end:]


def lora_header(scratch):
    bundle = thor_trt.load(_copy("wan", scratch), "reference")
    width = 128
    shapes = {
        "blocks.0.attn1.to_q.lora_A.weight": (2, width),
        "blocks.0.attn1.to_q.lora_B.weight": (width, 2),
        "diffusion_model.blocks.0.cross_attn.o.lora_down.weight": (3, width),
        "diffusion_model.blocks.0.cross_attn.o.lora_up.weight": (width, 3),
        "diffusion_model.blocks.0.cross_attn.o.alpha": (1,),
        "diffusion_model.blocks.0.cross_attn.o.diff_b": (width,),
    }
    settings = {"r": 2, "lora_alpha": 4, "alpha_pattern": {"to_q": 1}, "peft_type": "LORA"}
    tensors = {key: np.full(shape, 0.1, np.float16) for key, shape in shapes.items()}
    path = scratch / "style.safetensors"
    save_file(tensors, path, {"lora_adapter_metadata": json.dumps(settings)})
    return Target(path, _damage_lora, lambda _: bundle["transformer"].set_loras([Lora(path)]))


def _make_video(scratch):
    folder = _copy("wan", scratch)
    with thor_trt.WanPipeline(folder, "reference") as pipeline:
        frames = pipeline("a fox", width=16, height=16, frames=1, steps=1, guidance=1, seed=0)
        thor_trt.write_mp4(frames, scratch / "a.mp4", 16, pipeline.settings)
    return frames, read_manifest(folder)


def _read_tags(video, manifest):
    with contextlib.suppress(thor_trt.Error):
        _inspect(video)
    arguments_like(video, manifest, ())


def mp4_file(scratch):
    _, manifest = _make_video(scratch)
    return Target(scratch / "a.mp4", damage_bytes, lambda x: _read_tags(x / "a.mp4", manifest))


def mp4_tags(scratch):
    frames, manifest = _make_video(scratch)
    settings = read_settings(scratch / "a.mp4")
    settings["image"] = describe_file(scratch / "a.mp4")
    (scratch / "tags.json").write_text(json.dumps({SETTINGS_KEY: settings}))

    def read(folder):
        tags = {"comment": (folder / "tags.json").read_text(errors="replace")}
        mp4._encode(frames, folder / "b.mp4", 16, tags)
        _read_tags(folder / "b.mp4", manifest)

    return Target(scratch / "tags.json", damage_json, read)


TARGETS = {
    make.__name__: make
    for make in (
        *(wan_manifest, qwen_manifest, graph, engine_record),
        *(qwen_config, generation_config, safetensors_header, wan_config_file),
        *(lora_header, mp4_file, mp4_tags),
    )
}
