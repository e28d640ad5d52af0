"""Reading `manifest.json`, whole or damaged."""

import copy

import pytest

from thor_trt import Error
from thor_trt.bundle.manifest import read_manifest, write_manifest

# Bundles of this version must stay readable.
VERSION_1 = {
    "format_version": 1,
    "model": "wan22",
    "source": {"kind": "folder", "name": "wan"},
    "options": {"precision": "fp8", "attention": "fp8", "sparsity": 0.0, "plugins": True},
    "config": {
        "vae_stride": [4, 8, 8],
        "patch": [1, 2, 2],
        "per_frame_timestep": False,
        "text_tokens": 512,
    },
    "parts": {"transformer": {"onnx": "t.onnx", "data": "t.onnx.data"}},
    "files": {"t.onnx": 3, "t.onnx.data": 5},
}


@pytest.fixture
def folder(tmp_path):
    for name, size in VERSION_1["files"].items():
        (tmp_path / name).write_bytes(bytes(size))
    write_manifest(tmp_path, VERSION_1)
    return tmp_path


def test_version_1(folder):
    assert read_manifest(str(folder)) == VERSION_1


def test_the_fields_of_a_later_release_are_kept(folder):
    later = copy.deepcopy(VERSION_1)
    for place in later, later["options"], later["config"], later["parts"]["transformer"]:
        place["new"] = [1]
    write_manifest(folder, later)
    assert read_manifest(folder) == later


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2, "parts": "unlike ours"}, "format version 2.*Upgrade"),
        ({"format_version": 0}, "damaged"),
        ({"model": "other"}, "'other'.*Upgrade"),
        ({"parts": {}}, "no parts"),
        ({"files": {"t.onnx": 3}}, "not among"),
        ({"files": VERSION_1["files"] | {"../x": 1}}, "outside"),
        ({"files": VERSION_1["files"] | {"/x": 1}}, "outside"),
        ({"config": VERSION_1["config"] | {"patch": [2, 2]}}, "config.patch is wrong.*at least 3"),
        ({"parts": {"../vae": VERSION_1["parts"]["transformer"]}}, "no part '../vae'.*Upgrade"),
        ({"parts": {"decoder": VERSION_1["parts"]["transformer"]}}, "no part 'decoder' of a wan22"),
    ],
)
def test_wrong_values(folder, changes, message):
    write_manifest(folder, VERSION_1 | changes)
    with pytest.raises(Error, match=message):
        read_manifest(folder)


def key_paths(tree):
    for key, value in tree.items():
        yield (key,)
        if isinstance(value, dict) and key != "source":
            yield from ((key, *rest) for rest in key_paths(value))


@pytest.mark.parametrize("path", list(key_paths(VERSION_1)), ids=".".join)
def test_any_field_null_or_missing(folder, path):
    manifest = parent = copy.deepcopy(VERSION_1)
    for key in path[:-1]:
        parent = parent[key]
    for damage in (lambda: parent.update({path[-1]: None}), lambda: parent.pop(path[-1])):
        damage()
        write_manifest(folder, manifest)
        with pytest.raises(Error, match="damaged"):
            read_manifest(folder)


@pytest.mark.parametrize("content", [b"", b'{"format_version": 1', b"[]", b"\xff\x00\x80"])
def test_not_a_json_object(folder, content):
    (folder / "manifest.json").write_bytes(content)
    with pytest.raises(Error, match="damaged"):
        read_manifest(folder)


def test_files_truncated_or_missing(folder):
    (folder / "t.onnx.data").write_bytes(bytes(4))
    with pytest.raises(Error, match=r"t.onnx.data is truncated.*4 bytes"):
        read_manifest(folder)
    (folder / "t.onnx.data").unlink()
    with pytest.raises(Error, match=r"t.onnx.data is missing"):
        read_manifest(folder)
    for path in (folder / "absent", folder / "t.onnx"):
        with pytest.raises(Error, match="not a bundle"):
            read_manifest(path)
