"""`thor-trt doctor` on a stand-in Thor: its files, commands, driver and TensorRT."""

import importlib.metadata
import os
import re
import subprocess
import sys

import pytest
import torch

from tests.support import host_build
from tests.support.gpu import needs_gpu
from thor_trt import contracts, library
from thor_trt.cli import main
from thor_trt.doctor import environment
from thor_trt.kernels.node import CheckedNode
from thor_trt.machine import description, gpu_driver, host_memory

DRIVER = """
#include <stdlib.h>
#include <string.h>
static int setting(const char* name, int otherwise) {
  return getenv(name) ? atoi(getenv(name)) : otherwise;
}
static int capability(void) { return setting("THOR_TRT_FAKE_CAPABILITY", 0); }
int cuDriverGetVersion(int* version) { *version = setting("FAKE_CUDA", 13000); return 0; }
int cuInit(unsigned flags) { return setting("FAKE_STATUS", 0); }
int cuGetErrorName(int status, const char** name) { *name = "CUDA_ERROR_NO_DEVICE"; return 0; }
int cuDeviceGet(int* device, int index) { *device = 0; return 0; }
int cuDeviceGetName(char* name, int size, int device) { strcpy(name, "NVIDIA Thor"); return 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = 80ul << 30; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  *value = attribute == 75 ? capability() / 10 : attribute == 76 ? capability() % 10
         : attribute == 18 && capability() == 110;
  return 0;
}
"""
PLUGINS = """
const char label[] = "thor-trt label 1: version=0.1.0 archs=90a,110a build=0123";
int thor_trt_tensorrt_major(void) { return 10; }
"""


@pytest.fixture(scope="module")
def binaries(tmp_path_factory):
    folder = tmp_path_factory.mktemp("binaries")
    for name, source in {"libcuda.so.1": DRIVER, "libthor_trt_plugins.so": PLUGINS}.items():
        command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name]
        subprocess.run(command, input=source.encode(), check=True)
    # The real host code on the fake GPU, relabelled.
    kernels = (host_build.build() / "libthor_trt_kernels.so").read_bytes()
    (label,) = re.findall(rb"thor-trt label 1: [^\0]+", kernels)
    thors = b"thor-trt label 1: version=0.1.0 archs=110a build=0123".ljust(len(label), b"\0")
    (folder / "libthor_trt_kernels.so.1").write_bytes(kernels.replace(label, thors))
    return folder


class Thor:
    """In good order, until a test changes it."""

    def __init__(self, folder, binaries, patch, capsys):
        self.folder, self.patch, self.capsys = folder, patch, capsys
        self.versions = {"thor-trt": "0.1.0", "cuda-bindings": "13.0", "numpy": "2", "av": "14.1"}
        requirements = ["numpy>=2.0", "av>=14", 'polygraphy>=0.53; extra == "polygraphy"']
        patch.setattr(description, "version", lambda package="thor-trt": self.versions.get(package))
        patch.setattr(importlib.metadata, "requires", lambda _: requirements)
        patch.setattr(importlib.metadata, "distributions", self.distributions)
        patch.setattr(description, "_TEGRA_RELEASE", folder / "release")
        patch.setattr(host_memory, "MEMINFO", folder / "meminfo")
        patch.setattr(gpu_driver, "LIBRARY", str(binaries / "libcuda.so.1"))
        patch.setattr(environment, "_TORCH_TRIAL", "pass")
        patch.syspath_prepend(folder / "system")
        patch.chdir(folder)
        for name in "THOR_TRT_TACTICS", "CUDA_VISIBLE_DEVICES":
            patch.delenv(name, raising=False)
        self.set(PATH=folder / "bin", THOR_TRT_LIBRARY_DIR=binaries, THOR_TRT_FAKE_CAPABILITY=110)
        self.set(THOR_TRT_CACHE_DIR=folder / "cache")
        self.write("release", "# R38 (release), REVISION: 4.0, GCID: 1, BOARD: generic\n")
        self.write("system/tensorrt/__init__.py", "__version__ = '10.13.3.9'")
        self.memory(free_gib=2, available_gib=118)
        self.command("dpkg-query", "7.1-b112")
        self.command("nvidia-smi", "580.00")
        self.command("nvpmodel", "NV Power Mode: MAXN\n0")

    def distributions(self):
        return map(importlib.metadata.PathDistribution, self.folder.glob("system/*.dist-info"))

    def set(self, **variables):
        for name, value in variables.items():
            self.patch.setenv(name, str(value))

    def write(self, name, text):
        (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (self.folder / name).write_text(text)

    def command(self, name, output):
        self.write(f"bin/{name}", f"#!/bin/sh\necho '{output}'\n")
        (self.folder / "bin" / name).chmod(0o755)

    def memory(self, free_gib, available_gib):
        sizes = {"MemTotal": 122, "MemFree": free_gib, "MemAvailable": available_gib}
        self.write("meminfo", "".join(f"{name}: {x << 20} kB\n" for name, x in sizes.items()))

    def tensorrt(self, source):
        self.write("system/tensorrt/__init__.py", source)

    def hide_tensorrt(self):
        self.patch.setitem(sys.modules, "tensorrt", None)

    def give_verdicts(self, failing=None):
        for op in contracts.OPS.values():
            node = CheckedNode(CheckedNode(op()).cases()[0])
            for one in node.standings():
                if one.state == "unchecked":
                    node.store_verdict(one.tactic, (node.name, one.tactic.name) != failing, "")

    def doctor(self):
        return parse(main(["doctor"]), self.capsys.readouterr().out)


def parse(status, report):
    """Each subject's level, and its fact and fix."""
    rows = re.findall(r"^(ok|note|PROBLEM) +(\S+(?: mode)?) +(.*(?:\n +->.*)?)", report, re.M)
    assert status == any(level == "PROBLEM" for level, _, _ in rows), report
    assert all(("->" in text) == (level != "ok") for level, _, text in rows), report
    return {subject: (level, text) for level, subject, text in rows}


@pytest.fixture
def thor(tmp_path, binaries, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "tensorrt", None)  # So that the stand-in is forgotten after.
    del sys.modules["tensorrt"]
    return Thor(tmp_path, binaries, monkeypatch, capsys)


def test_a_thor_in_good_order(thor):
    thor.give_verdicts()
    report = thor.doctor()
    assert {level for level, _ in report.values()} == {"ok"}
    facts = {
        "GPU": "NVIDIA Thor (sm_110), on the system's memory",
        "Driver": "580.00, for CUDA 13.0",
        "JetPack": "7.1-b112, Jetson Linux 38.4.0",
        "Power mode": "MAXN",
        "Memory": "118.0 GiB of 122.0 GiB available, counting 116.0 GiB of file cache",
        "TensorRT": "10.13.3.9",
        "Kernels": "for 110a, build 0123",
        "Plugins": "for 90a, 110a, build 0123",
    }
    assert {name: report[name][1][: len(fact)] for name, fact in facts.items()} == facts


def claim_export(thor):
    thor.write("system/other-1.dist-info/METADATA", "Name: other\nVersion: 1\n")
    thor.write("system/other-1.dist-info/RECORD", "export/__init__.py,,\n")


def damage_kernels(thor, keep_label):
    text = "thor-trt label 1: version=0.1.0 archs=110a build=1" if keep_label else "junk"
    thor.write("lib/libthor_trt_kernels.so", text)
    thor.set(THOR_TRT_LIBRARY_DIR=thor.folder / "lib")


PROBLEMS = [
    ("Driver", "--runtime nvidia", lambda t: t.patch.setattr(gpu_driver, "LIBRARY", "absent.so")),
    ("Driver", "CUDA 12.8.*Install JetPack 7", lambda t: t.set(FAKE_CUDA=12080)),
    ("GPU", "CUDA_ERROR_NO_DEVICE.*usermod", lambda t: t.set(FAKE_STATUS=100)),
    ("GPU", "Unset CUDA_VISIBLE", lambda t: t.set(FAKE_STATUS=100, CUDA_VISIBLE_DEVICES="")),
    ("GPU", "sm_75.*sm_80 or later", lambda t: t.set(THOR_TRT_FAKE_CAPABILITY=75)),
    ("JetPack", "36.4.3.*JetPack 7", lambda t: t.write("release", "R36 (release), REVISION: 4.3")),
    ("JetPack", "unknown version", lambda t: t.write("release", "?")),
    ("TensorRT", "apt install nvidia-jetpack", Thor.hide_tensorrt),
    ("TensorRT", "10.3.0 is too old", lambda t: t.tensorrt("__version__ = '10.3.0'")),
    ("TensorRT", "libnvinfer.so.10", lambda t: t.tensorrt("raise OSError('libnvinfer.so.10')")),
    ("TensorRT", "pip install cuda-python", lambda t: t.versions.pop("cuda-bindings")),
    ("Plugins", "built for TensorRT 10", lambda t: t.tensorrt("__version__ = '11.4.1'")),
    ("Plugins", "has no libthor_trt_plugins", lambda t: damage_kernels(t, False)),
    ("Kernels", "THOR_TRT_ARCHS=90a", lambda t: t.set(THOR_TRT_FAKE_CAPABILITY=90)),
    ("Kernels", "THOR_TRT_ARCHS=89\\.", lambda t: t.set(THOR_TRT_FAKE_CAPABILITY=89)),
    ("Kernels", "from thor-trt 0.1.0", lambda t: t.versions.update({"thor-trt": "0.2.0"})),
    ("Kernels", "Fix or unset", lambda t: t.set(THOR_TRT_LIBRARY_DIR=t.folder)),
    ("Kernels", "damaged", lambda t: damage_kernels(t, False)),
    ("Kernels", "for 110a.*Cannot load", lambda t: damage_kernels(t, True)),
    ("Tactics", "failed: FusedMoe sm110", lambda t: t.give_verdicts(("FusedMoe", "sm110"))),
    ("Packages", "av is missing.*install 'av>=14'", lambda t: t.versions.pop("av")),
    ("Packages", "numpy 1.26.4 is too old", lambda t: t.versions.update(numpy="1.26.4")),
    ("Names", "export.py hides.*-P", lambda t: t.write("export.py", "")),
    ("Names", "engines/__init__.py hides", lambda t: t.write("engines/__init__.py", "")),
    ("Names", "other also installs `export`", claim_export),
]
NOTES = [
    ("Power mode", "120W.*nvpmodel -m 0", lambda t: t.command("nvpmodel", "NV Power Mode: 120W")),
    ("Power mode", "unknown", lambda t: (t.folder / "bin/nvpmodel").unlink()),
    ("Memory", "Close other programs", lambda t: t.memory(free_gib=5, available_gib=20)),
    ("Tactics", "not yet checked.*selftest", lambda t: None),
    ("TensorRT", "not JetPack's", lambda t: t.patch.setattr(sys, "prefix", str(t.folder))),
    (
        "PyTorch",
        r"\(ImportError: libcudss.so.0\).*PyPI's build",
        lambda t: t.patch.setattr(
            environment, "_TORCH_TRIAL", "raise ImportError('libcudss.so.0')"
        ),
    ),
    (
        "PyTorch",
        "VERSION_MISMATCH.*--upgrade nvidia-cudnn-cu13",
        lambda t: t.patch.setattr(
            environment,
            "_TORCH_TRIAL",
            "raise RuntimeError('CUDNN_STATUS_SUBLIBRARY_VERSION_MISMATCH')",
        ),
    ),
]


@pytest.mark.parametrize(
    ("level", "subject", "pattern", "change"),
    [*(("PROBLEM", *case) for case in PROBLEMS), *(("note", *case) for case in NOTES)],
)
def test_each_fault_is_named_with_its_fix(thor, level, subject, pattern, change):
    change(thor)
    found, text = thor.doctor()[subject]
    assert found == level and re.search(pattern, text, re.DOTALL), text


def test_a_link_to_jetpacks_tensorrt_is_not_taken_for_another(thor):
    links = thor.folder / "venv/jetpack"
    links.mkdir(parents=True)
    (links / "tensorrt").symlink_to(thor.folder / "system/tensorrt")
    thor.patch.syspath_prepend(links)
    thor.patch.setattr(sys, "prefix", str(links.parent))
    assert thor.doctor()["TensorRT"] == ("ok", f"10.13.3.9, in {links / 'tensorrt'}")


def test_the_trial_of_pytorch_checks_a_bf16_convolution(monkeypatch):
    on_the_cpu = environment._TORCH_TRIAL.replace("cuda", "cpu")
    exec(on_the_cpu, {})
    monkeypatch.setattr(torch.nn.functional, "conv3d", lambda x, _: x)
    with pytest.raises(AssertionError, match="convolution's result is wrong"):
        exec(on_the_cpu, {})


def test_a_folder_of_engines_is_no_clash(thor):
    thor.write("engines/a.engine", "")
    assert "Names" not in thor.doctor()


def test_a_machine_that_only_exports_has_no_problem(thor):
    (thor.folder / "release").unlink()
    thor.hide_tensorrt()
    thor.patch.setattr(gpu_driver, "LIBRARY", "absent.so")
    thor.patch.delenv("THOR_TRT_LIBRARY_DIR")
    thor.patch.setattr(library, "_installed_folder", lambda: thor.folder)
    notes = {name: level for name, (level, _) in thor.doctor().items() if level != "ok"}
    assert notes == dict.fromkeys(["GPU", "Driver", "TensorRT", "Kernels", "Plugins"], "note")


def without_packages(*arguments):
    command = [sys.executable, "-S", "-m", "thor_trt", *arguments]
    variables = os.environ | {"PYTHONPATH": str(host_build.ROOT / "python")}
    return subprocess.run(command, env=variables, capture_output=True, text=True)


def test_it_needs_no_other_package_and_the_commands_that_do_point_to_it():
    doctor, chat = without_packages("doctor"), without_packages("chat", "nowhere")
    assert "Kernels" in parse(doctor.returncode, doctor.stdout), doctor.stderr
    assert chat.returncode == 2
    assert re.fullmatch(r"error: No module named '\w+'. `thor-trt doctor` .*\n", chat.stderr)


@needs_gpu
def test_on_a_real_gpu_it_agrees_with_pytorch(capsys):
    report = parse(main(["doctor"]), capsys.readouterr().out)
    real, driver = torch.cuda.get_device_properties(0), gpu_driver.query()
    assert report["GPU"][1].startswith(f"{real.name} (sm_{real.major}{real.minor})")
    assert driver.memory_bytes == real.total_memory
    assert [report[name][0] for name in ("GPU", "Driver", "Kernels", "PyTorch")] == ["ok"] * 4
    assert report["Tactics"][0] != "PROBLEM", report["Tactics"]
