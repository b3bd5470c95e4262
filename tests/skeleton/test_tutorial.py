"""The family that the manual's tutorial builds."""

import re
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.testing import assert_batch_invariant, assert_fuses, assert_snapshot, compile_kernels
from tests.support.running import INTERPRET, assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("calls")


@pytest.fixture(scope="module", autouse=True)
def tutorial(tmp_path_factory):
    page = (Path(__file__).parents[2] / "docs/skeletons.md").read_text()
    script = tmp_path_factory.mktemp("tutorial") / "router.py"
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    script.write_text("\n".join(block for block in blocks if 'unregister_pattern("router")' not in block))
    runpy.run_path(str(script))
    yield
    fusion_backend.unregister_pattern("router")


def inputs(*tokens, experts=256, dtype=torch.float32):
    x, gain = torch.randn(*tokens, 40), torch.rand(40) + 0.5
    return [t.to(dtype) for t in (x, gain, torch.randn(experts, 40) / 8, torch.rand(experts))]


def route(x, gain, weight, bias):
    return (F.linear(F.rms_norm(x, gain.shape, gain, 1e-6), weight) + bias).softmax(-1)


def norm_last(x, gain, weight, bias):
    logits = x.float() @ weight.float().T / x.float().norm(dim=-1, keepdim=True)
    scores = F.softplus(logits).sqrt()
    return scores.to(x.dtype), (scores + bias).unflatten(-1, (2, -1)).amax(-1)


def test_its_kernel():
    report = assert_fuses(route, *inputs(2, 3), patterns=["router"], atol=1e-6)
    assert_snapshot(report.kernels, "router")
    assert not compile_kernels(compiled(route), *inputs(2, 3))[0].spilled_bytes


@pytest.mark.parametrize(("tokens", "experts"), [((), 256), ((3,), 6)])
def test_another_router(tokens, experts):
    assert_fuses(
        norm_last, *inputs(*tokens, experts=experts, dtype=torch.bfloat16), patterns=["router"], atol=1e-6
    )


def test_one_graph_serves_any_token_count(calls):
    fused = compiled(route, dynamic=True)
    for given in (inputs(2, 3), inputs(5, 2)):
        torch.testing.assert_close(fused(*given), route(*given))
    assert calls.count("router") == 1


def test_it_trains():
    assert_gradients(route, *(t.requires_grad_() for t in inputs(3)), patterns=["router"])


@pytest.mark.filterwarnings("error:.*not batch invariant")
def test_it_is_batch_invariant(calls):
    options = INTERPRET | {"fusion.batch_invariant": True}
    fused = torch.compile(route, backend=fusion_backend.backend, options=options)
    assert_batch_invariant(fused, *inputs(2), sizes=(3,), batched=[0])
    assert calls.count("router") == 2


def test_a_gain_for_each_token_is_a_near_miss():
    def modulated(x, gain, weight):
        return F.linear(F.rms_norm(x, (40,)) * gain, weight).sigmoid()

    x, _, weight, _ = inputs(3)
    [miss] = assert_fuses(modulated, x, torch.rand(3, 40), weight, patterns=["projection"], atol=1e-6).misses
    assert (
        "varies with token and column, and no part of `Σ weight[expert, column] * x[token, column]`"
        in miss.reason
    )
    assert miss.source.endswith(f"test_tutorial.py:{modulated.__code__.co_firstlineno + 1}")


def test_products_that_are_too_wide_together_are_a_miss():
    def two(x, gain, weight, bias):
        return route(x, gain, weight, bias), route(x, gain, weight.flip(0), bias)

    [miss] = assert_fuses(two, *inputs(3), patterns=["projection"] * 2, atol=1e-6).misses
    assert "512 wide together" in miss.reason
