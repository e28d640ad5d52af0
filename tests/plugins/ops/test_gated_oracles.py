"""`GatedDeltaNet` and `GatedAttention` against transformers, ONNX Runtime and FLA."""

import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper

from tests.plugins.ops import stateful
from tests.plugins.ops.cases import named
from tests.plugins.ops.gated_attention_cases import gated_attention_case
from tests.plugins.ops.gated_delta_net_cases import HARD_RULES, delta_case, plain_case, set_rule
from tests.plugins.ops.stateful import changed, on_both_devices, relative_error
from tests.support.gpu import needs_gpu
from thor_trt.definitions.gated_delta_net import gated_norm, rule_operands

OUTPUT_ERROR = 2.5e-3  # Rounding to BF16 alone gives 1.7e-3.
HIDDEN, TOKENS = 64, 150


def randomised(layer, device):
    """Defaults would hide faults: norm weights of 0 or 1, and heads that remember nothing."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in layer.requires_grad_(False).named_parameters():
        size = HIDDEN**-0.5 if "proj" in name else 0.5
        weight.copy_((torch.randn(weight.shape, generator=generator) * size).bfloat16())
    return rounding(layer).to(device)


def rounding(layer):
    """Makes the projections give what a plugin gets: BF16 values."""
    for module in layer.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, y: y.bfloat16().float())
    return layer.eval()


def hidden_states(device):
    return torch.randn(1, TOKENS, HIDDEN, generator=torch.Generator().manual_seed(1)).to(device)


def config_of(config_class):
    return config_class(
        hidden_size=HIDDEN,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        attn_implementation="eager",
    )


@on_both_devices
def test_the_same_weights_in_transformers_interleaved_and_flat_layers(device):
    from transformers.models.qwen3_5 import modeling_qwen3_5 as flat_models
    from transformers.models.qwen3_next import modeling_qwen3_next as models

    mixed = randomised(models.Qwen3NextGatedDeltaNet(config_of(models.Qwen3NextConfig), 0), device)
    mixed.A_log.copy_(torch.linspace(-6, 1, 4))

    def by_kind(weight, sizes):
        return [part.flatten(0, 1) for part in weight.unflatten(0, (2, -1)).split(sizes, 1)]

    *qkv, z = by_kind(mixed.in_proj_qkvz.weight, (128, 128, 256, 256))
    b, a = by_kind(mixed.in_proj_ba.weight, (2, 2))
    projections = {"qkv": torch.cat(qkv), "z": z, "b": b, "a": a}
    flat = flat_models.Qwen3_5GatedDeltaNet(config_of(flat_models.Qwen3_5TextConfig), 0)
    rounding(flat).requires_grad_(False).to(device).load_state_dict(
        {name: weight for name, weight in mixed.state_dict().items() if "in_proj" not in name}
        | {f"in_proj_{name}.weight": weight for name, weight in projections.items()}
    )

    hidden = hidden_states(device)
    case = changed(
        delta_case((TOKENS,), (0,), device=device),
        x=torch.cat((flat.in_proj_qkv(hidden), flat.in_proj_z(hidden)), 2),
        gates=torch.cat((flat.in_proj_b(hidden), flat.in_proj_a(hidden)), 2),
        conv_weight=flat.conv1d.weight.squeeze(1),
        a_log=flat.A_log,
        dt_bias=flat.dt_bias,
        norm_gain=flat.norm.weight,
    )
    y = stateful.run_in_pieces(case, (100, 1, 49))[0]
    for layer in mixed, flat:
        layer.out_proj = torch.nn.Identity()
        assert relative_error(y, layer(hidden)) < OUTPUT_ERROR


@on_both_devices
def test_attention_against_transformers(device):
    from transformers.models.qwen3_next import modeling_qwen3_next as models

    config, hidden = config_of(models.Qwen3NextConfig), hidden_states(device)
    layer = randomised(models.Qwen3NextAttention(config, 3), device)
    layer.o_proj = torch.nn.Identity()
    places = torch.arange(TOKENS, device=device).unsqueeze(0)
    angles = models.Qwen3NextRotaryEmbedding(config).to(device)(hidden, places)
    mask = torch.full((1, 1, TOKENS, TOKENS), -torch.inf, device=device).triu(1)
    expected, _ = layer(hidden, angles, mask)

    queries_then_gates = layer.q_proj(hidden).unflatten(2, (4, 2, 256)).transpose(2, 3).flatten(2)
    case = changed(
        gated_attention_case((TOKENS,), (0,), capacity=TOKENS, device=device),
        x=torch.cat((queries_then_gates, layer.k_proj(hidden), layer.v_proj(hidden)), 2),
        query_gain=1 + layer.q_norm.weight,
        key_gain=1 + layer.k_norm.weight,
    )
    y = stateful.run_in_pieces(case, (100, 1, 49))[0]
    assert relative_error(y, expected) < 2 * OUTPUT_ERROR  # Q and K are rounded too.


def onnx_rule(q, k, v, g, beta, state):
    feeds = {"q": q, "k": k, "v": v, "g": g, "beta": beta}
    feeds = {name: x.flatten(2) for name, x in feeds.items()} | {"state": state}
    node = helper.make_node(
        "LinearAttention",
        ["q", "k", "v", "state", "g", "beta"],
        ["o", "next_state"],
        q_num_heads=q.shape[2],
        kv_num_heads=q.shape[2],
        update_rule="gated_delta",
        scale=1.0,
    )
    inputs = [
        helper.make_tensor_value_info(n, TensorProto.FLOAT, x.shape) for n, x in feeds.items()
    ]
    outputs = [helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in node.output]
    model = helper.make_model_gen_version(
        helper.make_graph([node], "rule", inputs, outputs),
        opset_imports=[helper.make_opsetid("", 27)],
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    o, state = session.run(None, {name: x.numpy() for name, x in feeds.items()})
    return torch.from_numpy(o).view(v.shape), torch.from_numpy(state)


def errors_against(rule, case, outputs):
    """Of `y` and the state, where `rule` stands in for the definition's."""
    op, tensors = case[0], named(*case)
    qkv, z = tensors["x"].tensor_split([op.conv_width], 2)
    window = torch.cat((tensors["conv_state"][0], qkv[0]))
    operands = rule_operands(op, tensors, window, tensors["gates"][0])
    o, state = rule(*(x.unsqueeze(0) for x in operands), tensors["state"])
    y = gated_norm(op, o, z, tensors["norm_gain"])
    return relative_error(outputs[0], y), relative_error(outputs[2], state)


@pytest.mark.parametrize("change", HARD_RULES)
def test_the_rule_against_onnx(change):
    case = plain_case(130)
    change(case)
    y_error, state_error = errors_against(onnx_rule, case, stateful.run(case))
    assert y_error < OUTPUT_ERROR and state_error < 1e-5


def test_4096_single_steps_against_onnx():
    case = plain_case(4096, heads=(1, 1))
    set_rule(case, g=-1e-3, beta=0.02)
    y_error, state_error = errors_against(onnx_rule, case, stateful.run_in_pieces(case, [1] * 4096))
    assert y_error < OUTPUT_ERROR and state_error < 1e-4


@needs_gpu
@pytest.mark.parametrize("tokens", [1, 2048])
def test_the_kernels_against_fla(tokens):
    fla = pytest.importorskip("fla.ops.gated_delta_rule", reason="needs FLA: pip install fla-core")
    kernel = fla.fused_recurrent_gated_delta_rule if tokens == 1 else fla.chunk_gated_delta_rule

    def rule(q, k, v, g, beta, state):
        q, k = q[:, :, ::2], k[:, :, ::2]  # FLA pairs the key heads with the value heads itself.
        q, k, v, beta = (x.bfloat16().contiguous() for x in (q, k, v, beta))
        return kernel(
            q, k, v, g=g, beta=beta, scale=1.0, initial_state=state, output_final_state=True
        )

    case = delta_case((tokens,), heads=(16, 32), device="cuda")
    assert max(errors_against(rule, case, stateful.run(case))) < 1e-2  # FLA multiplies in BF16.
