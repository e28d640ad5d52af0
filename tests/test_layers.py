"""What each folder may use, as docs/develop/architecture.md states it."""

import ast
import graphlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent

OUR_PACKAGES = {"thor_trt", "export", "engines", "tests", "benchmarks", "samples"}
HEAVY = {"torch", "diffusers", "transformers"}
PYTHON_BANS = {
    "python/thor_trt": (OUR_PACKAGES - {"thor_trt"}) | {"diffusers"},
    "export": OUR_PACKAGES - {"export", "thor_trt", "engines"},
    "engines": (OUR_PACKAGES - {"engines", "thor_trt"}) | HEAVY,
}
# The export command takes the options of `engines build` and goes on to build.
MAY_USE_ENGINES = {
    "export/__main__.py",
    "export/wan/command.py",
    "export/qwen/command.py",
    "export/output/finishing.py",
}
# Inside thor_trt. Each may use only those on earlier lines.
PACKAGES = [
    {"errors", "interrupts", "formats"},
    {"contracts", "library", "machine", "command_line"},
    {"video_weights"},
    {"limits", "definitions", "kernels", "adapters"},
    {"models", "ops"},
    {"bundle"},
    {"runtime", "costs"},
    {"video", "chat", "polygraphy", "doctor", "selftest"},
    {"server"},
    {"cli"},
]

CPP_MAY_USE = {
    "core": {"core", "include", "CUDA"},
    "layers": {"layers", "device", "core"},
    "device": {"device", "core", "CUDA", "CUTLASS"},
    "ops": {"layers", "device", "core", "CUDA"},
    "tensorrt": {"tensorrt", "core", "TensorRT"},
}
# Inside plugins/device. A GEMM hands a few rows to the GEMV; packers write attention's tiles.
DEVICE_GROUPS = ["base", "quantise", "gemv", "gemm", "attention", "packing", "video"]
LIBRARIES = {"TensorRT": r"Nv\w+\.h", "CUTLASS": r"(cutlass|cute)/.*", "CUDA": r"cuda.*"}


def imported_packages(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            found.add(node.module.partition(".")[0])
    return found


def used_modules(source):
    """Also those that a string names, as when one is started as a program."""
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[a-z_.]+", str(node.value)):
            found.add(node.value)
    return {name.removeprefix("thor_trt.") for name in found if str(name).startswith("thor_trt.")}


def forbidden_includes(path, source):
    """`path` is relative to plugins/. An op may include its own folder, and no other op's."""
    layer, forbidden = path.parts[0], []
    for header in re.findall(r'^\s*#\s*include\s*["<]([^">]+)', source, re.MULTILINE):
        owners = [name for name, pattern in LIBRARIES.items() if re.fullmatch(pattern, header)]
        if header.partition("/")[0] in (*CPP_MAY_USE, "include", ".."):
            owners.append(header.partition("/")[0])
        own_folder = Path(header).parts[:2] == path.parts[:2]
        if not own_folder and not set(owners) <= CPP_MAY_USE[layer]:
            forbidden.append(header)
    return forbidden


@pytest.mark.parametrize("folder", PYTHON_BANS)
def test_python_imports(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    for path in paths:
        name, banned = path.relative_to(ROOT).as_posix(), PYTHON_BANS[folder]
        if folder == "export" and name not in MAY_USE_ENGINES:
            banned = banned | {"engines"}
        assert not imported_packages(path.read_text()) & banned, name


def test_a_package_of_thor_trt_uses_only_earlier_ones():
    home = ROOT / "python/thor_trt"
    rank = {name: index for index, names in enumerate(PACKAGES) for name in names}
    for path in set(home.rglob("*.py")) - set(home.glob("__*__.py")):
        own = path.relative_to(home).parts[0].removesuffix(".py")
        assert own in rank, f"give {own} a place in PACKAGES"
        used = {name.partition(".")[0] for name in used_modules(path.read_text())} - {own}
        assert not {name for name in used if rank[name] >= rank[own]}, path


@pytest.mark.parametrize("folder", ["engines", "python/thor_trt/runtime", "python/thor_trt/bundle"])
def test_what_serves_every_model_names_none(folder):
    own = re.compile(r"\b(wan|qwen|wan22|geometry)\b|thor_trt\.(video|chat)")
    for path in (ROOT / folder).rglob("*.py"):
        assert not own.search(path.read_text()), path


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too: a circle through them is only hidden."""
    paths = {
        ".".join(path.with_suffix("").relative_to((ROOT / folder).parent).parts): path
        for folder in PYTHON_BANS
        for path in (ROOT / folder).rglob("*.py")
    }
    paths = {name.removesuffix(".__init__"): path for name, path in paths.items()}
    imports = {
        name: {
            submodule if (submodule := f"{node.module}.{alias.name}") in paths else node.module
            for node in ast.walk(ast.parse(path.read_text()))
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        }
        for name, path in paths.items()
    }
    assert "thor_trt.runtime.backend" in imports["thor_trt.runtime.loading"]
    graphlib.TopologicalSorter(imports).prepare()  # Raises CycleError with the circle.


@pytest.mark.parametrize("layer", CPP_MAY_USE)
def test_cpp_includes(layer):
    plugins = ROOT / "plugins"
    paths = [p for p in (plugins / layer).rglob("*") if p.suffix in (".h", ".cpp", ".cu", ".cuh")]
    assert paths
    for path in paths:
        assert not forbidden_includes(path.relative_to(plugins), path.read_text()), path


@pytest.mark.parametrize("group", DEVICE_GROUPS)
def test_a_device_group_includes_only_earlier_ones(group):
    device = ROOT / "plugins/device"
    assert {path.name for path in device.iterdir()} == set(DEVICE_GROUPS)
    sources = "".join(path.read_text() for path in (device / group).iterdir())
    used = set(re.findall(r'#include "device/(\w+)/', sources))
    assert max(map(DEVICE_GROUPS.index, used)) == DEVICE_GROUPS.index(group), used


def test_the_scans_see_a_breach():
    assert imported_packages("def f():\n    from torch.nn import Linear") == {"torch"}
    hidden = 'from thor_trt import cli\nrun("-m", "thor_trt.selftest.engine")'
    assert used_modules(hidden) == {"cli", "selftest.engine"}
    headers = ["ops/b/x.h", "NvInfer.h", "cute/tensor.hpp", "../b/x.h", "tensorrt/log.h"]
    source = "\n".join(f'#include "{name}"' for name in [*headers, "ops/a/y.h", "core/op.h"])
    assert forbidden_includes(Path("ops/a/sm90.cu"), source) == headers


def test_thor_trt_and_all_of_engines_import_no_torch_even_indirectly():
    script = f"""
import importlib, pkgutil, sys
import engines, thor_trt
for module in pkgutil.walk_packages(engines.__path__, "engines."):
    importlib.import_module(module.name)
assert "engines.cli" in sys.modules
print(*sorted({HEAVY} & sys.modules.keys()))
"""
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'python'}"}
    child = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert (child.returncode, child.stdout.strip()) == (0, ""), child.stderr
