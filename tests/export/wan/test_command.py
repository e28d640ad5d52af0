"""The command line, and the bundles that it writes."""

import argparse
import importlib
import os
import shlex
import shutil
import signal
import sys
import time

import onnx
import pytest
import torch

from engines import cli as engines
from engines.planning import plan_jobs
from export.__main__ import main
from export.rounding import matrices, quantise
from export.wan import command
from export.wan.options import Options, add_options, resolve_options
from export.wan.source import miniature
from export.wan.source.opening import open_source
from tests.export.editing import WEIGHTS, copy_checkpoint, edit_tensors, snapshot
from tests.support import exports
from thor_trt.bundle.manifest import read_manifest
from thor_trt.models.wan import TEXT_ENCODER, VAE_DECODER, VAE_ENCODER

NVFP4 = ("--precision", "nvfp4")


@pytest.fixture
def out(tmp_path):
    """An earlier export, which a failed one must leave alone."""
    return shutil.copytree(exports.bundle("t2v", *NVFP4), tmp_path / "exports/out")


def export(out, *options):
    return main(["wan22", "--no-build", "--force", "--out", str(out), *map(str, options)])


def assert_untouched(out):
    assert list(out.parent.iterdir()) == [out]
    assert snapshot(out) == snapshot(exports.bundle("t2v", *NVFP4))


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", Options("fp8", "fp8", 0, True)),
        ("--precision NVFP4 --sparsity 0.9", Options("nvfp4", "fp8", 0.9, True)),
        ("--precision bf16", Options("bf16", "bf16", 0, True)),
        ("--precision bf16 --attention fp8", Options("bf16", "fp8", 0, True)),
        ("--no-plugins", Options("bf16", "bf16", 0, False)),
    ],
)
def test_defaults(arguments, expected):
    parser = argparse.ArgumentParser()
    add_options(parser)
    assert resolve_options(parser.parse_args(arguments.split())) == expected


def test_the_miniature_is_announced_exported_moved_and_verified(tmp_path, capsys, monkeypatch):
    assert export(tmp_path / "a b", *NVFP4, "--size", "832x480") == 0
    printed = capsys.readouterr()
    lines = printed.out.splitlines()
    assert "miniature" in lines[0]
    assert lines[2].endswith("--model t2v-a14b-4step")
    assert shlex.split(lines[-1])[3:7] == ["build", str(tmp_path / "a b"), "--size", "832x480"]
    assert "transformer: 100%" in printed.err and "transformer_2: 100%" in printed.err

    moved = (tmp_path / "a b").rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    assert main(["verify", "moved", "--backend", "reference"]) == 0
    high, low = (moved / f"{part}.onnx.data" for part in ("transformer", "transformer_2"))
    low.write_bytes(high.read_bytes())
    assert main(["verify", "moved", "--backend", "reference"]) == 1


@pytest.mark.parametrize(
    ("variant", "arguments", "options"),
    [
        ("t2v", NVFP4, Options("nvfp4", "fp8", 0, True)),
        ("t2v", ("--precision", "fp8"), Options("fp8", "fp8", 0, True)),
        ("t2v", ("--precision", "bf16"), Options("bf16", "bf16", 0, True)),
        ("t2v", ("--no-plugins",), Options("bf16", "bf16", 0, False)),
        ("ti2v", NVFP4, Options("nvfp4", "fp8", 0, True)),
    ],
)
def test_what_a_bundle_holds(variant, arguments, options):
    folder = exports.bundle(variant, *arguments)
    manifest, source = read_manifest(folder), open_source(str(exports.checkpoint(variant)))
    assert Options(**manifest["options"]) == options
    encoder = VAE_ENCODER if variant == "ti2v" else ()
    assert list(manifest["parts"]) == [*source.parts, TEXT_ENCODER, *VAE_DECODER, *encoder]
    assert manifest["config"]["per_frame_timestep"] == (variant == "ti2v")
    assert {path.name for path in folder.iterdir()} == {"manifest.json", *manifest["files"]}
    size = sum(manifest["files"].values())
    assert size <= command.bundle_bytes(source, options) <= size + (3 << 20)
    for content in snapshot(folder).values():
        for path in (exports.ROOT, sys.prefix, sys.base_prefix, "site-packages"):
            assert os.fsencode(f"{path}/") not in content
    for part in manifest["parts"].values():
        onnx.checker.check_model(folder / part["onnx"])
        for tensor in onnx.load(folder / part["onnx"], load_external_data=False).graph.initializer:
            where = {entry.key: entry.value for entry in tensor.external_data}
            assert tensor.raw_data or int(where["offset"]) % 256 == 0


def test_a_dry_run_writes_nothing(tmp_path, capsys):
    assert export(tmp_path / "a/b", "--model", exports.checkpoint("ti2v"), *NVFP4, "--dry-run") == 0
    printed = capsys.readouterr().out
    assert "Download: none. Disk: " in printed and "NVFP4 suits the 14B" in printed
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sparsity 1", "--sparsity is 1.0"),
        ("--sparsity nan", "--sparsity is nan"),
        ("--no-plugins --precision nvfp4", "--precision nvfp4 needs plugins"),
        ("--no-plugins --sparsity 0.5", "--sparsity 0.5 needs plugins"),
        ("--attention mxfp8 --sparsity 0.5", "mxfp8 is dense"),
        ("--size 16000x16000", "too large for even one frame"),
        ("--size 7680x8192 --frames 1", "in vae_decoder_first"),
        ("--base t2v-14b", "one of t2v-a14b"),
        ("--model ./a --model ./b --model ./c", "more than twice"),
        ("--model t2v-14b", "one of t2v-a14b"),
        ("--keep blocks.7", "matches none"),
        ("--keep blocks.0=nvfp4", "not a higher precision"),
        ("--scale-search", "rounds no layer to NVFP4"),
        ("--nvfp4-convention comfyui", "holds none"),
        ("--model ./absent", "there is no folder"),
        ("--size 830x480", "nearest is 832x480"),
        ("--frames 80", "use 77 or 81"),
    ],
)
def test_a_mistake_is_one_line_and_status_2(out, capsys, arguments, message):
    importlib.import_module(
        "export.wan.transformer.tracing"
    )  # diffusers may warn as it is imported.
    capsys.readouterr()
    assert export(out, *arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert_untouched(out)


def test_verify_of_a_truncated_bundle(out, capsys):
    os.truncate(out / "transformer.onnx.data", 1000)
    assert main(["verify", str(out)]) == 2
    assert "transformer.onnx.data is truncated" in capsys.readouterr().err


def test_sizes_that_the_kernels_refuse(out, tmp_path, capsys):
    miniature.write(tmp_path / "odd", ffn_dim=784, num_layers=1)
    assert export(out, "--model", tmp_path / "odd", *NVFP4) == 2
    assert "ffn_dim 784" in capsys.readouterr().err
    assert export(out, "--model", tmp_path / "odd", "--no-plugins", "--dry-run") == 0


def test_the_checkpoint_is_never_the_destination(tmp_path, capsys):
    folder = copy_checkpoint(tmp_path / "checkpoint")
    assert export(folder, "--model", folder) == 2
    assert "not a bundle" in capsys.readouterr().err
    assert snapshot(folder) == snapshot(exports.checkpoint())


def test_too_little_disk_is_found_before_any_work(out, capsys, monkeypatch):
    usage = shutil.disk_usage(out)._replace(free=1 << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert export(out) == 2
    printed = capsys.readouterr()
    assert "1.0 MiB free" in printed.err and "Tracing" not in printed.out
    assert_untouched(out)


def test_nan_in_the_second_expert(out, tmp_path, capsys):
    folder, key = copy_checkpoint(tmp_path / "nan"), "blocks.1.attn2.to_v.weight"
    path = folder / WEIGHTS.replace("transformer", "transformer_2")
    edit_tensors(path, lambda tensors: tensors[key][5].fill_(torch.nan))
    assert export(out, "--model", folder) == 2
    assert f"{key} of transformer_2 holds NaN" in capsys.readouterr().err
    assert_untouched(out)


def test_ctrl_c_while_writing(out, monkeypatch):
    def interrupt(matrix):
        signal.raise_signal(signal.SIGINT)
        return quantise.quantise_fp8(matrix)

    monkeypatch.setitem(matrices._QUANTISERS, "fp8", interrupt)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs ignore it.
    try:
        assert export(out) == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_untouched(out)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_inside_a_finaliser_still_stops_the_export(out, monkeypatch, number):
    class Garbage:
        def __del__(self):
            signal.raise_signal(number)

    def trace(*_):
        Garbage()
        time.sleep(1)

    monkeypatch.setattr(command, "write_tokenizer", trace)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert export(out) == 130
    finally:
        signal.signal(signal.SIGINT, handler)
    assert_untouched(out)


def test_a_checkpoint_that_vanishes_is_not_blamed_on_out(out, tmp_path, monkeypatch, capsys):
    model = copy_checkpoint(tmp_path / "model")
    monkeypatch.setattr(command, "write_tokenizer", lambda *_: shutil.rmtree(model))
    assert export(out, "--model", model) == 2
    assert f"error: cannot read {model}/text_encoder" in capsys.readouterr().err
    assert_untouched(out)


def test_engines_are_built_where_they_can_be(out, monkeypatch):
    built = []
    monkeypatch.setattr(engines, "can_build", lambda: True)
    monkeypatch.setattr(
        engines, "build_from_args", lambda folder, args: built.append((read_manifest(folder), args))
    )
    assert export(out) == 0 and not built
    assert main(["wan22", "--force", "--out", str(out), "--sparsity", "0.5", "--frames", "33"]) == 0
    ((manifest, args),) = built
    assert (manifest["options"]["sparsity"], args.frames) == (0.5, 33)


def test_what_an_engine_build_leaves_goes_with_the_bundle(out):
    for job in plan_jobs(out):
        for path in job.paths.engine, job.paths.record, job.timing_cache:
            path.touch()
    assert export(out) == 0
    assert {path.name for path in out.iterdir()} == {"manifest.json", *read_manifest(out)["files"]}
