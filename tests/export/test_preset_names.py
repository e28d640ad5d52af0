"""Released names choose a preset and an expert. A user's own folders choose nothing."""

import pytest

from thor_trt.models.wan_names import HIGH, LOW, expert_named_by
from thor_trt.models.wan_preset_names import notes_on_missing_presets, preset_named_by

SEKO = "Wan2.2-T2V-A14B-4steps-lora-rank64-Seko-V1.1"
MOE = "Wan2.2-I2V-A14B-Moe-Distill-Lightx2v"
FASTWAN = "FastWan2.1-T2V-1.3B-Diffusers"


def local(folder, place):
    path = folder / place
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch() if place.endswith(".safetensors") else path.mkdir()
    return str(path)


@pytest.mark.parametrize(
    ("name", "preset", "expert"),
    [
        ("Wan22_A14B_T2V_HIGH_Lightning_4steps_lora_250928_rank128_fp16", "4step", HIGH),
        ("Wan22_A14B_T2V_LOW_Lightning_4steps_lora_250928_rank64_fp16", "4step", LOW),
        ("Wan2.2-Lightning_T2V-v1.1-A14B-4steps-lora_LOW_fp16", "4step", LOW),
        ("Wan_2_2_I2V_A14B_HIGH_lightx2v_4step_lora_v1030_rank_64_bf16", "4step", HIGH),
        ("Wan_2_2_I2V_A14B_HIGH_lightx2v_MoE_distill_lora_rank_64_bf16", "4step", HIGH),
        ("wan2.2_t2v_lightx2v_4steps_lora_v1.1_high_noise", "4step", HIGH),
        ("wan2.2_i2v_A14b_low_noise_lora_rank64_lightx2v_4step_1022", "4step", LOW),
        ("Wan2.2-T2V-A14B-4steps-250928-dyno-high-lightx2v", "4step", HIGH),
        ("lightx2v_I2V_14B_480p_cfg_step_distill_rank64_bf16", "4step", None),
        ("Wan21_CausVid_14B_T2V_lora_rank32", "4step", None),
        ("Wan22_TI2V_5B_Turbo_lora_rank_64_fp16", "4step", None),
        ("Wan2_2_5B_FastWanFullAttn_lora_rank_128_bf16", "fastwan", None),
        ("FastWan_T2V_14B_480p_lora_rank_128_bf16", "fastwan", None),
        ("Wan2.2-I2V-A14B_NVFP4_Sparse_low", "4step-sparse-i2v", LOW),
        ("wan2.2_t2v_low_noise_14B_fp8_scaled", None, LOW),
        ("undistilled_LOW_LightX2V", None, LOW),
        ("lightning_strike_HIGH_rank32", None, HIGH),
        ("A14B_style_low_restyled_1024steps", None, LOW),
        ("low_light_high_resolution_low_rank", None, None),
    ],
)
def test_what_a_files_name_says(tmp_path, name, preset, expert):
    for file in local(tmp_path, f"{name}.safetensors"), f"owner/repository/{name}.safetensors":
        assert (preset_named_by([file]), expert_named_by(file)) == (preset, expert)


@pytest.mark.parametrize(
    ("place", "preset"),
    [
        ("lightx2v_4step_comparison/plain", None),
        ("lightx2v_4step_comparison", None),
        ("lightx2v_4step/style.safetensors", None),
        (f"{FASTWAN}_vs_base/transformer", None),
        (f"{FASTWAN}/plain", None),
        ("lightx2v_4step/models--Wan-AI--Wan2.2-T2V-A14B-Diffusers/snapshots/0a1b", None),
        (FASTWAN, "fastwan-1.3b"),
        (f"{FASTWAN}/transformer/diffusion_pytorch_model.safetensors", "fastwan-1.3b"),
        (f"{SEKO}/high_noise_model.safetensors", "4step"),
        (f"{MOE}/loras/low_noise_model_rank64.safetensors", "4step"),
        (f"models--FastVideo--{FASTWAN}/snapshots/0a1b/transformer", "fastwan-1.3b"),
        (f"models--lightx2v--{MOE}/snapshots/0a1b/loras/a.safetensors", "4step"),
        (f"models--lightx2v--Wan2.2-Lightning/snapshots/0a1b/{SEKO}/a.safetensors", "4step"),
    ],
)
def test_only_a_publishers_folder_chooses(tmp_path, place, preset):
    assert preset_named_by([local(tmp_path, place)]) == preset


def test_a_repository_chooses_and_its_owner_does_not():
    assert preset_named_by([f"lightx2v/{MOE}/loras/low_noise_model_rank64.safetensors"]) == "4step"
    assert preset_named_by(["causvid/Wan2.1-T2V-14B"]) is None


def test_a_distillation_without_a_preset_is_pointed_out():
    rcm = "Kijai/WanVideo_comfy/Wan_2_1_T2V_14B_720p_rCM_lora_average_rank_94_bf16.safetensors"
    (note,) = notes_on_missing_presets([rcm, "owner/repository/arcmotion.safetensors"])
    assert rcm in note and "--guidance 1" in note
