"""The nodes, and how a bundle's parts take part in ComfyUI's management of memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NoReturn

import folder_paths
import torch
from comfy import model_management, sd1_clip, supported_models
from comfy.model_patcher import ModelPatcher

from thor_trt import Error, Lora
from thor_trt.bundle.manifest import MANIFEST_NAME
from thor_trt.models.wan import DECODERS, EXPERTS, TEXT_ENCODER, VAE_ENCODER
from thor_trt.runtime.loading import BACKENDS

from .parts import LORAS, NO_LORA, Expert, Loras, OpenBundle, Parts, Phrases, TextEncoder, Vae

_BUNDLES = Path(folder_paths.models_dir, "thor_trt")


class LoadWan:
    CATEGORY = "loaders"
    DESCRIPTION = "Opens a bundle in models/thor_trt. A model with one expert gives it twice."
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL", "MODEL", "CLIP", "VAE", "VAE")
    RETURN_NAMES = ("high noise", "low noise", "text encoder", "VAE", "fast VAE")

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        names = sorted(path.parent.name for path in _BUNDLES.glob(f"*/{MANIFEST_NAME}"))
        return {"required": {"bundle": (names,), "backend": (list(BACKENDS),)}}

    @classmethod
    def IS_CHANGED(cls, bundle: str, backend: str) -> int:
        """So that a new export is loaded."""
        return (_BUNDLES / bundle / MANIFEST_NAME).stat().st_mtime_ns

    def load(self, bundle: str, backend: str) -> tuple[Any, ...]:
        check_interrupt = model_management.throw_exception_if_processing_interrupted
        opened = OpenBundle(_BUNDLES / bundle, backend, check_interrupt)
        experts = [_model(opened, name) for name in EXPERTS if name in opened.manifest["parts"]]
        if len(experts) == 1 and opened.config["boundary_ratio"]:
            raise Error(f"{bundle} holds one expert of two. Export with --model HIGH --model LOW.")
        text = TextEncoder(opened, _loader(opened, [TEXT_ENCODER]), _phrases)
        full = Vae(opened, "full", _loader(opened, [*DECODERS["full"], *VAE_ENCODER]))
        fast = Vae(opened, "fast", _loader(opened, DECODERS["fast"]))
        return experts[0], experts[-1], text, full, fast


class LoadLora:
    CATEGORY = "loaders"
    DESCRIPTION = "Adds a LoRA in models/loras to one expert of a bundle. Chain it for more."
    FUNCTION = "load"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        strength = ("FLOAT", {"default": 1.0, "min": -100.0, "max": 100.0, "step": 0.01})
        names = folder_paths.get_filename_list("loras")
        return {
            "required": {"model": ("MODEL",), "lora_name": (names,), "strength_model": strength}
        }

    def load(self, model: Any, lora_name: str, strength_model: float) -> tuple[Any]:
        if not isinstance(expert := model.model.diffusion_model, Expert):
            raise Error("this model is not from Load Wan (thor-trt). Use ComfyUI's own LoRA node.")
        lora = Lora(folder_paths.get_full_path_or_raise("loras", lora_name), strength_model)
        model = model.clone()
        options = model.model_options["transformer_options"]
        options[LORAS] = Loras.of(options).adding(lora, expert.part)
        return (model,)


class _Patcher(ModelPatcher):
    """Its model's `thor_trt_parts` are loaded whole or not at all."""

    def model_size(self) -> int:
        """ComfyUI makes room for what this exceeds `loaded_size` by."""
        loras = Loras.of(self.model_options["transformer_options"])
        return self.model.thor_trt_parts.size_bytes(loras.size_bytes)

    def loaded_size(self) -> int:
        return self.model.thor_trt_parts.size_bytes() if super().loaded_size() else 0

    def load(self, *arguments: Any, **options: Any) -> None:
        super().load(*arguments, **options)
        self.model.thor_trt_parts.open()
        self.model.model_loaded_weight_memory = self.model_size()

    def detach(self, unpatch_all: bool = True) -> Any:
        if unpatch_all:  # Otherwise a clone takes over the weights.
            self.model.thor_trt_parts.close()
        return super().detach(unpatch_all)

    def add_patches(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(NO_LORA)

    # For hooked LoRAs, for bypassing ones, and for merging models.
    add_hook_patches = set_injections = get_key_patches = add_patches


def _managed(model: Any, bundle: OpenBundle, names: Sequence[str]) -> _Patcher:
    model.thor_trt_parts = parts = Parts(bundle, [x for x in names if x in bundle.backend.parts])
    devices = model_management.get_torch_device(), model_management.unet_offload_device()
    return _Patcher(model, *devices, parts.size_bytes())


def _phrases(text: str) -> Phrases:
    found = sd1_clip.token_weights(sd1_clip.escape_important(text), 1.0)
    return [(sd1_clip.unescape_important(phrase), weight) for phrase, weight in found]


def _loader(bundle: OpenBundle, names: Sequence[str]) -> Callable[[], None]:
    patcher = _managed(torch.nn.Module(), bundle, names)
    return lambda: model_management.load_models_gpu([patcher])


def _model(bundle: OpenBundle, name: str) -> _Patcher:
    if len(bundle.config["latents_mean"]) == supported_models.WAN22_T2V.unet_config["out_dim"]:
        family = supported_models.WAN22_T2V
    elif bundle.config["variant"] == "i2v":
        family = supported_models.WAN21_I2V
    else:
        family = supported_models.WAN21_T2V
    model = family({**family.unet_config, "disable_unet_model_creation": True}).get_model({})
    model.diffusion_model = Expert(bundle, name)
    return _managed(model, bundle, [name])
