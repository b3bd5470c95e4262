import pytest
import torch
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as deepseek
from transformers.models.glm5_next import modeling_glm5_next as glm

from fusion_backend.testing import assert_fuses, record_launches
from tests.support.mhc.spellings import (
    SPELLINGS,
    TOLERANCE,
    block,
    gates,
    mhc_inputs,
    multiply_and_sum,
    product_then_norm,
    sinkhorn,
)
from tests.support.running import assert_gradients

REDUCTIONS = {
    "addcmul",
    "sum",
    "mean",
    "softmax",
    "log_softmax",
    "logsumexp",
    "normalize",
    "matmul",
    "linear",
    "einsum",
    "bmm",
    "mm",
}


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(12)
def test_each_spelling_fuses_whole(name, calls):
    with record_launches() as launched:
        report = assert_fuses(SPELLINGS[name], *mhc_inputs(2, 3), patterns=["mhc_pre"], **TOLERANCE)
    assert [launch.kernel for launch in launched] == report.kernels
    assert not REDUCTIONS.intersection(calls)
    assert not report.misses


@pytest.mark.parametrize(
    "name", ["norm_first", "tokens_flattened", "never_flattened", "collapse_bmm", "by_transposing"]
)
@pytest.mark.parametrize("tokens", [(1, 1), (5, 7)])
@pytest.mark.quick(1)
def test_spellings_fuse_with_one_token_and_with_symbolic_sizes(name, tokens, calls):
    assert_fuses(SPELLINGS[name], *mhc_inputs(*tokens), patterns=["mhc_pre"], dynamic=True, **TOLERANCE)
    assert "softmax" not in calls


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(6)
def test_each_spelling_trains(name, calls):
    inputs = [t.requires_grad_() for t in mhc_inputs(3, dtype=torch.float32)]
    function = SPELLINGS[name]
    if "in_place" in name:  # Eager cannot differentiate these.
        inputs = [t.detach() for t in inputs[:2]] + inputs[2:]
        function = (
            block(logits=lambda x, w: product_then_norm(x, w).add_(1)) if name != "in_place" else function
        )
    assert_gradients(function, *inputs, patterns=["mhc_pre"])


def hyper_connection(family, hidden=32):
    settings = {"hidden_size": hidden, "hc_mult": 4, "hc_sinkhorn_iters": 20}
    if family == "deepseek_v4":
        module = deepseek.DeepseekV4HyperConnection(deepseek.DeepseekV4Config(**settings))
    else:
        module = glm.Glm5NextTextHyperConnection(glm.Glm5NextTextConfig(**settings)).bfloat16()
    for parameter in module.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return module


@pytest.mark.parametrize("family", ["deepseek_v4", "glm5_next"])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.quick(2)
def test_transformers_modules_fuse_unedited(family, dynamic, calls):
    x = mhc_inputs(2, 5)[0]
    with torch.no_grad():
        report = assert_fuses(hyper_connection(family), x, patterns=["mhc_pre"], dynamic=dynamic, **TOLERANCE)
    assert f"modeling_{family}.py:" in report.matches[0].source
    assert not REDUCTIONS.intersection(calls)


def test_the_collapse_may_come_after_other_work(calls):
    def later(x, w, scale, base):
        pre, post, comb = gates(product_then_norm(x, w), scale, base, 4)
        comb = sinkhorn(comb)
        other = torch.cumsum(w, 0)
        other.mul_(2)
        return post, comb, other, multiply_and_sum(pre, x)

    assert_fuses(later, *mhc_inputs(3), patterns=["mhc_pre"], **TOLERANCE)
    assert "sum" not in calls


def _llama_norm(y, gain):
    wide = y.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(y.dtype)


NORMS = {
    "as in Llama": (True, _llama_norm),
    "layer norm": (True, lambda y, gain: torch.nn.functional.layer_norm(y, gain.shape, gain, gain.flip(0))),
    "the mix is used too": (False, lambda y, gain: (y, _llama_norm(y, gain))),
    "over the tokens": (False, lambda y, gain: y / y.float().square().mean(0).sqrt()),
    "of the reversed row": (False, lambda y, gain: y * _llama_norm(y.flip(-1), gain)),
}


@pytest.mark.parametrize("name", NORMS)
@pytest.mark.parametrize("tokens", [1, 24])
@pytest.mark.quick(3)
def test_a_norm_after_the_mix_joins_it(name, tokens, calls):
    joins, norm = NORMS[name]

    def normed(x, w, scale, base, gain):
        post, comb, mixed = block()(x, w, scale, base)
        return post, comb, norm(mixed, gain)

    inputs = *mhc_inputs(tokens, hidden=24), torch.randn(24).bfloat16()
    assert_fuses(normed, *inputs, patterns=["mhc_pre"], **TOLERANCE)
    assert {"mean", "layer_norm"}.isdisjoint(calls) == joins


def test_a_mix_of_streams_that_lie_innermost_stays_with_inductor(calls):
    def pre_step(x, w, scale, base):
        pre, post, comb = gates(product_then_norm(x, w), scale, base, x.shape[-1])
        return post, sinkhorn(comb), (x * pre.unsqueeze(-2)).sum(-1)

    x, *weights = mhc_inputs(3)
    assert_fuses(pre_step, x.mT.contiguous(), *weights, patterns=["mhc_pre"], **TOLERANCE)
    assert [name for name in calls if name in REDUCTIONS] == ["sum"]


def test_separate_matrices_and_scales(calls):
    def separate(x, w_pre, w_post, w_res, alpha, bias):
        flat = torch.nn.functional.rms_norm(x.flatten(1).float(), (128,))
        pre = (flat @ w_pre * alpha).sigmoid()
        mixed = torch.einsum("tn,tnh->th", pre, x.float())
        post = 2 * (flat @ w_post).mul(alpha).tanh()
        return mixed, post, sinkhorn((flat @ w_res).view(-1, 4, 4) * alpha.exp() + torch.diag(bias))

    weights = [torch.randn(128, rows) * 0.1 for rows in (4, 4, 16)]
    assert_fuses(
        separate,
        mhc_inputs(3)[0],
        *weights,
        torch.tensor(0.7),
        torch.randn(4),
        patterns=["mhc_pre"],
        **TOLERANCE,
    )
    assert not REDUCTIONS.intersection(calls)


def test_a_bias_per_token_goes_into_the_hole(calls):
    def biased(x, w, scale, base, bias):
        return block(normalise=lambda logits: sinkhorn(logits + bias))(x, w, scale, base)

    assert_fuses(
        biased, *mhc_inputs(2, 5), torch.randn(5, 4, 4), patterns=["mhc_pre"], dynamic=True, **TOLERANCE
    )
    assert "softmax" not in calls


class StraightThroughSinkhorn(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return sinkhorn(logits)

    @staticmethod
    def backward(ctx, grad):
        return grad * 3


def test_sinkhorn_in_an_autograd_function_fuses_in_inference(calls):
    assert_fuses(
        block(normalise=StraightThroughSinkhorn.apply), *mhc_inputs(3), patterns=["mhc_pre"], **TOLERANCE
    )
    assert not REDUCTIONS.intersection(calls)


def test_an_autograd_function_keeps_its_own_backward(calls):
    inputs = [t.requires_grad_() for t in mhc_inputs(3, dtype=torch.float32)]
    report = assert_gradients(block(normalise=StraightThroughSinkhorn.apply), *inputs, patterns=["mhc_pre"])
    assert "autograd.Function" in report.misses[0].reason
