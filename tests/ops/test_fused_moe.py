import pytest
import torch

from tests.gpu import needs_gpu
from tests.ops import harness
from tests.ops.cases import named
from tests.ops.fused_moe_cases import assert_moe_matches, moe_case
from thor_trt import definitions, formats

FORMATS = pytest.mark.parametrize("weight_format", ["nvfp4", "fp8", "bf16"])
PATHS = pytest.mark.parametrize("tokens", [8, 150], ids=["decode", "prefill"])
EXPERTS, WIDTH, HIDDEN = 16, 256, 128


def case(tokens, weight_format="nvfp4", width=WIDTH, hidden=HIDDEN, experts=EXPERTS, **options):
    options = {"expert_format": weight_format, "shared_format": weight_format, **options}
    return moe_case((1, tokens), width, hidden, experts, device="cuda", **options)


def run(op, inputs):
    (y,) = harness.run_guarded(op, inputs, harness.find_tactic(op, "portable"))
    return y


def check(op, inputs):
    y = run(op, inputs)
    assert_moe_matches(op, inputs, y)
    return y


def steer(tensors, expert, sign):
    """Makes every token put `expert` first, or with a negative sign, last."""
    tensors["x"][..., :8] = 0.25
    tensors["norm_weight"][:8] = 1
    tensors["router"][expert] = 0
    tensors["router"][expert, :8] = 0.75 * sign


@needs_gpu
@FORMATS
@pytest.mark.parametrize("tokens", [1, 2, 5, 8, 9, 63, 65, 200, 8300])
def test_token_counts(weight_format, tokens):
    check(*case(tokens, weight_format))


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 8, 600])
def test_the_80b_shape(tokens):
    check(*case(tokens, "nvfp4", 2048, 512, 512, top_k=10, shared_format="fp8"))


@needs_gpu
@FORMATS
@PATHS
@pytest.mark.parametrize(
    ("width", "hidden", "shared_hidden", "experts", "top_k"),
    [(64, 64, 64, 1, 1), (192, 192, 64, 7, 7), (320, 64, 704, 1024, 16), (8192, 64, 128, 33, 2)],
)
def test_sizes(weight_format, tokens, width, hidden, shared_hidden, experts, top_k):
    options = {"shared_hidden": shared_hidden, "top_k": top_k}
    check(*case(tokens, weight_format, width, hidden, experts, **options))


@needs_gpu
def test_a_few_tokens_whose_hidden_rows_overflow_shared_memory():
    check(*case(8, hidden=1024, top_k=16))


@needs_gpu
@PATHS
@pytest.mark.parametrize(("routed", "shared"), [("nvfp4", "bf16"), ("fp8", "nvfp4")])
def test_mixed_formats_without_renormalising(tokens, routed, shared):
    check(*case(tokens, routed, experts=40, shared_format=shared, renormalise=0))


@needs_gpu
@FORMATS
@PATHS
def test_an_expert_with_no_tokens_and_one_with_all(weight_format, tokens):
    op, inputs = case(tokens, weight_format)
    tensors = named(op, inputs)
    steer(tensors, 3, -1)
    steer(tensors, 5, +1)
    y = check(op, inputs)
    tensors["down_weight"].view(torch.int8).view(EXPERTS, -1)[3] = -1
    assert harness.same_bits(run(op, inputs), y)
    tensors["down_weight"].view(EXPERTS, -1)[5] = 0
    assert (run(op, inputs) != y).any(-1).all()


@needs_gpu
@FORMATS
@PATHS
def test_an_all_zero_expert(weight_format, tokens):
    op, inputs = case(tokens, weight_format)
    tensors = named(op, inputs)
    steer(tensors, 5, +1)
    for name, tensor in tensors.items():
        if name.startswith(("gate_up_", "down_")):
            tensor.view(EXPERTS, -1)[5] = 0
    check(op, inputs)


@needs_gpu
@PATHS
def test_subnormal_block_scales(tokens):
    op, inputs = case(tokens)
    for name, tensor in named(op, inputs).items():
        if name.endswith("block_scales"):
            tensor &= 7
            assert 0 < formats.decode_e4m3(tensor).max() < 2**-6
        if name.endswith("global_scales"):
            tensor *= 2**15
    y = check(op, inputs)
    assert (y - inputs[0]).norm() > inputs[0].norm() / 2


@needs_gpu
@PATHS
@pytest.mark.parametrize("weight_format", ["nvfp4", "fp8"])
def test_global_scales_that_differ_between_fused_matrices(weight_format, tokens):
    op, inputs = case(tokens, weight_format)
    tensors = named(op, inputs)
    for prefix in "", "shared_":
        gate, up = tensors[f"{prefix}gate_up_global_scales"].view(-1, 2).T
        gate *= 3
        up *= 1e-20
        tensors[f"{prefix}down_global_scales"] *= 1e20
    check(op, inputs)


@needs_gpu
@PATHS
def test_a_scale_for_each_row(tokens):
    op, inputs = case(tokens, "fp8")
    tensors = named(op, inputs)
    for prefix in "gate_up_", "down_":
        scales, rows = tensors[f"{prefix}global_scales"], len(tensors[f"{prefix}weight"])
        ripple = 1 + torch.arange(rows, device="cuda") % 7 / 4
        tensors[f"{prefix}global_scales"] = scales.repeat_interleave(rows // len(scales)) * ripple
    check(op, list(tensors.values()))


@needs_gpu
@PATHS
def test_tied_logits_go_to_the_earlier_experts(tokens):
    op, inputs = case(tokens, experts=100)
    named(op, inputs)["router"].zero_()
    harness.assert_close(run(op, inputs), definitions.run(op, inputs)[0], "bf16", inputs[0])


@needs_gpu
@PATHS
def test_a_nan_and_a_zero_token_keep_to_their_rows(tokens):
    op, inputs = case(tokens)
    inputs[0][0, 0, 100] = torch.nan
    inputs[0][0, 1] = 0
    y = run(op, inputs)
    assert y[0, 0].isnan().all() and not y[0, 1].any()
    assert_moe_matches(op, [inputs[0][:, 2:], *inputs[1:]], y[:, 2:])


@needs_gpu
@PATHS
def test_graph_replay_with_other_routing(tokens):
    (op, inputs), (_, new_inputs) = (case(tokens, seed=seed) for seed in (0, 1))
    launch = harness.GuardedLaunch(op, inputs, harness.find_tactic(op, "portable"))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch()
    graph.replay()
    for target, source in zip(launch.inputs, new_inputs, strict=True):
        target.copy_(source)
    graph.replay()
    launch.assert_guards_intact()
    assert_moe_matches(op, new_inputs, launch.outputs[0])


@needs_gpu
def test_overlapping_launches_that_reuse_memory_match_separate_ones():
    op, inputs = case(3, width=2048)
    launch = harness.GuardedLaunch(op, inputs, harness.find_tactic(op, "portable"))

    def chain(after_each):
        launch.inputs[0].copy_(inputs[0])
        for _ in range(12):
            launch()
            launch.inputs[0], launch.outputs[0] = launch.outputs[0], launch.inputs[0]
            after_each()

    chain(torch.cuda.synchronize)
    expected = launch.inputs[0].clone()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert harness.same_bits(launch.inputs[0], expected)
