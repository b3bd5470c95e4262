"""The kinds of fault in `faults.md`."""

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.testing import assert_fuses
from tests.support import projections
from tests.support.projections import ONE, attention_inputs, gated, mlp_inputs, queries_keys_values, rms
from tests.support.running import INTERPRET, assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("left")


def test_constants_and_scalar_arguments_are_the_users(device):
    def block(x, gain, first, second):
        x, nans = rms(x, gain, eps=0.7), second[:, 0] * torch.nan
        return torch.addmm(second[:, 0], x, first.T, alpha=3, beta=0.5), torch.addmm(
            nans, x, second.T, beta=0
        )

    assert_fuses(block, *mlp_inputs(3, device=device), patterns=ONE, atol=1e-5)


def _twice(x, first, second):
    return F.linear(x, first), x @ second


LOOKALIKES = {
    "a norm over tokens": lambda x, g, a, b: _twice(x * x.square().mean(0, keepdim=True).rsqrt(), a, b),
    "another token's norm": lambda x, g, a, b: _twice(x * x.square().mean(-1).rsqrt(), a, b),
    "another tensor's norm": lambda x, g, a, b: _twice(x / b.norm(dim=-1, keepdim=True), a, b),
    "a mean of everything": lambda x, g, a, b: _twice(x * x.square().mean().rsqrt(), a, b),
    "a norm in groups": lambda x, g, a, b: _twice(F.rms_norm(x.view(16, 2, 8), [8]).flatten(1), a, b),
    "a transposed result": lambda x, g, a, b: F.linear(x, a) * F.linear(x, b).T,
    "tokens that mix": lambda x, g, a, b: F.linear(x, a) + F.linear(x, b).roll(1, 0),
    "columns that mix": lambda x, g, a, b: F.linear(x, a).flip(-1) * F.linear(x, b).roll(3, -1),
    "a sum over tokens": lambda x, g, a, b: (F.linear(x, a) * F.linear(x, b)).view(16, 4, 4).sum(0),
    "a sum over heads": lambda x, g, a, b: (F.linear(x, a) * F.linear(x, b)).view(16, 4, 4).sum(1),
    "one token": lambda x, g, a, b: (F.linear(x, a)[-1].exp(), F.linear(x, b)[:, :1] * g),
    "a gather": lambda x, g, a, b: F.linear(x, a)[:, g.argsort()] * F.linear(x, b),
    "positions": lambda x, g, a, b: (
        (F.linear(x, a) * F.linear(x, b)).tril() + torch.arange(16, device=x.device)
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
@pytest.mark.quick(3)
def test_square_shapes_hide_no_mistake(name, device):
    given = mlp_inputs(16, columns=16, width=16, device=device)
    assert_fuses(LOOKALIKES[name], *given, patterns=ONE, atol=1e-5, options={"fusion.disable": ["einsum"]})


@pytest.mark.slow
def test_each_token_count_in_turn(device):
    fused = compiled(gated)
    with fusion_backend.listening.collecting() as report:
        for tokens in (3, 34, 1, 0, 133):
            given = mlp_inputs(tokens, device=device)
            torch.testing.assert_close(fused(*given), gated(*given), atol=1e-4, rtol=1e-4)
    assert [match.pattern for match in report.matches] == ONE * 3


@pytest.mark.parametrize("tokens", [1, 4])
@pytest.mark.quick(1)
def test_float32_is_exact_and_a_norm_comes_first(tokens, device):
    x, identity = torch.full((tokens, 136), 2049.0, device=device), torch.eye(136, device=device)
    assert torch.equal(assert_fuses(lambda x, w: x + F.linear(x, w), x, identity, patterns=ONE).output, 2 * x)
    assert_fuses(lambda x, w: F.linear(rms(x, 1), w), x * 1e14, identity * 1e30, patterns=ONE, rtol=1e-5)


def test_autocast_and_float64(device):
    assert_fuses(torch.autocast(device, torch.bfloat16)(gated), *mlp_inputs(2, device=device), patterns=ONE)
    assert_fuses(gated, *mlp_inputs(2, dtype=torch.float64, device=device), patterns=[], atol=1e-12)


@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.quick(1)
def test_strides_offsets_and_weights_that_change(tokens, device):
    x, gain, first, second = mlp_inputs(tokens, width=146, device=device)
    fused = compiled(gated)
    for start in (0, 1):
        given = (
            x[:, start::2],
            gain[:1].expand(73),
            first[:, start : start + 73],
            second.T.contiguous().T[:, :73],
        )
        torch.testing.assert_close(fused(*given), gated(*given), atol=1e-4, rtol=1e-4)
        first.mul_(2)


def test_nan_and_infinity_stay_in_their_row_and_column(device):
    x, gain, first, second = mlp_inputs(3, device=device)
    x[1, 3], first[2, 7] = torch.nan, torch.inf
    assert_fuses(gated, x, gain, first, second, patterns=ONE, atol=1e-5)


def _overwrites_the_input(x, gain, first, second):
    normed = rms(x, gain)
    gate = F.linear(normed, first)
    x.zero_()
    gain.add_(1)
    return gate * F.linear(normed, second), normed


def _overwrites_a_weight(x, gain, first, second):
    x = rms(x, gain)
    gate = F.linear(x, first)
    first.copy_(second)
    return gate * F.linear(x, first)


def _returns_every_step(x, gain, first, second):
    normed = rms(x, gain)
    gate, up = F.linear(normed, first), F.linear(normed, second)
    return normed, gate, gate[:, :5], gate.sigmoid() * up, up.mul_(2)


def _feeds_itself(x, gain, first, second):
    for _ in range(2):
        x = x + F.linear(rms(x, gain), first[:72]).float().tanh().to(x.dtype)
    return x


def _in_parallel(x, gain, first, second):
    return x + F.linear(x.sin(), first[:72]) + F.linear(x.cos(), second[:72])


@pytest.mark.parametrize(
    ("block", "count"),
    [
        (_overwrites_the_input, 1),
        (_overwrites_a_weight, 2),
        (_returns_every_step, 1),
        (_feeds_itself, 2),
        (_in_parallel, 2),
    ],
)
@pytest.mark.quick(3)
def test_surgery_keeps_values_and_side_effects_and_computes_no_product_twice(block, count, device, calls):
    assert_fuses(block, *mlp_inputs(2, dtype=torch.bfloat16, device=device), patterns=ONE * count)
    assert "linear" not in calls


def _read_first(cache, positions, new):
    cache[:, :, :1] = cache.sum(2, keepdim=True)
    cache.index_copy_(2, positions, new)


def _into_a_copy(cache, positions, new):
    cache.copy_(cache.flip(2).index_copy_(2, positions, new))


def _into_a_view_from_the_end(cache, positions, new):
    cache.transpose(1, 2)[:, positions - 8] = new.transpose(1, 2)


@pytest.mark.parametrize("write", [_read_first, _into_a_copy, _into_a_view_from_the_end])
@pytest.mark.quick(1)
def test_a_write_keeps_its_place_among_the_caches_other_uses(write, device):
    assert_fuses(
        queries_keys_values(write=write), *attention_inputs(2, 2, device=device), patterns=ONE, atol=1e-5
    )


def test_a_cache_that_the_kernel_reads_is_written_afterwards(device, calls):
    def block(x, gain, first, cache, positions):
        mirrored = cache.flip(-1) * 2
        return cache.index_copy_(0, positions, F.linear(rms(x, gain), first) + mirrored[:1]) + 1

    x, gain, first, _ = mlp_inputs(1, device=device)
    given = (
        x,
        gain,
        first,
        torch.randn(4, 136, device=device),
        torch.zeros(1, dtype=torch.int64, device=device),
    )
    assert_fuses(block, *given, patterns=ONE, atol=1e-5)
    assert "index_copy_" in calls


def test_a_write_does_not_pass_another_groups_norm_of_the_cache(device):
    def block(x, gain, first, second, cache, positions):
        old, new = rms(cache[:1], gain), F.linear(rms(x, gain), first[:72])
        result = F.linear(old, second)
        cache.index_copy_(0, positions, new)
        return result

    state = torch.randn(4, 72, device=device), torch.zeros(1, dtype=torch.int64, device=device)
    assert_fuses(block, *mlp_inputs(1, device=device), *state, patterns=ONE * 2, atol=1e-5)


def test_keys_and_values_in_one_tensor(device):
    def block(x, gain, weight, bias, cos, sin, both, length):
        return queries_keys_values()(x, gain, weight, bias, cos, sin, both[:, :, :8], both[:, :, 1:], length)

    *others, keys, values, length = attention_inputs(1, 2, device=device)
    assert_fuses(block, *others, torch.cat([keys, values[:, :, :1]], 2), length, patterns=ONE, atol=1e-5)


@pytest.mark.parametrize(
    ("write", "length"), [(projections.by_index_copy, -1), (projections.by_assignment, 8)]
)
def test_a_write_past_the_cache_is_an_error(write, length):
    with pytest.raises((AssertionError, RuntimeError), match="index out of bounds"):
        compiled(queries_keys_values(write=write))(*attention_inputs(length=length))


def test_a_graph_that_trains_is_left_to_inductor_and_one_under_no_grad_is_not(device):
    given = attention_inputs(device=device)
    for weight in given[1:4]:
        weight.requires_grad_()
    assert_fuses(torch.no_grad(queries_keys_values()), *given, patterns=ONE, atol=1e-5)
    x, gain, first, second = mlp_inputs(2, device=device)
    assert_gradients(gated, x, gain, first, second.requires_grad_(), patterns=[])


@pytest.mark.slow
def test_verify_compares_the_keys_too(device):
    options = INTERPRET | {"fusion.verify": True}
    assert_fuses(
        queries_keys_values(), *attention_inputs(device=device), patterns=ONE, atol=1e-5, options=options
    )


def test_the_users_names_stay_out_of_the_kernel(device):
    def block(tl, program, run, token):
        return gated(tl, program, run, token)

    assert_fuses(block, *mlp_inputs(1, device=device), patterns=ONE, atol=1e-5)
