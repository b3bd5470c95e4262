"""A decode step fuses with no decorator."""

import re

import pytest
import torch

import fusion_backend
from fusion_backend.testing import assert_fuses, record_launches
from tests.support.recurrence.layers import inductors_modules
from tests.support.recurrence.spellings import qwen, tensors
from tests.support.recurrence.steps import DELTA, STEPS, step
from tests.support.running import INTERPRET, assert_gradients, compiled

# The kernel may take these, but must leave what differs to a hole.
NEAR = {
    "a coefficient": lambda *args: step(*args, predicted=lambda state, k: (state * k * 0.9).sum(-2)),
    "the other axis": lambda *args: step(*args, predicted=lambda state, k: (state.mT * k).sum(-2)),
    "a mean": lambda *args: step(*args, predicted=lambda state, k: (state * k).mean(-2)),
    "no decay in the prediction": lambda *args: step(*args, predicted=lambda _, k: (args[-1] * k).sum(-2)),
    "a detached prediction": lambda *args: step(
        *args, predicted=lambda state, k: (state.detach() * k).sum(-2)
    ),
}


def arguments(names, device, **sizes):
    return [x.detach() for x in tensors(names, length=1, device=device, **sizes)]


@pytest.mark.quick(3)
@pytest.mark.parametrize("sizes", [{}, {"batch": 1, "values": 16}], ids=["batch", "square"])
@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_one_kernel(name, sizes, device, layers, calls):
    function, names = STEPS[name]
    args = arguments(names, device, **sizes)
    with record_launches() as launched:
        assert_fuses(function, *args, patterns=["recurrence"], rtol=1e-5, atol=1e-5)
    assert {launch.kernel.name for launch in launched} == {"recurrence_steps"}
    assert [layer.delta_rule for layer in layers] == ["beta" in names]


def assert_fuses_with(outer_product, device):
    def function(q, k, v, state):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        state = 0.9 * state + outer_product(k, v)
        return q @ state, state

    assert_fuses(function, *arguments("q k v state", device), patterns=["recurrence"], rtol=1e-5, atol=1e-5)


TRANSPOSES = {
    "mT": lambda x: x.mT,
    "mH": lambda x: x.mH,
    "adjoint": lambda x: x.adjoint(),
    "transpose": lambda x: x.transpose(-1, -2),
    "swapaxes": lambda x: x.swapaxes(-1, -2),
    "swapdims": lambda x: x.swapdims(-1, -2),
    "movedim": lambda x: x.movedim(-1, -2),
    "moveaxis": lambda x: x.moveaxis(-1, -2),
}


@pytest.mark.parametrize("name", TRANSPOSES)
def test_a_step_fuses_however_it_transposes(name, device, left):
    transposed = TRANSPOSES[name]
    assert_fuses_with(lambda k, v: transposed(transposed(v) @ k), device)


MOVES = {
    "type": lambda x: x.type(torch.float32),
    "type_as": lambda x: x.type_as(x),
    "bfloat16": lambda x: x.bfloat16(),
    "half": lambda x: x.half(),
    "broadcast_to": lambda x: x.broadcast_to(x.shape),
    "narrow": lambda x: x.narrow(0, 0, x.shape[0]),
    "tile": lambda x: x.tile(1, 1, 1, 1),
    "ravel": lambda x: x.ravel().view(x.shape),
    "cat": lambda x: torch.cat([x]),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_step_fuses_through_any_view_copy_or_cast(name, device, left):
    assert_fuses_with(lambda k, v: MOVES[name](k.mT @ v), device)


@pytest.mark.quick(2)
@pytest.mark.parametrize("name", ["the delta rule", *NEAR])
def test_a_step_has_eagers_gradients_whatever_it_predicts(name, device, left):
    assert_gradients(
        NEAR.get(name, step), *tensors(DELTA, length=1, values=16, device=device), patterns=["recurrence"]
    )


@pytest.mark.parametrize(
    "kept",
    [torch.tanh, lambda g: (g * torch.arange(8, device=g.device)).exp()],
    ids=["any sign", "by value channel"],
)
def test_another_decay_is_a_miss(kept, device, left):
    report = assert_fuses(
        lambda *args: step(*args, kept=kept), *arguments(DELTA, device), patterns=[], atol=1e-5
    )
    assert ["exp(g)" in miss.reason for miss in report.misses if miss.pattern == "recurrence"] == [True]


UPDATES = {
    "a projection": lambda x, w: torch.einsum("btr,rc->btc", x, w),
    "with dropout": lambda x, w: torch.dropout(torch.einsum("btr,rc->btc", x, w), 0.1, False),
    "of rank one": lambda x, w: x[..., :1] * w[0],
}


@pytest.mark.parametrize("name", UPDATES)
def test_a_contraction_after_a_residual_is_no_step(name, calls):
    def function(residual, x, w, z):
        return torch.einsum("bmk,bnk->mn", residual + UPDATES[name](x, w), z)

    args = [torch.randn(size) for size in [(3, 20, 16), (3, 20, 8), (8, 16), (3, 24, 16)]]
    report = fusion_backend.explain(function, options=INTERPRET)(*args)
    assert "einsum" in [match.pattern for match in report.matches]
    assert ("recurrence" in [miss.pattern for miss in report.misses]) == (name == "of rank one")
    torch.testing.assert_close(report.output, function(*args), atol=1e-4, rtol=1e-5)


def test_one_dynamic_graph_serves_every_batch(device, left):
    function = compiled(step, dynamic=True)
    with fusion_backend.listening.collecting() as report:
        function(*arguments(DELTA, device, batch=3))
    assert [match.pattern for match in report.matches] == ["recurrence"]
    with torch.compiler.set_stance("fail_on_recompile"):
        args = arguments(DELTA, device, batch=5)
        torch.testing.assert_close(function(*args), step(*args))


def cached(function):
    def run(*args):
        out, new = function(*args, True, True)
        args[-1].copy_(new)
        return out

    return run


CACHED = {
    "Qwen3.5": (cached(qwen.torch_recurrent_gated_delta_rule), DELTA),
    "Qwen3.5, taken whole": (cached(fusion_backend.recurrence(qwen.torch_recurrent_gated_delta_rule)), DELTA),
    "Mamba-2": STEPS["Mamba-2"],
}


@pytest.mark.quick(1)
@pytest.mark.parametrize("name", CACHED)
def test_a_models_step_writes_over_its_cache(name, device):
    function, names = CACHED[name]
    *args, state = arguments(names, device)
    ours = state.clone()
    with inductors_modules(device) as modules:
        torch.testing.assert_close((compiled(function)(*args, ours), ours), (function(*args, state), state))
    [signature] = re.findall(r"def recurrence_steps\w*\(.*", modules[0])
    assert "last_state" not in signature
