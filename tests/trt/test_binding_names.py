"""Every TensorRT name that our Python uses exists in the full builder's real bindings."""

import ast
import subprocess
from importlib.metadata import version
from importlib.util import find_spec

import pytest

from tests.host_build import ROOT
from tests.trt import nvidia

# Code that is handed the module calls it `trt`, and its objects by these names.
CLASSES = {
    "builder": "Builder",
    "cache": "ITimingCache",
    "config": "IBuilderConfig",
    "engine": "ICudaEngine",
    "inspector": "EngineInspector",
    "logger": "Logger",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
}
SUBCLASSES = {"Monitor": "IProgressMonitor", "Writer": "IStreamWriter"}
CALLED_ON_IMPORT = b"""
    int getNvOnnxParserVersion() { return 0; }
    void* getBuilderPluginRegistry() { return 0; }
    void* getPluginRegistry() { return 0; }
    int initLibNvInferPlugins() { return 0; }
"""
FIND_MISSING = """
    import operator
    for name in sys.argv[1:]:
        try:
            operator.attrgetter(name)(trt)
        except AttributeError:
            print(name)
"""


def used_names():
    paths = [*ROOT.glob("engines/**/*.py"), *ROOT.glob("python/**/*.py")]
    sources = [text for path in paths if "trt: ModuleType" in (text := path.read_text())]
    names = set()
    for node in (node for text in sources for node in ast.walk(ast.parse(text))):
        if isinstance(node, ast.Attribute):
            owner, _, rest = ast.unparse(node).partition(".")
            if owner == "trt" and "(" not in rest:
                names.add(rest)
            elif owner in CLASSES and rest.isidentifier():
                names.add(f"{CLASSES[owner]}.{rest}")
        elif isinstance(node, ast.ClassDef) and node.name in SUBCLASSES:
            names |= {f"{SUBCLASSES[node.name]}.{method.name}" for method in node.body}
    return sorted(names)


@pytest.fixture
def prelude(tmp_path):
    if find_spec("tensorrt"):
        return "import tensorrt as trt"
    if not find_spec("tensorrt_bindings"):
        pytest.skip("needs tensorrt-cu13-bindings")
    # The bindings define their classes without TensorRT, if libraries of its names are loaded.
    major = version("tensorrt-cu13-bindings").partition(".")[0]
    lines = ["import ctypes, os", "sys.setdlopenflags(os.RTLD_LAZY)"]
    for name in "nvinfer", "nvinfer_plugin", "nvonnxparser":
        path = tmp_path / f"lib{name}.so.{major}"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{path.name}", "-o", path]
        subprocess.run(command, input=CALLED_ON_IMPORT, check=True)
        lines.append(f"ctypes.CDLL({str(path)!r})")
    return "\n".join([*lines, "import tensorrt_bindings as trt"])


def test_every_name_exists(prelude):
    names = used_names()
    assert {"Builder.create_network", "IStreamWriter.write", "Logger.WARNING"} < set(names)
    done = nvidia.python(prelude, FIND_MISSING, *names, "Builder.invented")
    assert done.stdout.split() == ["Builder.invented"]
