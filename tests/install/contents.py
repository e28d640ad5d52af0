"""What an sdist, a wheel and each library must hold: no less and no more."""

import email
import platform
import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
PACKAGES = {"python/thor_trt/": "thor_trt/", "export/": "export/", "engines/": "engines/"}
KERNELS = "libthor_trt_kernels.so.1"
PLUGINS = {
    "libthor_trt_plugins.so": {"getCreators", "setLoggerFinder", "thor_trt_tensorrt_major"},
    "libthor_trt_plugins_static.so": {"thor_trt_tensorrt_major"},
}
SYSTEM_LIBRARIES = (
    r"(libc|libm|libdl|librt|libpthread|libgcc_s|libstdc\+\+|ld-linux[-\w]*)\.so\.\d+"
)


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


def source_files():
    names = output_of("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    return {name for name in names.splitlines() if (ROOT / name).exists()}


def assert_same(found, wanted):
    assert found == wanted, f"stray: {sorted(found - wanted)}; missing: {sorted(wanted - found)}"


def check_sdist(path):
    with tarfile.open(path) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert_same(names, source_files() | {"PKG-INFO"})


def check_wheel(path, *, kernels):
    with zipfile.ZipFile(path) as wheel:
        files = {name: wheel.read(name) for name in wheel.namelist() if not name.endswith("/")}
    info = f"thor_trt-{path.name.split('-')[1]}.dist-info"
    wanted = {
        new + name.removeprefix(old)
        for name in source_files()
        for old, new in PACKAGES.items()
        if name.startswith(old)
    }
    records = "METADATA", "WHEEL", "RECORD", "entry_points.txt", "licenses/LICENSE"
    wanted |= {f"{info}/{name}" for name in records}
    if kernels:
        plugins = any(Path(name).name in PLUGINS for name in files)
        wanted |= {f"thor_trt/{name}" for name in installed_files("release", plugins=plugins)}
    assert_same(set(files), wanted)

    tag = f"py3-none-linux_{platform.machine()}" if kernels else "py3-none-any"
    facts = email.message_from_bytes(files[f"{info}/WHEEL"])
    assert path.name.endswith(f"-{tag}.whl") and facts.get_all("Tag") == [tag], path
    assert facts["Root-Is-Purelib"] == ("false" if kernels else "true")
    metadata = email.message_from_bytes(files[f"{info}/METADATA"])
    assert metadata["License-Expression"] == "Apache-2.0"
    for requirement in metadata.get_all("Requires-Dist"):
        assert ">=" in requirement.partition(";")[0], f"{requirement}: no lower bound"


def installed_files(configuration, *, plugins):
    package = "config", "config-version", "targets", f"targets-{configuration}"
    return {
        "include/thor_trt.h",
        *(f"lib/{name}" for name in [KERNELS, *(PLUGINS if plugins else ())]),
        *(f"lib/cmake/thor_trt/thor_trt-{name}.cmake" for name in package),
    }


def exports(library):
    """Less the fake GPU's own, and the names of the symbols' versions."""
    listing = output_of("nm", "--dynamic", "--defined-only", library)
    rows = (line.split() for line in listing.splitlines())
    return {name for _, kind, name in rows if kind != "A" and "thor_trt_fake_" not in name}


def check_libraries(folder):
    header = (ROOT / "plugins/include/thor_trt.h").read_text()
    declared = re.findall(r"\b(thor_trt_\w+)\(", re.sub(r"(?s)/\*.*?\*/", "", header))
    found = exports(folder / KERNELS)
    private = {name for name in found if re.match(r"thor_trt_internal_\w+@@THOR_TRT_PRIVATE", name)}
    assert_same(found - private, {f"{name}@@THOR_TRT_1" for name in declared})
    plugins = [name for name in PLUGINS if (folder / name).exists()]
    for name in plugins:
        assert_same(exports(folder / name), PLUGINS[name])
    for name in KERNELS, *plugins:
        dynamic = output_of("readelf", "--dynamic", folder / name)
        assert re.findall(r"SONAME.*\[(.*)\]", dynamic) == [name]
        assert not re.search(r"\((RPATH|RUNPATH)\)", dynamic), f"{name} names a folder"
        for needed in re.findall(r"NEEDED.*\[(.*)\]", dynamic):
            assert re.fullmatch(SYSTEM_LIBRARIES, needed), f"{name} needs {needed}"
