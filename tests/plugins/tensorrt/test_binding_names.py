"""Every name and call that our Python makes of TensorRT and cuda-python is in the real bindings.

TensorRT's are those installed, and those in each folder of THOR_TRT_TEST_BINDINGS.
"""

import ast
import inspect
import json
import operator
import os
import re
import subprocess
from importlib.metadata import distributions
from importlib.util import find_spec

import pytest

from tests.support import nvidia
from tests.support.fake_cuda import FakeCuda
from tests.support.host_build import ROOT
from tests.support.stand_in import tensorrt as stand_in

# Code that is handed the module calls it `trt`, and its objects by these names.
CLASSES = {
    "builder": "Builder",
    "cache": "ITimingCache",
    "config": "IBuilderConfig",
    "context": "IExecutionContext",
    "creator": "IPluginCreatorV3One",
    "engine": "ICudaEngine",
    "inspector": "EngineInspector",
    "network": "INetworkDefinition",
    "parser": "OnnxParser",
    "profile": "IOptimizationProfile",
    "registry": "IPluginRegistry",
    "runtime": "Runtime",
}
SUBCLASSES = {"Monitor": "IProgressMonitor", "Reader": "IStreamReaderV2", "Writer": "IStreamWriter"}
# A `Profile`'s.
OF_OUR_OWN = {f"IOptimizationProfile.{x}" for x in ("largest", "smallest", "optimum", "tuned")}
# What pybind11 converts each of the stand-in's Python types to or from.
CONVERSIONS = {"int": "Supports(Int|Index)", "bytes": "[Bb]uffer", "list": "List", "tuple": "Dims"}
CALLED_ON_IMPORT = b"""
    int getNvOnnxParserVersion() { return 0; }
    void* getBuilderPluginRegistry() { return 0; }
    void* getPluginRegistry() { return 0; }
    int initLibNvInferPlugins() { return 0; }
"""
PRINT_DOCS = """
    import json, operator
    docs = {}
    for name in sys.argv[1:]:
        try:
            found = operator.attrgetter(name)(trt)
        except AttributeError:
            continue
        init = found.__init__.__doc__ if isinstance(found, type) else ""
        docs[name] = f"{found.__doc__}\\n{init}"
    print(json.dumps(docs))
"""


def our_nodes(pattern):
    paths = [*ROOT.glob("engines/**/*.py"), *ROOT.glob("python/**/*.py")]
    sources = [text for path in paths if re.search(pattern, text := path.read_text())]
    return [node for text in sources for node in ast.walk(ast.parse(text))]


def tensorrt_name(node):
    if not isinstance(node, ast.Attribute):
        return None
    owner, _, rest = ast.unparse(node).partition(".")
    if owner == "trt" and "(" not in rest and "__version__." not in rest:
        return rest
    name = f"{CLASSES[owner]}.{rest}" if owner in CLASSES and rest.isidentifier() else None
    return None if name in OF_OUR_OWN else name


NODES = our_nodes(r"(?<![\w.])trt\.[A-Za-z]")
CALLS = [(tensorrt_name(x.func), x) for x in NODES if isinstance(x, ast.Call)]
CALLBACKS = {
    (SUBCLASSES[node.name], method.name): len(method.args.args)
    for node in NODES
    if isinstance(node, ast.ClassDef) and node.name in SUBCLASSES
    for method in node.body
}
STAND_IN_METHODS = {
    f"{name}.{method}": inspect.signature(function)
    for module in (stand_in.building, stand_in.common, stand_in.context, stand_in.engine)
    for name, cls in vars(module).items()
    if name in CLASSES.values()
    for method, function in vars(cls).items()
    if inspect.isfunction(function) and not method.startswith("_")
}
NAMES = {*filter(None, map(tensorrt_name, NODES)), *map(".".join, CALLBACKS), *STAND_IN_METHODS}


@pytest.fixture(
    scope="module",
    params=[None, *filter(None, os.environ.get("THOR_TRT_TEST_BINDINGS", "").split(":"))],
    ids=lambda folder: folder or "installed",
)
def docs(request, tmp_path_factory):
    """Of each name that exists. pybind11 writes a function's signatures into them."""
    folder = request.param
    if not folder and find_spec("tensorrt"):
        lines = ["import tensorrt as trt"]
    else:
        lines = without_libraries(folder, tmp_path_factory.mktemp("libraries"))
    done = nvidia.python("\n".join(lines), PRINT_DOCS, *NAMES, "Builder.invented")
    return json.loads(done.stdout)


def without_libraries(folder, scratch):
    """The bindings define their classes without TensorRT, if libraries of its names are loaded."""
    where = {"path": [folder]} if folder else {}
    found = next(iter(distributions(name="tensorrt-cu13-bindings", **where)), None)
    if not found:
        pytest.skip("needs tensorrt-cu13-bindings")
    lines = ["import ctypes, os", "sys.setdlopenflags(os.RTLD_LAZY)"]
    lines.append(f"sys.path.insert(0, {str(found.locate_file(''))!r})")
    for name in "nvinfer", "nvinfer_plugin", "nvonnxparser":
        path = scratch / f"lib{name}.so.{found.version.partition('.')[0]}"
        command = ["cc", "-shared", "-fPIC", "-xc", "-", f"-Wl,-soname,{path.name}", "-o", path]
        subprocess.run(command, input=CALLED_ON_IMPORT, check=True)
        lines.append(f"ctypes.CDLL({str(path)!r})")
    check = f"assert trt.__version__ == {found.version!r}"
    return [*lines, "import tensorrt_bindings as trt", check]


def overloads(doc):
    """Each as its parameters after `self`, and its result's type."""
    for text, result in re.findall(r"^(?:\d\. )?\w+\((.*)\) -> (.*)$", doc, re.MULTILINE):
        yield [x for x in re.split(r", (?=\w+: )", text) if x and x[:5] != "self:"], result


def accepts(doc, count):
    return any(
        sum(" = " not in x for x in given) <= count <= len(given) for given, _ in overloads(doc)
    )


def is_of_type(text, annotation):
    if annotation is inspect.Parameter.empty:
        return True
    name = getattr(annotation, "__name__", "None")
    return bool(re.search(rf"\b({name}|{CONVERSIONS.get(name, name)})\b", text))


def test_every_name_exists(docs):
    assert {"Builder.create_network", "IStreamReaderV2.seek", "Logger.WARNING"} < NAMES
    assert docs.keys() == NAMES


def test_every_call_fits_a_signature(docs):
    calls = [(name, call) for name, call in CALLS if name]
    assert len(calls) > 30 and not accepts(docs["IExecutionContext.set_device_memory"], 1)
    for name, call in calls:
        assert not call.keywords and accepts(docs[name], len(call.args)), name


def test_every_callback_takes_what_the_bindings_give_it(docs):
    """The signatures of these methods are C++'s. The class's example shows Python's."""
    for (base, method), count in CALLBACKS.items():
        (example,) = set(re.findall(rf"def {method}\((.*?)\)", docs[base])) or [None]
        assert (
            count == example.count(",") + 1
            if example
            else accepts(docs[f"{base}.{method}"], count - 1)
        )


def test_the_types_that_the_stand_in_enforces_are_the_real_ones(docs):
    assert {name for name, _ in CALLS if name and name.startswith(("IExec", "ICuda"))} < {
        *STAND_IN_METHODS
    }
    assert not is_of_type("typing.SupportsInt", str)
    for name, signature in STAND_IN_METHODS.items():
        _, *ours = signature.parameters.values()
        assert any(
            len(real) == len(ours)
            and all(
                x.startswith(f"{y.name}: ") and is_of_type(x, y.annotation)
                for x, y in zip(real, ours, strict=True)
            )
            and is_of_type(result, signature.return_annotation)
            for real, result in overloads(docs[name])
        ), name


@pytest.mark.skipif(not find_spec("cuda"), reason="needs cuda-python")
def test_cuda_python_has_our_names_and_the_fake_runtimes_signatures():
    from cuda.bindings import runtime

    attributes = (ast.unparse(x) for x in our_nodes("cudart") if isinstance(x, ast.Attribute))
    names = {
        found[1] for x in attributes if (found := re.fullmatch(r"(?:self\.)?cudart\.([\w.]+)", x))
    }
    assert {"cudaGraphLaunch", "cudaMemcpyKind.cudaMemcpyDefault"} < names
    for name in names:
        real, fake = (operator.attrgetter(name)(x) for x in (runtime, FakeCuda()))
        if inspect.ismethod(fake):
            assert (
                inspect.signature(real).parameters.keys()
                == inspect.signature(fake).parameters.keys()
            )
        elif isinstance(fake, int):
            assert real == fake, name


@pytest.mark.skipif(not find_spec("cuda"), reason="needs cuda-python")
def test_cuda_python_converts_the_arguments_that_we_give_it():
    """With no GPU, a call fails only after its arguments have been converted."""
    code = """
        from cuda.bindings import runtime
        from tests.support.fake_cuda import FakeCuda
        from thor_trt.runtime.trt.device import Device

        class Both:
            fake, called = FakeCuda(), set()

            def __getattr__(self, name):
                real, fake = getattr(runtime, name), getattr(self.fake, name)
                if isinstance(fake, (int, type)):
                    return real

                def call(*arguments):
                    given, expected = real(*arguments), fake(*arguments)
                    assert given[0] != 0 and len(given) == len(expected), name
                    self.called.add(name)
                    return runtime.cudaError_t(expected[0]), *expected[1:]

                return call

        device = Device(Both())
        block = device.allocate(1 << 26, "a block")
        device.clear(block.address, 8)
        device.capture(lambda: device.copy(block.address, block.address + 8, 8) or True)()
        del block
        print(len(Both.called))
    """
    assert nvidia.python("", code, CUDA_VISIBLE_DEVICES="").stdout == "14\n"
