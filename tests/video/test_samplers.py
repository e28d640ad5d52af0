"""Our samplers beside diffusers' schedulers, on a toy model that is nonlinear in x and in t."""

import diffusers
import numpy as np
import pytest
import torch

from thor_trt.video import samplers, schedules

SHAPE = (1, 4, 3, 6, 8)


def noise(seed=0):
    return np.random.default_rng(seed).standard_normal(SHAPE, np.float32)


def velocity(x, timestep):
    return (0.7 * x + np.sin(np.roll(x, 1) + float(timestep) / 150)).astype(np.float32)


def walk(sampler, schedule):
    latents = next(sampler)
    for timestep in schedule.timesteps:
        latents = sampler.send(velocity(latents, timestep))
    assert latents.dtype == np.float32
    return latents


def walk_upstream(scheduler, **options):
    latents = torch.from_numpy(noise())
    scheduler.set_begin_index(0)
    for timestep in scheduler.timesteps:
        output = torch.from_numpy(velocity(latents.numpy(), timestep))
        latents = scheduler.step(output, timestep, latents, **options).prev_sample
    return latents.numpy()


@pytest.mark.parametrize("order", [1, 2, 3])
@pytest.mark.parametrize(("steps", "shift"), [(1, 3), (2, 1), (3, 5), (7, 12), (40, 3), (50, 5)])
def test_unipc(steps, shift, order):
    upstream = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction",
        use_flow_sigmas=True,
        flow_shift=shift,
        solver_order=order,
    )
    upstream.set_timesteps(steps)
    schedule = schedules.for_unipc(steps, shift)
    assert list(schedule.timesteps) == upstream.timesteps.tolist()
    ours = walk(samplers.unipc(noise(), schedule.sigmas, order), schedule)
    np.testing.assert_allclose(ours, walk_upstream(upstream), atol=2e-4)


@pytest.mark.parametrize(("steps", "shift"), [(1, 3), (4, 1), (25, 5)])
def test_flow_match_euler(steps, shift):
    upstream = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    upstream.set_timesteps(steps)
    schedule = schedules.for_flow_match_euler(steps, shift)
    ours = walk(samplers.euler(noise(), schedule.sigmas), schedule)
    np.testing.assert_allclose(ours, walk_upstream(upstream), atol=2e-5)


@pytest.mark.parametrize(
    ("shift", "published"), [(5, [1000, 937.5, 833.33, 625]), (7, [1000, 954.55, 875, 700])]
)
def test_lightx2v_four_steps(shift, published):
    schedule = schedules.even(4, shift)
    np.testing.assert_allclose(schedule.timesteps, published, atol=0.01)
    upstream = diffusers.FlowMatchEulerDiscreteScheduler(shift=shift)
    upstream.set_timesteps(sigmas=[1, 0.75, 0.5, 0.25])
    ours = walk(samplers.euler(noise(), schedule.sigmas), schedule)
    np.testing.assert_allclose(ours, walk_upstream(upstream), atol=2e-5)


def test_fastwan_three_steps():
    """diffusers' stochastic Euler also predicts the video and adds new noise."""
    schedule = schedules.at_timesteps((1000, 757, 522), 8)
    table = diffusers.FlowMatchEulerDiscreteScheduler(shift=8)
    nearest = [table.sigmas[(table.timesteps - t).abs().argmin()].item() for t in (1000, 757, 522)]
    np.testing.assert_allclose(schedule.sigmas, [*nearest, 0], atol=1e-6)

    upstream = diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True)
    upstream.set_timesteps(sigmas=nearest, timesteps=[1000.0, 757.0, 522.0])
    upstream.timesteps = torch.tensor([1000.0, 757.0, 522.0])
    generator = torch.Generator().manual_seed(1)
    noises = iter([torch.randn(SHAPE, generator=generator).numpy() for _ in range(2)])
    ours = walk(samplers.dmd(noise(), schedule.sigmas, noises), schedule)
    expected = walk_upstream(upstream, generator=generator.manual_seed(1))
    np.testing.assert_allclose(ours, expected, atol=2e-5)
