"""`python -m engines build` with a real parser and builder: those of TensorRT-RTX."""

import pickle
import shutil

from engines.planning import plan_jobs
from tests.engines import bundles
from tests.support import exports, nvidia
from tests.support.nvidia import needs_rtx
from thor_trt.bundle.manifest import read_manifest, write_manifest

pytestmark = needs_rtx


def test_exported_model_builds_after_a_move_and_from_another_folder(tmp_path):
    moved = shutil.copytree(exports.bundle("ti2v", "--no-plugins"), tmp_path / "a b" / "moved")
    manifest = read_manifest(moved)  # The other parts' graphs have tests of their own.
    write_manifest(moved, manifest | {"parts": {"transformer": manifest["parts"]["transformer"]}})
    sizes = "--size", "64x96", "--size", "96x64", "--frames", "5"
    done = bundles.build("a b/moved", *sizes, tensorrt="rtx", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "Building engine..." in done.stderr  # The builder's own name for its phase.
    weights = (moved / "transformer.onnx.data").stat().st_size
    assert (moved / "transformer.engine").stat().st_size > weights
    assert (moved / "timing.cache").stat().st_size > 0


def test_default_profiles_build(tmp_path):
    done = bundles.build(bundles.write(tmp_path), tensorrt="rtx")
    assert done.returncode == 0, done.stderr
    assert "for 832x480, up to 81 frames (" in done.stdout
    weights = (tmp_path / "transformer.onnx.data").read_bytes()
    assert weights in (tmp_path / "transformer.engine").read_bytes()


def test_a_vae_builds_for_a_range_of_proportions(tmp_path):
    folder = shutil.copytree(exports.bundle("ti2v", "--no-plugins"), tmp_path / "wan")
    jobs = {job.paths.engine.stem: job for job in plan_jobs(folder)}
    code = """
        import pathlib, pickle
        from engines import builder, toolchain
        job = pickle.loads(bytes.fromhex(sys.argv[1]))
        builder.build_engine(toolchain.import_tensorrt(), job, pathlib.Path(sys.argv[2]))
    """
    job = jobs["vae_decoder_next"]
    nvidia.python("", code, pickle.dumps(job).hex(), tmp_path, THOR_TRT_BUILDER="rtx")
    assert job.profiles[0].tuned and (tmp_path / "engine").stat().st_size > job.baked_bytes


def test_parsers_complaint_is_passed_on(tmp_path):
    before = bundles.contents(bundles.write(tmp_path, last_op="Bernoulli"))
    message = bundles.error_of(bundles.build(tmp_path, tensorrt="rtx"))
    assert "cannot parse" in message and "Bernoulli" in message.partition("cannot parse")[2]
    assert bundles.contents(tmp_path) == before


def test_plugins_are_refused_before_the_parser_can_abort(tmp_path):
    done = bundles.build(bundles.write(tmp_path, plugin=True), tensorrt="rtx")
    assert "--no-plugins" in bundles.error_of(done)
