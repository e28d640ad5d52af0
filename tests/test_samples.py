import runpy
import subprocess
import sys

from tests import exports, host_build

SAMPLES = host_build.ROOT / "samples"


def test_denoise_step(monkeypatch, capsys):
    bundle = exports.bundle("t2v", "--precision", "nvfp4")
    monkeypatch.setattr(sys, "argv", ["denoise_step.py", str(bundle)])
    runpy.run_path(str(SAMPLES / "denoise_step.py"), run_name="__main__")
    assert "velocity (1, 16, 3, 16, 24)" in capsys.readouterr().out


def test_describe_node(tmp_path):
    folder, program = host_build.build(), tmp_path / "describe_node"
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{host_build.ROOT}/plugins/include"]
    library = [f"-L{folder}", f"-Wl,-rpath,{folder}", "-lthor_trt_kernels"]
    subprocess.run(["cc", SAMPLES / "describe_node.c", *flags, *library, "-o", program], check=True)
    assert "y is [32760, 13824]" in subprocess.check_output([program], text=True)
