"""`cmake --install`, of the fake-GPU build and of the real one in THOR_TRT_TEST_THOR_BUILD."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.install import contents
from tests.install.contents import ROOT, output_of
from tests.support import host_build
from thor_trt import library

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
CONSUMER = """
cmake_minimum_required(VERSION 3.25)
project(consumer C)
find_package(thor_trt {request} REQUIRED)
add_executable(describe_node "{root}/samples/describe_node.c")
target_compile_options(describe_node PRIVATE -std=c99 -Wall -Wextra -Wpedantic -Werror)
target_link_libraries(describe_node PRIVATE thor_trt::kernels)
if(TARGET thor_trt::plugins)
  file(GENERATE OUTPUT plugins.txt CONTENT "$<TARGET_FILE:thor_trt::plugins>")
endif()
"""


@pytest.fixture(autouse=True, scope="module")
def _our_cmake():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        yield


def real_build():
    if "THOR_TRT_TEST_THOR_BUILD" not in os.environ:
        pytest.skip("needs THOR_TRT_TEST_THOR_BUILD to name a build for 90a and 110a")
    return Path(os.environ["THOR_TRT_TEST_THOR_BUILD"])


@pytest.fixture(scope="module", params=["debug", "release"], ids=["fake", "real"])
def installed(request, tmp_path_factory):
    """Moved after the installation, which nothing in it may mind."""
    build = host_build.build() if request.param == "debug" else real_build()
    if "CMAKE_INSTALL_LIBDIR:PATH=lib64" in (build / "CMakeCache.txt").read_text():
        pytest.skip("needs a system that installs libraries in lib, not lib64")
    folder = tmp_path_factory.mktemp("installed")
    output_of("cmake", "--install", build, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "a prefix"), request.param, build


def configure(folder, prefix, request):
    (folder / "CMakeLists.txt").write_text(CONSUMER.format(request=request, root=ROOT))
    command = ["cmake", "-S", folder, "-B", folder, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_installs_the_libraries_the_header_and_the_package_and_no_more(installed):
    prefix, configuration, build = installed
    files = {str(path.relative_to(prefix)) for path in prefix.rglob("*") if not path.is_dir()}
    plugins = (build / "libthor_trt_plugins.so").exists()
    wanted = contents.installed_files(configuration, plugins=plugins)
    contents.assert_same(files, wanted | {"lib/libthor_trt_kernels.so"})


def test_only_the_intended_symbols_are_exported(installed):
    contents.check_libraries(installed[0] / "lib")


def test_each_library_has_the_same_label(installed):
    prefix, configuration, _ = installed
    (label,) = {library.read_label(path) for path in prefix.glob("lib/*.so")}
    assert label.version == VERSION
    assert configuration == "debug" or {"90a", "110a"} <= set(label.architectures)


def test_a_c_program_builds_against_the_package(installed, tmp_path):
    prefix, configuration, build = installed
    done = configure(tmp_path, prefix, "0.1 COMPONENTS kernels")
    assert done.returncode == 0, done.stderr
    output_of("cmake", "--build", tmp_path)
    assert contents.KERNELS in output_of("readelf", "--dynamic", tmp_path / "describe_node")
    done = subprocess.run([tmp_path / "describe_node"], capture_output=True, text=True)
    assert "weight_format=fp8" in done.stdout
    # The real library describes a node anywhere, but needs a GPU to choose its tactic.
    assert "y is [32760, 13824]" in done.stdout or (configuration, done.returncode) == (
        "release",
        1,
    )
    if (build / "libthor_trt_plugins.so").exists():
        assert (tmp_path / "plugins.txt").read_text() == f"{prefix}/lib/libthor_trt_plugins.so"


@pytest.mark.parametrize(
    ("wanted", "message"),
    [("99", f"version: {VERSION.partition('.dev')[0]}"), ("COMPONENTS x", "no component 'x'")],
)
def test_another_version_or_component_is_refused(installed, tmp_path, wanted, message):
    done = configure(tmp_path, installed[0], wanted)
    assert done.returncode and message in done.stderr


def test_a_build_with_no_kernels_refuses_to_install_nothing(tmp_path):
    output_of("cmake", "-S", ROOT, "-B", tmp_path, "-DTHOR_TRT_ARCHS=")
    command = ["cmake", "--install", tmp_path, "--prefix", tmp_path / "prefix"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode and "-DTHOR_TRT_ARCHS=110a" in done.stderr


@pytest.mark.parametrize("family", ["sm90", "sm110"])
def test_a_build_that_leaves_out_a_gpus_files_links(family, tmp_path):
    """It fails if a launcher in such a file is not named for the GPU."""
    objects = [
        path
        for target in ("host", "device", "build_id")
        for path in (real_build() / f"CMakeFiles/thor_trt_{target}.dir").rglob("*.o")
    ]
    kept = [str(path) for path in objects if not re.search(rf"{family}.*\.cu\.o$", path.name)]
    assert len(kept) < len(objects)
    source, linked = tmp_path / "left_out.cpp", tmp_path / "linked.so"
    settings = f"-DOBJECTS={';'.join(kept)}", f"-DOUTPUT={source}", f"-DFAMILIES={family}"
    output_of("cmake", *settings, "-DNM=nm", "-P", ROOT / "cmake/LeftOut.cmake")
    output_of("c++", "-shared", "-fPIC", f"-I{ROOT}/plugins", source, *kept, "-o", linked)
    assert "thor_trt" not in output_of("nm", "--dynamic", "--undefined-only", linked)
