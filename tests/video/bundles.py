"""The shared BF16 bundles, and copies of them that a test may change."""

import json

from tests.support import exports


def shared(variant):
    attention = ("--attention", "vsa") if variant == "fastwan" else ()
    return exports.bundle(variant, "--precision", "bf16", *attention)


def small(variant, folder, **config):
    """A copy whose default video is 64x32, with 5 frames."""
    copy = exports.editable_copy(shared(variant), folder / "bundle")
    manifest = json.loads((copy / "manifest.json").read_text())
    manifest["config"] |= {"default_size": [64, 32], "default_frames": 5} | config
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy
