"""The two plugin libraries: their sources, their symbols, and NVIDIA's registry loading them."""

import ctypes
import os
import re
import subprocess
from importlib.metadata import version

import pytest

from tests.support import nvidia, trt_driver
from tests.support.host_build import ROOT
from thor_trt import contracts

HEADER_FOLDERS = list(filter(None, os.environ.get("THOR_TRT_TEST_HEADERS", "").split(os.pathsep)))
CREATORS = sorted(f"{contracts.DOMAIN} {name} {contracts.PLUGIN_VERSION}" for name in contracts.OPS)
LIST_CREATORS = """
for c in trt.get_plugin_registry().all_creators:
    if c.plugin_namespace:  # TensorRT's own have none.
        assert trt.get_plugin_registry().get_creator(c.name, c.plugin_version, c.plugin_namespace)
        print(c.plugin_namespace, c.name, c.plugin_version)
"""


@pytest.fixture
def folder():
    return trt_driver.built_folder(sanitize=False)


@pytest.fixture
def major(folder):
    return ctypes.CDLL(str(folder / "libthor_trt_plugins.so")).thor_trt_tensorrt_major()


@pytest.fixture
def lean(major):
    if not version("tensorrt-lean-cu13-libs").startswith(f"{major}."):
        pytest.skip(f"needs the lean runtime of TensorRT {major}, as the headers are")
    return nvidia.LEAN


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize("headers", [None, *HEADER_FOLDERS], ids=["system", *HEADER_FOLDERS])
def test_adapter_compiles_without_warnings(headers, folder):
    """Against the headers that the build found, and each folder in THOR_TRT_TEST_HEADERS."""
    commands = (folder / "build.ninja").read_text()
    includes = [*filter(None, [headers]), *dict.fromkeys(re.findall(r"-isystem (\S+)", commands))]
    assert not headers or (ROOT / headers / "NvInferRuntime.h").is_file()
    done = subprocess.run(
        [
            *("c++", "-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", "-xc++", "-"),
            *("-Iplugins", *(f"-isystem{path}" for path in includes)),
        ],
        input="".join(f'#include "{path}"\n' for path in ROOT.glob("plugins/tensorrt/*.cpp")),
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    ("name", "entry_points"),
    [("plugins", {"getCreators", "setLoggerFinder"}), ("plugins_static", set())],
)
def test_stripped_library_exports_only_its_entry_points(name, entry_points, folder, tmp_path):
    stripped = tmp_path / "stripped.so"
    output_of("strip", "-o", stripped, folder / f"libthor_trt_{name}.so")
    symbols = set(output_of("nm", "-D", "--defined-only", "-j", stripped).split())
    shipped = {name for name in symbols if not name.startswith("thor_trt_fake_")}
    assert shipped == {*entry_points, "thor_trt_tensorrt_major"}
    needed = re.findall(r"NEEDED.*\[(.*)\]", output_of("readelf", "-d", stripped))
    assert needed and not [name for name in needed if "nvinfer" in name or "cuda" in name]


@nvidia.needs_lean
def test_registry_loads_every_creator_as_the_builder_does_it(lean, folder):
    code = "from thor_trt.runtime.trt.installation import load_plugins\n"
    code += "load_plugins(trt); load_plugins(trt)" + LIST_CREATORS
    done = nvidia.python(lean, code, THOR_TRT_LIBRARY_DIR=folder)
    assert (sorted(done.stdout.splitlines()), done.stderr) == (CREATORS, "")


@nvidia.needs_lean
def test_plugin_is_created_through_nvidias_bindings(lean, folder):
    code = """
        registry = trt.get_plugin_registry()
        registry.load_library(sys.argv[1])
        creator = registry.get_creator("SparseAttention", "1", "thor_trt")
        for mode in b"cross", b"sideways":
            field = trt.PluginField("mode", mode, trt.PluginFieldType.CHAR)
            fields = trt.PluginFieldCollection([field])
            plugin = creator.create_plugin("node", fields, trt.TensorRTPhase.BUILD)
            core = plugin and plugin.get_capability_interface(trt.PluginCapabilityType.CORE)
            print(core and core.plugin_name)
    """
    done = nvidia.python(lean, code, folder / "libthor_trt_plugins.so")
    assert done.stdout.split() == ["SparseAttention", "None"]
    assert re.search("thor-trt: node: .*sideways", done.stderr)


@nvidia.needs_lean
def test_static_library_registers_on_load_and_survives_being_closed(lean, folder):
    code = "import ctypes, _ctypes; _ctypes.dlclose(ctypes.CDLL(sys.argv[1])._handle)"
    done = nvidia.python(lean, code + LIST_CREATORS, folder / "libthor_trt_plugins_static.so")
    assert (sorted(done.stdout.splitlines()), done.stderr) == (CREATORS, "")


@nvidia.needs_lean
def test_loading_both_libraries_is_explained(lean, folder):
    code = "import ctypes; trt.get_plugin_registry().load_library(sys.argv[1])\n"
    code += "ctypes.CDLL(sys.argv[2])" + LIST_CREATORS
    paths = folder / "libthor_trt_plugins.so", folder / "libthor_trt_plugins_static.so"
    done = nvidia.python(lean, code, *paths)
    assert sorted(done.stdout.splitlines()) == CREATORS
    assert "load only one" in done.stderr


def test_static_library_says_when_tensorrt_is_missing_and_is_silent_otherwise(folder, major):
    code = """
        ctypes.CDLL(sys.argv[1])
        print("libnvinfer.so" in open("/proc/self/maps").read())
    """
    done = nvidia.python("import ctypes", code, folder / "libthor_trt_plugins_static.so")
    found = done.stdout.strip() == "True"
    assert (f"libnvinfer.so.{major} was not found" in done.stderr) != found


@nvidia.needs_rtx
def test_another_major_version_is_named(folder, major):
    code = "trt.get_plugin_registry().load_library(sys.argv[1])"
    done = nvidia.python(nvidia.RTX, code, folder / "libthor_trt_plugins.so")
    assert f"built for TensorRT {major} but loaded by TensorRT 1;" in done.stderr
