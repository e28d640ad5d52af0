"""`--fast-decoder`: a tiny decoder's file, and which latents it was trained on."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from export.checkpoints.repository import (
    Repository,
    names_a_file,
    open_file,
    open_repository,
    require_file,
)
from export.checkpoints.stored_weights import StoredWeights, wrong_shape
from export.checkpoints.tensor_files import TensorFiles, check_named_file
from export.checkpoints.weights import Computed, LazyTensor, Weights
from export.surgery.graph_builder import GraphBuilder
from export.wan.options import FAST_DECODERS
from export.wan.source.base import Base
from export.wan.vae.fast_graph import LAST_LAYER, STAGES, fast_decoder_graph
from thor_trt.errors import Error

_REPOSITORY = "lightx2v/Autoencoders"
_SUITS = {16: "taew2_1", 48: "taew2_2"}  # By latent channels.
_WIDTH_KEYS = [f"decoder.{x}.weight" for x in (1, *(first + 5 for first in STAGES))]
_SPLITTING_KEYS = [f"decoder.{first + 4}.conv.weight" for first in STAGES]


@dataclass(frozen=True)
class FastDecoder:
    graph: Callable[[bool], GraphBuilder]  # With plugins, or without.
    weights: Weights
    normalised: bool  # Whether its weights take the latents as the transformers do.
    files: TensorFiles
    origin: dict[str, Any]  # For the manifest.


def open_fast_decoder(model: str, base: Base | None) -> FastDecoder:
    """A path, a place on the Hub or a short name. Reads only the header."""
    if base is None:
        raise Error("--fast-decoder needs a whole pipeline. Name one with --base, or leave it out.")
    if model.lower() in FAST_DECODERS and not Path(model).exists():
        repository, name = open_repository(_REPOSITORY), f"{model.lower()}.safetensors"
        require_file(repository, name)
        return _open(repository, name, base)
    if not names_a_file(model):
        raise Error(
            f"there is no file {model!r}. Give --fast-decoder a safetensors file, or one of "
            f"{', '.join(FAST_DECODERS)}."
        )
    return _open(*open_file(model), base)


def reopen_fast_decoder(origin: Mapping[str, Any], model: str | None, base: Base) -> FastDecoder:
    """What a manifest describes, unless `model` is given."""
    if model:
        return open_fast_decoder(model, base)
    if origin.get("kind") != "hub":
        raise Error(
            f"this bundle's fast decoder was {origin.get('file')!r}. "
            "Say where that is with --fast-decoder."
        )
    repository = open_repository(str(origin.get("id")), str(origin.get("revision")))
    return _open(repository, str(origin.get("file")), base)


def _open(repository: Repository, name: str, base: Base) -> FastDecoder:
    where, vae = repository.describe(name), base.vae.config
    check_named_file(name, where)
    if not (family := re.search(r"(light)?taew2[_.]?[12]", PurePosixPath(name).name.lower())):
        raise Error(
            f"the name of {where} does not say which tiny decoder it is, and its tensors cannot: "
            "taew and lighttaew take differently scaled latents. Give it back its published name, "
            f"one of {', '.join(FAST_DECODERS)}."
        )
    files, normalised = TensorFiles(repository, [name]), not family[1]
    stored = StoredWeights(files, lambda key: key if key.startswith("decoder.") else None)
    suitable = f"Give --fast-decoder {_SUITS.get(vae['z_dim'], 'a decoder of these latents')}."
    keys = (*_WIDTH_KEYS, f"decoder.{LAST_LAYER}.weight")
    if any(len(stored.shapes.get(key, ())) != 4 for key in keys):
        raise Error(f"{where} does not have the layers of taew2_1 and taew2_2. {suitable}")
    if (channels := stored.shapes[_WIDTH_KEYS[0]][1]) != vae["z_dim"]:
        raise Error(
            f"{where} decodes latents of {channels} channels, and this model's have "
            f"{vae['z_dim']}. {suitable}"
        )
    widths = [stored.shapes[key][0] for key in _WIDTH_KEYS]
    graph = functools.partial(fast_decoder_graph, vae, widths, normalised)
    shapes = graph(False).shapes
    stored.require(shapes | {x: stored.shapes[x] for x in _SPLITTING_KEYS if x in stored.shapes})
    tensors = dict(stored.tensors)
    for key in _SPLITTING_KEYS:
        found, needed = stored.shapes[key], shapes[key]
        if found[1:] != needed[1:] or found[0] < needed[0]:
            raise wrong_shape(files, key, found, needed)
        tensors[key] = _last_rows(tensors[key], needed[0])
    origin = repository.origin | {"file": name}
    return FastDecoder(graph, Weights(tensors), normalised, files, origin)


def _last_rows(tensor: LazyTensor, count: int) -> LazyTensor:
    """A file may be trained to make more frames in a stage. Upstream then takes the last."""
    return Computed((count, *tensor.shape[1:]), lambda rows: tensor.values()[-count:][rows])
