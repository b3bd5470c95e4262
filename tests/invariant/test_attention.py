"""SDPA under `fusion.batch_invariant`: on the GPU if there is one, else in the interpreter."""

import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from fusion_backend.lowerings.attention.sdpa import attention
from fusion_backend.testing import assert_batch_invariant, assert_fuses, record_launches
from tests.support.attention.blocks import BLOCKS
from tests.support.invariant.models import INVARIANT, compiled
from tests.support.running import assert_gradients

pytestmark = pytest.mark.usefixtures("left")


def operands(device, queries=3, tokens=70, depth=16, channels=None, dtype=torch.float32, heads=(4, 4)):
    shapes = [(heads[0], queries, depth), (heads[1], tokens, depth), (heads[1], tokens, channels or depth)]
    return [torch.randn(2, *shape, device=device, dtype=dtype) for shape in shapes]


def check(function, *args, by_pattern=True, **kwargs):
    """float32 sums of this length leave a few roundings of room. Without the pattern, SDPA gets a substitute."""
    options = INVARIANT | {"fusion.disable": [] if by_pattern else ["attention"]}
    report = assert_fuses(
        function, *args, patterns=["attention"] * by_pattern, options=options, atol=2e-6, **kwargs
    )
    assert not report.misses
    return {kernel.name.removeprefix("attention_"): kernel.source for kernel in report.kernels}


def repeated(t, times):
    b, h, s, d = t.shape
    return t[:, :, None].expand(b, h, times, s, d).reshape(b, h * times, s, d)


@pytest.mark.parametrize(("queries", "kernels"), [(1, {"tiled", "tiled_merge"}), (70, {"tiled"})])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.quick(4)
def test_prefill_and_decode(queries, kernels, dtype, causal, device):
    args = operands(device, queries, 270, dtype=dtype, heads=(2, 1))
    assert set(check(lambda *a: sdpa(*a, is_causal=causal, scale=0.3, enable_gqa=True), *args)) == kernels


@pytest.mark.parametrize(("depth", "channels"), [(96, 96), (8, 200), (256, 32), (300, 20), (576, 576)])
def test_odd_head_sizes(depth, channels, device):
    assert check(sdpa, *operands(device, 2, 20, depth, channels, torch.float16, heads=(1, 1)))


@pytest.mark.parametrize("shape", [(3, 70), (2, 1, 1, 70), (1, 4, 3, 70), (2, 1, 3, 1)])
@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.quick(2)
def test_masks_broadcast_and_a_masked_row_is_zero(shape, additive, device):
    mask = torch.rand(shape, device=device) > 0.4
    mask.view(-1, shape[-1])[0] = False
    if additive:
        mask = torch.where(mask, torch.randn(shape, device=device), -math.inf)
    with sdpa_kernel(SDPBackend.MATH):  # Eager's fused kernel refuses a mask that broadcasts over the tokens.
        assert "tiled" in check(sdpa, *operands(device), mask, by_pattern=additive == (len(shape) == 4))


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: sdpa(q[0, 0], k[0, 0], v[0, 0]),
        lambda q, k, v: sdpa(q[0], k[0], v[0]),
        lambda q, k, v: sdpa(*(t.unflatten(1, (2, 2)) for t in (q, k, v))),
        lambda q, k, v: sdpa(q, k[:1, :1], v[:1, :1]),
        lambda q, k, v: sdpa(q[:, :, 1:], k[:, :, 1::2], v.mT.contiguous().mT[:, :, :35]),
        lambda q, k, v: sdpa(q, k[:, :2].repeat(1, 2, 1, 1), v[:, :2].repeat(1, 2, 1, 1)),
    ],
    ids=["2d", "3d", "5d", "broadcast", "strided", "heads_tiled"],
)
@pytest.mark.parametrize("by_pattern", [True, False])
@pytest.mark.quick(4)
def test_ranks_and_layouts(function, by_pattern, device):
    assert "tiled" in check(function, *operands(device), by_pattern=by_pattern)


@pytest.mark.parametrize("repeat", [repeated, lambda t, times: t.repeat_interleave(times, 1)])
@pytest.mark.parametrize("shared", [1, 2])
def test_repeated_heads_are_read_in_place(repeat, shared, device):
    def block(q, k, v):
        return sdpa(q, repeat(k, 4 // shared), value=repeat(v, 4 // shared))

    assert f"row < {3 * 4 // shared}" in check(block, *operands(device, heads=(4, shared)))["tiled"]


def test_heads_overwritten_after_they_were_repeated(device):
    def block(q, k, v):
        keys, values = repeated(k, 2), repeated(v, 2)
        k.zero_()
        return sdpa(q, keys, values)

    assert "tiled" in check(block, *operands(device, heads=(4, 2)))


def test_symbolic_sizes(device):
    mask = torch.rand(2, 1, 3, 70, device=device) > 0.3
    assert "tiled" in check(sdpa, *operands(device), mask, dynamic=True)


@pytest.mark.parametrize("by_pattern", [True, False])
@pytest.mark.quick(1)
def test_gradients_reach_the_operands_and_a_bias(by_pattern, device):
    def block(q, k, v, bias):
        return sdpa(q, repeated(k, 2), repeated(v, 2), bias)

    args = [t.requires_grad_() for t in (*operands(device, heads=(4, 2)), torch.randn(3, 70, device=device))]
    options = INVARIANT | {"fusion.disable": [] if by_pattern else ["attention"]}
    assert assert_gradients(block, *args, patterns=["attention"] * by_pattern, options=options).kernels


@pytest.mark.parametrize(("dtype", "depth"), [(torch.float32, 16), (torch.bfloat16, 128)])
@pytest.mark.quick(1)
def test_a_token_has_the_same_bits_from_prefill_and_decode(dtype, depth, device):
    length = 530 if dtype == torch.bfloat16 or device == "cuda" else 270
    q, k, v = (t[:1] for t in operands(device, length, 600, depth, dtype=dtype, heads=(1, 1)))
    prefill = attention(q, k[:, :, :length], v[:, :, :length], None, True, 0.2)
    for at in (0, 255, 256, length - 1):
        query, mask = q[:, :, at : at + 1], (torch.arange(600, device=device) <= at).view(1, 1, 1, -1)
        finite = torch.where(mask, 0.0, torch.finfo(dtype).min).to(dtype)
        with record_launches() as launched:
            steps = [attention(query, k, v, given, False, 0.2) for given in (mask, finite)]
        steps.append(attention(query, k[:, :, : at + 1], v[:, :, : at + 1], None, False, 0.2))
        assert launched[-1].kernel.name == "attention_tiled_merge"
        assert all(torch.equal(step[:, :, 0], prefill[:, :, at]) for step in steps)


def test_a_negative_scale(device):
    q, k, v = operands(device, 20, 20)
    assert check(
        lambda *a: sdpa(*a, torch.ones(20, 20, dtype=torch.bool, device=device).tril(), scale=-0.3), q, k, v
    )
    expected = (q @ k.mT * -0.3).masked_fill(
        torch.ones(20, 20, device=device).tril() == 0, -math.inf
    ).softmax(-1) @ v
    torch.testing.assert_close(attention(q, k, v, None, True, -0.3), expected)


@pytest.mark.parametrize("name", ["sinks_joined_on", "soft_cap"])
def test_spelt_out_attention_decodes_as_it_prefills(name, device):
    """The second cache has dropped what the window no longer sees."""
    function, prepare = BLOCKS[name]
    q, k, v, *rest = prepare(*(t[:1] for t in operands(device, 70, 300, dtype=torch.bfloat16, heads=(2, 1))))
    run = compiled(function, device, dynamic=False)
    prefill = run(q, k, v, *rest)
    last = prefill[:, -1:] if name == "sinks_joined_on" else prefill[:, :, -1:]
    for start in (0, 267)[: 1 + (name == "sinks_joined_on")]:
        assert torch.equal(run(q[:, :, -1:], k[:, :, start:], v[:, :, start:], *rest), last)


def test_padding_and_packing_change_no_bit(device):
    q, k, v = (t[:1] for t in operands(device, 150, 150, heads=(2, 1)))
    alone = attention(*(t[:, :, 37:] for t in (q, k, v)), None, True, 0.2)
    is_second = torch.arange(150, device=device) >= 37
    for allowed in (is_second.expand(150, -1), is_second == is_second[:, None]):
        finite = torch.where(allowed.tril(), 0.0, torch.finfo(q.dtype).min)
        for mask in (allowed.tril(), finite):
            assert torch.equal(attention(q, k, v, mask[None, None], False, 0.2)[:, :, 37:], alone)


def test_neighbours_of_other_lengths_change_no_bit(device):
    mask = (torch.arange(300, device=device) < torch.tensor([[100], [290]], device=device)).view(2, 1, 1, -1)
    args = operands(device, 1, 300, heads=(2, 1))
    assert_batch_invariant(lambda *a: attention(*a, False, 0.2), *args, mask, sizes=[3])
