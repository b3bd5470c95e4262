"""`ops.attention`: its kernels run in the interpreter here, or on the GPU if there is one."""

import pytest
import torch

from fusion_backend import ops
from fusion_backend.lowerings.attention.functions import attention_reference
from fusion_backend.testing import assert_snapshot, compile_kernels, interpret, record_launches
from tests.support.attention.caches import assert_attends, decode_inputs, poisoned


@pytest.fixture(autouse=True)
def kernels_run():
    with interpret():
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_nothing_past_the_length_reaches_the_result(dtype, device):
    inputs = poisoned(decode_inputs((0, 1, 7, 129), 129, dtype=dtype, device=device))
    with record_launches() as launched:
        out = ops.attention(*inputs, 2)
    assert [launch.kernel.name for launch in launched] == ["attention_split", "attention_merge"]
    assert_attends(out, *inputs)
    assert not out[0].any()


def test_more_parts_than_tokens(device):
    inputs = poisoned(decode_inputs((0, 1), 5, heads=(1, 1), device=device))
    assert_attends(ops.attention(*inputs, 128), *inputs)


@pytest.mark.parametrize(("heads", "size"), [((3, 3), 96), ((16, 1), 64), ((3, 1), 256), ((20, 1), 7)])
def test_any_group_and_head_size(heads, size, device):
    inputs = decode_inputs((67,), 70, heads, size, device=device)
    assert_attends(ops.attention(*inputs, 3, scale=0.07), *inputs, scale=0.07)


def test_few_tokens_of_a_wide_head_keep_their_weights_in_float16(device):
    inputs = decode_inputs((7, 3, 5, 4), 8, (4, 1), 512, device=device)
    assert_attends(ops.attention(*inputs, 1), *inputs)


def test_float8(device):
    q, k, v, *rest = decode_inputs(codes=torch.float8_e4m3fn, device=device)
    k.view(torch.int8)[1, 7:] = v.view(torch.int8)[1, 7:] = -1  # NaN
    assert_attends(ops.attention(q, k, v, *rest), q, k, v, *rest)


def test_every_code_is_converted_exactly(device):
    q, k, v, ks, vs, used = decode_inputs((1,), 1, (1, 1), 256, torch.float16, device=device)
    v[0, 0, 0], vs[:] = torch.arange(-128, 128), 1
    assert torch.equal(ops.attention(q, k, v, ks, vs, used)[0, 0], v[0, 0, 0].half())


@pytest.mark.parametrize("unit", [1e-20, 1e20])
def test_scales_far_outside_float16(unit, device):
    q, k, v, ks, vs, used = decode_inputs(device=device)
    inputs = [q / unit, k, v, ks * unit, vs * unit, used]
    assert_attends(ops.attention(*inputs, 1), *inputs, unit=unit)


def test_non_finite_data_within_the_length_reaches_the_result(device):
    _, _, v, ks, vs, _ = inputs = decode_inputs(device=device)
    ks[0, 69, 0], vs[1, 2, 1], v[1, 2, 1] = torch.nan, torch.inf, -3
    out = ops.attention(*inputs)
    assert out[0, :2].isnan().all()
    assert out[1, 2:].isneginf().all()
    assert torch.cat([out[0, 2:], out[1, :2]]).isfinite().all()


def test_a_query_keeps_its_small_elements_beside_a_huge_one(device):
    q, k, *rest = decode_inputs(dtype=torch.float32, device=device)
    q[..., 0], k[..., 0] = 1000, 0
    exact = attention_reference(q.double(), k, *rest, q.shape[-1] ** -0.5)
    torch.testing.assert_close(ops.attention(q, k, *rest).double(), exact, rtol=0, atol=2e-5)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf])
def test_a_non_finite_query_spoils_only_its_own_head(bad, device):
    inputs = decode_inputs(device=device)
    inputs[0][0, 1, 3] = bad
    spoiled = ops.attention(*inputs).isnan()
    assert spoiled[0, 1].all()
    assert spoiled.sum() == spoiled.shape[-1]


def test_lengths_are_clamped(device):
    *tensors, used = decode_inputs((-5, 2**31 - 1), device=device)
    assert torch.equal(ops.attention(*tensors, used), ops.attention(*tensors, used.clamp(0, 80)))


@pytest.mark.parametrize(("lengths", "capacity"), [((), 8), ((0, 3), 0)])
def test_empty_tensors(lengths, capacity, device):
    inputs = decode_inputs(lengths, capacity, device=device)
    assert torch.equal(ops.attention(*inputs), torch.zeros_like(inputs[0]))


def _offset(tensor):
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize(
    "view",
    [
        _offset,
        lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
        lambda t: t.mT.contiguous().mT,
        lambda t: torch.cat([t, t], 1)[:, : t.shape[1]],
        lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1],
        lambda t: t[:1].expand_as(t),
    ],
    ids=["odd byte", "heads first", "transposed", "sliced", "odd stride", "stride 0"],
)
@pytest.mark.quick(3)
def test_any_view_gives_the_same_values(view, device):
    *tensors, used = decode_inputs(device=device)
    ops.attention(*tensors, used)  # The view comes on the second call.
    views = [view(tensor) for tensor in tensors]
    assert_attends(ops.attention(*views, used), *views, used)


def test_bits_depend_on_neither_batch_nor_capacity(device):
    inputs = decode_inputs((9, 200, 150), 300, dtype=torch.float32, device=device)
    alone = [inputs[0][2:], *(t[2:, :150].contiguous() for t in inputs[1:5]), inputs[5][2:]]
    assert torch.equal(ops.attention(*inputs, 2)[2:], ops.attention(*alone, 2))


def test_a_large_batch_has_few_parts_and_a_merge_to_match(device):
    inputs = decode_inputs((3,) * 63, 3, (1, 1), device=device)
    with record_launches() as launched:
        assert_attends(ops.attention(*inputs), *inputs)
    assert "part = tl.arange(0, 16)" in launched[1].kernel.source


def test_a_growing_cache_needs_one_kernel(device):
    with record_launches(run=False) as launched:
        for capacity in (2, 16, 17, 5000):
            ops.attention(*decode_inputs(capacity=capacity, device=device))
    kernels = {launch.kernel for launch in launched}
    assert len(kernels) == 2
    assert all("do_not_specialize" in kernel.source for kernel in kernels)


def test_the_query_has_a_gradient(device):
    q, *cache = poisoned(decode_inputs((70, 0), dtype=torch.float32, device=device))
    ours, exact = q.clone().requires_grad_(), q.double().requires_grad_()
    ops.attention(ours, *cache).square().sum().backward()
    attention_reference(exact, *cache, 32**-0.5).square().sum().backward()
    torch.testing.assert_close(ours.grad.double(), exact.grad, atol=1e-5, rtol=1e-4)


def test_it_compiles_without_a_graph_break(device):
    compiled = torch.compile(ops.attention, backend="fusion", fullgraph=True, dynamic=True)
    for lengths in ((70, 7), (1, 2, 3)):
        inputs = decode_inputs(lengths, device=device)
        assert torch.equal(compiled(*inputs, 2), ops.attention(*inputs, 2))


@pytest.mark.parametrize(
    ("at", "change", "error", "text"),
    [
        (3, torch.Tensor.half, RuntimeError, "scales"),
        (4, lambda t: t[..., None], RuntimeError, "scales"),
        (1, torch.Tensor.bfloat16, RuntimeError, "KV dtype"),
        (2, lambda t: t.to(torch.float8_e5m2), RuntimeError, "KV dtype"),
        (2, lambda t: t[:, 1:], ValueError, "v must have the shape"),
        (0, lambda t: t[:, 1:], ValueError, "multiple of the cache's 2"),
        (0, lambda t: t[:, None], ValueError, r"q must be \[B, Hq, D\]"),
        (0, torch.Tensor.double, TypeError, "q must be bfloat16"),
        (5, torch.Tensor.float, TypeError, "used must be int32"),
        (5, torch.Tensor.tolist, TypeError, "used must be a tensor"),
        (5, lambda t: t.to("meta"), ValueError, "used is on meta"),
        (6, lambda parts: 0, ValueError, "parts must be at least 1"),
    ],
)
def test_bad_arguments_are_named(at, change, error, text):
    arguments = [*decode_inputs(), 16]
    arguments[at] = change(arguments[at])
    with pytest.raises(error, match=text):
        ops.attention(*arguments)


def test_snapshot():
    with record_launches(run=False) as launched:
        ops.attention(*decode_inputs(heads=(16, 8), size=128), 16)
    assert_snapshot([launch.kernel for launch in launched], "op")


@pytest.mark.parametrize("capability", [80, 89, 90, 100])
@pytest.mark.quick(2)
def test_it_compiles_for_each_gpu_with_pipelined_loads(capability):
    split, _ = compile_kernels(ops.attention, *decode_inputs(heads=(16, 8), size=128), capability=capability)
    assert "mma.sync" in split.ptx
    assert "ld.global.b8" not in split.ptx
    assert "cp.async.cg" in split.ptx
    if capability == 90:  # the GPU that the tiles are tuned for
        assert split.spilled_bytes == 0
        assert 3 * 32 * split.registers > 16384, "a third program fits on a scheduler"


@pytest.mark.slow
def test_the_largest_tile_fits_a_gpu_with_little_shared_memory():
    inputs = decode_inputs(heads=(40, 1), size=256, dtype=torch.float32)
    split, _ = compile_kernels(ops.attention, *inputs, capability=89)
    assert split.kernel.num_warps == 4
    assert split.shared_memory <= 99 * 1024


def test_offsets_past_two_to_the_31(device):
    """Only the first tokens of each sequence are touched, so the memory is never committed."""
    q, k, _, ks, vs, used = decode_inputs((5, 5, 5), 5, device=device)
    far = torch.empty(2**31 + k[0].numel(), dtype=torch.int8, device=device)
    far = far.as_strided(k.shape, (2**30, *k.stride()[1:])).copy_(k)
    assert torch.equal(ops.attention(q, far, far, ks, vs, used), ops.attention(q, k, k, ks, vs, used))
