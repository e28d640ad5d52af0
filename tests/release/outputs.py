"""What a stored bundle computes, through the public interface alone. Never change these inputs."""

import numpy as np

import thor_trt


def _pattern(*shape):
    """Unlike a random generator's stream, it cannot change with NumPy."""
    return (1.4 * np.sin(np.arange(np.prod(shape)) ** 2 * 0.37)).reshape(shape).astype(np.float32)


def _wan(folder, backend):
    parts = thor_trt.load(folder, backend)
    if "vae_encoder_first" in parts:  # That bundle is kept for its encoder's ops.
        return {"latents": parts["vae_encoder_first"](frames=_pattern(1, 16, 32, 3))["latents"]}
    inputs = {"hidden_states": _pattern(1, 16, 3, 12, 16), "timestep": 500}
    outputs = parts["transformer"](**inputs, encoder_hidden_states=_pattern(1, 7, 64))
    if "text_encoder" in parts:
        size = {"width": 32, "height": 16, "frames": 5, "steps": 2, "guidance": 1, "shift": 1}
        as_in_0_1_0 = {"negative_prompt": "", "dense_steps": 0}
        frames = thor_trt.WanPipeline(folder, backend)(
            "a fox", **size, **as_in_0_1_0, latents=_pattern(16, 2, 2, 4)
        )
        outputs["frames"] = frames.astype(np.float32) - 128
    return outputs


def _qwen(folder, backend):
    model = thor_trt.LanguageModel(folder, backend, max_context=64)
    answer = model.chat([{"role": "user", "content": "Hi"}], max_new_tokens=2, temperature=0)
    "".join(answer)
    return {
        "logits": model.logits([token * 37 % 256 for token in range(24)]),
        "prompt_tokens": np.array([answer.prompt_tokens]),
    }


def compute(folder, backend):
    return (_qwen if folder.name.startswith("qwen") else _wan)(folder, backend)
