"""Attention in float32 at the ends of its range, forward and backward."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from fusion_backend.testing import assert_accurate, compile_kernels, in_float64
from tests.support.attention.caches import TOLERANCE
from tests.support.formats import attention_over
from tests.support.ranges import fused, with_gradients
from tests.support.running import left_to_inductor

pytestmark = pytest.mark.usefixtures("left")
LARGEST = torch.finfo(torch.float32).max


def attend(q, k, v):
    scores = (q @ k.float().mT).clamp(-30, 30)
    return scores.softmax(-1) @ v.float()


def inputs(queries, device):
    return [torch.randn(1, 2, count, 16, device=device) / 2 for count in (queries, 40, 40)]


def assert_columns_accurate(found, expected, exact):
    """Each channel by itself, so that a large one hides no other's error."""
    for tensors in zip(*(t.unbind(-1) for t in (found, expected, exact)), strict=True):
        assert_accurate(*tensors, atol=1e-6 * tensors[2].nan_to_num(0, 0, 0).abs().max().item() + 3e-45)


@pytest.mark.parametrize("queries", [40, 1])
def test_values_at_both_ends(queries, device):
    q, k, v = inputs(queries, device)
    v[..., 3, 0], v[..., 5, 1], v[..., 7, 2], v[..., 9, 3] = LARGEST, -LARGEST, torch.inf, torch.nan
    v[..., 4] *= 1e-40
    v[..., 5] *= 1e-36
    found = fused(attend, ["attention"])(q, k, v)
    assert_columns_accurate(found, attend(q, k, v), in_float64(attend, q, k, v))


@pytest.mark.parametrize("cache", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize(("left", "right"), [(1e-38, 1e38), (1e38, 1e-38), (1e17, 1e17)])
@pytest.mark.quick(3)
def test_queries_and_keys_at_both_ends(left, right, queries, cache, device):
    q, k, v = inputs(queries, device)
    q, k, v = q * left, (k * right).to(cache), v.to(cache)
    q[..., 0] = LARGEST if left > 1e30 else q[..., 0]
    found = fused(attend, ["attention"])(q, k, v)
    assert_accurate(found, attend(q, k, v), in_float64(attend, q, k, v), atol=1e-6)


@pytest.mark.parametrize(
    ("queries", "keys", "values", "upstream"),
    [(1, 1, 1e37, 1e-38), (1, 1, 1e-38, 1e36), (1e36, 1e-36, 1, 1), (1e-36, 1e36, 1, 1)],
)
@pytest.mark.quick(1)
def test_the_gradients(queries, keys, values, upstream, device):
    args = [tensor * size for tensor, size in zip(inputs(40, device), (queries, keys, values), strict=True)]
    eager = with_gradients(attend, upstream)
    found = with_gradients(fused(attend, ["attention"]), upstream)(*args)
    for tensors in zip(found, eager(*args), in_float64(eager, *args), strict=True):
        assert tensors[1].isfinite().all()
        assert_accurate(*tensors, atol=2e-6 * tensors[2].abs().max().item())


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("int8", 1),
        ("two_in_a_byte", 1),
        *((name, at) for name in ("with_offsets", "with_zero_points") for at in (1, 2)),
    ],
)
@pytest.mark.parametrize("infinity", [torch.inf, -torch.inf])
@pytest.mark.quick(3)
def test_an_infinite_scale_or_offset_of_a_key_does_not_hide_its_token(name, part, infinity, device):
    function, q, keys, values, used = tree_map_only(
        torch.Tensor, lambda t: t.to(device), attention_over(name, heads=(16, 2))
    )
    keys = [keys[0], *(own.float() for own in keys[1:])]
    keys[part][1, 0, 3] = infinity
    expected = function(q.cpu(), *tree_map_only(torch.Tensor, torch.Tensor.cpu, (keys, values, used)))
    assert expected[1, :8].isnan().all()
    found = fused(function, ["quantized_attention"])(q, keys, values, used)
    assert torch.equal(found.isnan().cpu(), expected.isnan())


@pytest.mark.parametrize(
    "name", ["with_offsets", "nvfp4", "in_groups_with_offsets", "halves_of_each_group", "two_in_a_byte"]
)
@pytest.mark.quick(2)
def test_an_infinite_last_scale_in_a_packed_cache(name, device):
    function, q, keys, values, used = tree_map_only(
        torch.Tensor, lambda t: t.to(device), attention_over(name)
    )
    values = [values[0], values[1].float(), *values[2:]]
    values[1][0, 0, used[0] - 1, -1] = torch.inf
    args = q, keys, values, used
    expected = function(*args)
    assert expected.isinf().any()
    found = fused(function, ["quantized_attention"])(*args)
    assert_accurate(found, expected, in_float64(function, *args), **TOLERANCE)


@pytest.mark.parametrize("cache", [torch.float16, torch.bfloat16])
def test_infinities_in_a_cache_that_is_upcast(cache, device):
    q, k, v = inputs(1, device)
    k[..., 3, 0], v[..., 5, :8], v[..., 6, 8:12] = -torch.inf, torch.inf, -torch.inf
    k, v = k.to(cache), v.to(cache)
    found = fused(attend, ["attention"])(q, k, v)
    assert_columns_accurate(found, attend(q, k, v), in_float64(attend, q, k, v))


def test_an_overflow_changes_no_bit_of_another_query(device):
    q, k, v = inputs(40, device)
    run = fused(attend, ["attention"], {"fusion.batch_invariant": True})
    before = run(q, k, v)
    q[..., 7, :] *= 1e37
    assert torch.equal(run(q, k, v)[..., :7, :], before[..., :7, :])


@pytest.mark.parametrize(
    ("size", "trains"), [(128, False), *(pytest.param(n, True, marks=pytest.mark.slow) for n in (64, 128))]
)
def test_float32_fits_blackwells_tensor_memory(size, trains):
    compiled = torch.compile(attend, backend="fusion", options={"fusion.interpret": True})
    args = [torch.zeros(1, 2, 256, size, requires_grad=trains) for _ in "qkv"]
    with left_to_inductor(run_eagerly=True):
        binaries = compile_kernels(with_gradients(compiled, 1) if trains else compiled, *args, capability=100)
    assert "attention_tiled" in [binary.kernel.name for binary in binaries]
