"""Libraries that cannot be imported: found before a download, and named in the error."""

from __future__ import annotations

import importlib
import importlib.metadata
import sys
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from thor_trt.errors import Error

# Tracing needs these, and it comes after the download. They take ten seconds to import.
_EXPORTER = ("onnxscript.function_libs.torch_lib.ops", "networkx")  # torch imports them late.
WAN_TRACING = ("export.wan.transformer.graph", *_EXPORTER)
QWEN_TRACING = (
    "export.qwen.graph",
    "transformers.models.qwen3_next.modeling_qwen3_next",
    *_EXPORTER,
)

_NOT_LIBRARIES = {"export", "engines", "thor_trt", *sys.stdlib_module_names}


def load(modules: Iterable[str]) -> None:
    for module in modules:
        importlib.import_module(module)


@contextmanager
def failures_explained() -> Iterator[None]:
    """A library built for another NumPy or torch may raise any exception as it is imported."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:  # transformers and diffusers wrap it in one that names no library.
            cause = cause.__cause__
        if not (package := _package_being_imported(cause)):
            raise
        name, folder = package
        distribution = importlib.metadata.packages_distributions().get(name, [name])[0]
        reason = str(cause).strip().partition("\n")[0]
        raise Error(
            f"{name}, in {folder}, cannot be imported ({type(cause).__name__}: {reason}). Run "
            f"`pip install --upgrade {distribution}`, or install thor-trt in a new virtual "
            "environment that does not see the system's packages."
        ) from error


def _package_being_imported(error: BaseException) -> tuple[str, Path] | None:
    """The name and place of the innermost library whose import raised `error`."""
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        name = frame.f_globals.get("__name__", "").partition(".")[0]
        if frame.f_code.co_name == "<module>" and name and name not in _NOT_LIBRARIES:
            file = Path(frame.f_code.co_filename)
            return name, next((x.parent for x in file.parents if x.name == name), file.parent)
    return None
