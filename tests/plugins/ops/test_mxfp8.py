import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.plugins.ops import awkward, harness
from tests.plugins.ops.cases import LAYOUTS, mxfp8_attention_case, mxfp8_pack_case
from tests.support.gpu import needs_gpu
from thor_trt import definitions, formats

LENGTHS = (1, 31, 33, 127, 129, 32760)


def with_edge_values(case):
    """In Q, K and V: maxima at and beside 448 * 2^n, blocks of zeros, and BF16's extremes."""
    op, (x,) = case
    powers = 2.0 ** (torch.arange(x.shape[-1], device=x.device) // 32 * 9 % 200 - 100)
    for first, largest in (0, 448), (32, 450), (64, 446):
        x[:, first : first + 32] = (x[:, first : first + 32] * 100).clamp(-400, 400) * powers
        x[:, first : first + 32, 3::32] = -largest * powers[3::32]
        x[:, first] = largest * powers
    x[:, 96:128] = 0
    x[:, 128:160] *= 2.0**-128
    x[:, 160:192] *= 2.0**124
    return op, [x]


def test_rounding_equals_torchaos():
    from torchao.prototype.mx_formats.config import ScaleCalculationMode
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    _, (x,) = with_edge_values(mxfp8_pack_case((1, 224)))
    x = torch.cat((x[0, :128], x[0, 160:]))  # torchao flushes the smallest scales' blocks.
    scales, payload = to_mx(x, torch.float8_e4m3fn, 32, ScaleCalculationMode.RCEIL)
    ours = formats.encode_mxfp8(x.float())
    assert harness.same_bits(ours[0], payload) and harness.same_bits(ours[1], scales)


def test_swizzle_equals_torchaos():
    from torchao.prototype.mx_formats.utils import to_blocked

    scales = torch.randint(256, (300, 7), generator=torch.Generator().manual_seed(0)).byte()
    assert harness.same_bits(formats.swizzle_scales(scales).flatten(), to_blocked(scales).flatten())


@pytest.mark.parametrize(
    ("largest", "byte"), [(0, 0), (448, 127), (450, 128), (224, 126), (1, 119)]
)
def test_the_scale_is_rounded_up(largest, byte):
    assert formats.encode_mxfp8(torch.full((32,), float(largest)))[1].byte().item() == byte


@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_a_value_that_is_not_finite_stays_so(value):
    block = torch.ones(32).index_fill(0, torch.tensor(5), value)
    assert not formats.decode_mxfp8(*formats.encode_mxfp8(block))[5].isfinite()


def test_scale_bytes_lie_where_cudnn_reads_them():
    op, (x,) = mxfp8_pack_case((2, 130))
    batch, head, token, channel = 1, 1, 129, 77
    x.zero_().view(2, 130, 3, 2, 128)[batch, token, :, head, channel] = 448
    query, query_scales, _, _, value, value_scales = definitions.run(op, [x])
    assert (query.shape[2], value.shape[2]) == (256, 130)
    for payload in query, value:
        assert payload.nonzero().tolist() == [[batch, head, token, channel]]
    tile = (2 * batch + head) * 256 * 4 + token // 128 * 512
    along_head = tile + token % 32 * 16 + token % 128 // 32 * 4 + channel // 32
    along_sequence = tile + channel % 32 * 16 + channel // 32 * 4 + token // 32 % 4
    assert query_scales.flatten().nonzero().tolist() == [[along_head]]
    assert value_scales.flatten().nonzero().tolist() == [[along_sequence]]


def test_attention_is_near_pytorchs_on_the_unpacked_operands():
    op, inputs = mxfp8_attention_case((2, 3, 9, 11))
    q, k, v = inputs[-1].float().view(2, -1, 3, 2, 128).permute(2, 0, 3, 1, 4)
    expected = scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten()
    (y,) = definitions.run(op, inputs)
    assert 0.02 < (y.flatten() - expected).norm() / expected.norm() < 0.055


@needs_gpu
@pytest.mark.parametrize("layout", [None, *LAYOUTS])
@pytest.mark.parametrize("tokens", LENGTHS)
def test_pack_is_byte_exact(tokens, layout):
    harness.check(mxfp8_pack_case((2, tokens), 3, layout=layout, device="cuda"), "portable")


@needs_gpu
def test_pack_of_edge_values():
    op, (x,) = with_edge_values(mxfp8_pack_case((1, 224), 3, device="cuda"))
    x[0, 200, 1::128], x[0, 201, 40::128], x[0, 202, 70::128] = torch.inf, -torch.inf, torch.nan
    harness.check((op, [x]), "portable")


@needs_gpu
def test_pack_in_a_graph():
    harness.check_replay(*(mxfp8_pack_case(seed=n, device="cuda") for n in (0, 1)), "portable")


@needs_gpu
@pytest.mark.parametrize("tactic", harness.ATTENTION_TACTICS)
class TestAttention:
    @pytest.mark.parametrize("tokens", [1, 31, 33, 127, 129, 14040])
    def test_token_counts(self, tactic, tokens):
        harness.check(mxfp8_attention_case((2, tokens), 3, device="cuda"), tactic)

    @pytest.mark.parametrize("change", awkward.CHANGES)
    def test_awkward_data(self, tactic, change):
        harness.check(mxfp8_attention_case((1, 5, 11, 13), change=change, device="cuda"), tactic)

    def test_graph_replay(self, tactic):
        harness.check_replay(*(mxfp8_attention_case(seed=n, device="cuda") for n in (0, 1)), tactic)
