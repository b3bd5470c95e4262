"""Other residual mixers fuse, forward and backward, and what does not gets its real cause."""

import hyper_connections
import pytest
import torch
import torch.nn.functional as F
from hyper_connections import mHCv2
from torch.utils.checkpoint import checkpoint

from fusion_backend import explain
from fusion_backend.testing import (
    assert_batch_invariant,
    assert_fuses,
    compile_kernels,
    record_launches,
)
from tests.support.mhc import relatives
from tests.support.mhc.post import post_inputs
from tests.support.mhc.relatives import (
    RELATIVES,
    STEPS,
    attention_residual,
    attention_residual_inputs,
    per_stream,
    per_stream_inputs,
)
from tests.support.running import INTERPRET, UNTUNED_SPILL, assert_gradients, compiled, gradients

pytestmark = pytest.mark.usefixtures("calls")


def learned(inputs):
    return [tensor.requires_grad_() for tensor in inputs]


def launched_by(launches):
    return {launch.kernel.name for launch in launches}


@pytest.mark.parametrize("name", RELATIVES)
@pytest.mark.quick(2)
def test_a_relative_fuses(name, calls):
    function, inputs, patterns = RELATIVES[name]
    assert_fuses(function, *inputs(2, 3), patterns=patterns, atol=1e-5)
    assert not {"einsum", "matmul", "clone"}.intersection(calls)


@pytest.mark.parametrize("name", RELATIVES)
@pytest.mark.quick(4)
def test_a_relative_trains(name):
    function, inputs, patterns = RELATIVES[name]
    with record_launches() as launches:
        assert_gradients(function, *learned(inputs(2, 3, dtype=torch.float32)), patterns=patterns)
    for pattern in {*patterns} - ({"mhc_pre"} if name == "static" else set()):
        assert any(kernel.startswith(f"{pattern}_backward") for kernel in launched_by(launches))


PACKAGE = {
    "HyperConnections": (hyper_connections.HyperConnections, (8, 3, 32)),
    "mHC": (hyper_connections.ManifoldConstrainedHyperConnections, (8, 3, 32)),
    "mHCv2": (mHCv2.ManifoldConstrainedHyperConnections, (2, 3, 4, 32)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", PACKAGE)
@pytest.mark.quick(2)
def test_the_hyper_connections_package(name, dtype, calls):
    """float32 trains, and bfloat16 infers."""
    kind, shape = PACKAGE[name]
    layer = kind(4, dim=32, branch=torch.nn.Linear(32, 32))
    names, trains = [name for name, _ in layer.named_parameters()], dtype == torch.float32
    inputs = [torch.randn(shape), *(p.detach() + 0.2 * torch.randn_like(p) for p in layer.parameters())]
    inputs = [tensor.to(dtype).requires_grad_(trains) for tensor in inputs]

    def function(x, *parameters):
        return torch.func.functional_call(layer, dict(zip(names, parameters, strict=True)), x)

    (assert_gradients if trains else assert_fuses)(function, *inputs, patterns=STEPS)
    assert not {"einsum", "matmul", "normalize"}.intersection(calls)


@pytest.mark.parametrize("name", ["streams in the batch", "per stream", "attention residual"])
@pytest.mark.slow
def test_one_graph_serves_any_batch_and_length_with_no_copy(name, calls):
    function, inputs, _ = RELATIVES[name]
    fused = compiled(function)
    for tokens in ((2, 3), (3, 5)):
        given = learned(inputs(*tokens, dtype=torch.float32))
        for dim in {"per stream": (0, 1), "streams in the batch": (0, 1), "attention residual": (1, 2)}[name]:
            torch._dynamo.maybe_mark_dynamic(given[0], dim)
        ours, theirs = (torch.autograd.grad(f(*given).square().sum(), given) for f in (fused, function))
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-3)
    assert calls.count("mhc_pre") == 1
    assert not {"clone", "arange"}.intersection(calls)


@pytest.mark.parametrize(("n", "hidden", "tokens"), [(2, 5, 1), (3, 100, 7), (8, 24, 2)])
@pytest.mark.quick(1)
def test_odd_sizes_per_stream(n, hidden, tokens):
    assert_gradients(per_stream, *learned(per_stream_inputs(tokens, n=n, hidden=hidden)), patterns=STEPS)


@pytest.mark.parametrize(("n", "hidden"), [(2, 5), (9, 2100), (16, 24)])
@pytest.mark.quick(1)
def test_odd_sizes_of_an_attention_residual(n, hidden, monkeypatch):
    monkeypatch.setattr("fusion_backend.lowerings.mhc.tiles.ONE_PASS_SHARES", 2)  # Each has several tokens.
    inputs = learned(attention_residual_inputs(1, 3, n=n, hidden=hidden, dtype=torch.float32))
    with record_launches() as launches:
        assert_gradients(attention_residual, *inputs, patterns=["mhc_pre"])
    assert launched_by(launches) == {"mhc_pre_one_pass", "mhc_pre_backward_one_pass"}


def test_a_norm_joins_an_attention_residual_over_a_list(calls):
    def function(blocks, query, gain):
        return F.rms_norm(attention_residual(torch.stack(blocks), query, gain), gain.shape, eps=1e-6)

    blocks, *parameters = attention_residual_inputs(2, 3)
    assert_fuses(function, [*blocks], *parameters, patterns=["mhc_pre"])
    assert "rms_norm" not in calls


@pytest.mark.parametrize("frozen", [0, 1, 4])
@pytest.mark.quick(1)
def test_a_frozen_input_of_a_step_with_a_bias(frozen):
    function, inputs, patterns = RELATIVES["bias"]
    given = [tensor.requires_grad_(at != frozen) for at, tensor in enumerate(inputs(3, dtype=torch.float32))]
    assert_gradients(function, *given, patterns=patterns)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_stream_spoils_only_its_own_gates(bad):
    def function(x, w, gain, base):
        m = torch.tanh(F.rms_norm(x, gain.shape, gain, 1e-6) @ w) + base
        return m[..., 1:].sigmoid(), (m[..., :1] * x).sum(-2)

    inputs = per_stream_inputs(3, dtype=torch.float32)
    inputs[0][1, 2, 5] = bad
    assert_fuses(function, *inputs, patterns=["mhc_pre"], atol=1e-5)


def test_the_gates_serve_a_post_step_that_is_left_to_inductor():
    function, inputs, _ = RELATIVES["permutations"]
    options = {"fusion.disable": ["mhc_post"]}
    assert_gradients(
        function, *learned(inputs(2, 3, dtype=torch.float32)), patterns=["mhc_pre"], options=options
    )


def test_a_sample_has_the_same_bits_in_any_batch():
    fused = torch.compile(per_stream, backend="fusion", options=INTERPRET | {"fusion.batch_invariant": True})
    with record_launches() as launches:
        assert_batch_invariant(fused, *per_stream_inputs(4, 3), sizes=(1, 4), batched=[0])
    assert "mhc_pre_product" in launched_by(launches)


def _sliced(use):
    def function(x, w, gain, base):
        m = torch.tanh(F.rms_norm(x, gain.shape, gain, 1e-6) @ w) + base
        return use(torch.einsum("...ij,...ih->...jh", m, x))

    return function


def _assert_is_no_step(function):
    """Only the norm and its product fuse."""
    assert_fuses(function, *per_stream_inputs(3, dtype=torch.float32), patterns=["projection"], atol=1e-5)


SLICE_USES = {
    "returned": lambda both: both[..., 0, :],
    "written": lambda both: (both[..., 0, :].mul_(2).sin(), both.sum()),
    "copied and written": lambda both: (lambda mix: mix.contiguous().mul_(2) + mix)(both[..., 0, :]),
    "read by its strides": lambda both: both[..., 0, :].as_strided((8,), (32,)).sin(),
    "copied by its strides": lambda both: torch.as_strided_copy(both[..., 0, :], (8,), (32,)),
    "read by its strides in a checkpoint": lambda both: checkpoint(
        lambda mix: mix.as_strided((8,), (32,)).sin(), both[..., 0, :], use_reentrant=False
    ),
}


@pytest.mark.parametrize("use", SLICE_USES)
def test_a_slice_stays_where_a_copy_could_be_told_from_it(use):
    _assert_is_no_step(_sliced(SLICE_USES[use]))


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


class Same(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, grad: grad)


def _checkpointed(function):
    return lambda x: checkpoint(function, x, use_reentrant=False)


@pytest.mark.parametrize("sublayer", [lambda x: Sine.apply(x), _checkpointed(torch.sin)])
def test_a_sublayer_may_start_with_a_subgraph(sublayer):
    step = _sliced(lambda both: sublayer(both[..., 0, :]))
    inputs = learned(per_stream_inputs(3, dtype=torch.float32))
    assert not assert_gradients(step, *inputs, patterns=["mhc_pre"], atol=1e-5).misses


@pytest.mark.parametrize(
    "sublayer",
    [
        _checkpointed(lambda x: x.mul_(2).sin()),
        lambda x: _checkpointed(lambda y: y[1:])(x).mul_(2).sin(),
        lambda x: Same.apply(x).mul_(2).sin(),
    ],
)
def test_a_write_in_or_through_a_subgraph_is_seen(sublayer):
    step = _sliced(lambda both: (sublayer(both[..., 0, :]), both.sum()))
    with torch.no_grad():
        _assert_is_no_step(step)


def test_a_partial_sum_of_a_step_with_a_bias_is_no_second_step():
    def step(y, x, post, comb):
        return comb.mT @ x + post[..., None] * y[..., None, :] + post[..., None] * y[0]

    assert_fuses(step, *post_inputs(3, dtype=torch.float32), patterns=["mhc_post"], atol=1e-5)


def _gated(activation):
    def function(x, w, gain, base):
        return (activation(F.rms_norm(x, gain.shape, gain, 1e-6) @ w)[..., :1].sigmoid() * x).sum(-2)

    return function


def test_a_standard_deviation_of_zero_has_eagers_gradient():
    x, w, *rest = per_stream_inputs(3, dtype=torch.float32)
    step = _gated(lambda m: m / (m.std(-1, keepdim=True) + 1))
    assert_gradients(step, *learned([x, w * 0, *rest]), patterns=["mhc_pre"], atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.quick(1)
def test_the_blocks_may_be_folded_into_the_batch_of_their_logits(dynamic):
    def step(blocks, query, gain):
        logits = (F.rms_norm(blocks, gain.shape, gain, 1e-6) @ query).flatten(0, 1).tanh()
        return (logits.view(blocks.shape[:3]).softmax(0)[..., None] * blocks).sum(0), logits

    inputs = attention_residual_inputs(2, 3, dtype=torch.float32)
    assert_fuses(step, *inputs, patterns=["mhc_pre"], atol=1e-5, dynamic=dynamic)


def _own_weights(x, w, gain, base):
    m = torch.einsum("...nh,nhr->...nr", F.rms_norm(x.float(), gain.shape), w * base[:, None])
    return (m[..., :1].tanh() * x).sum(-2)


MISSES = {
    "dropout": (
        lambda *a: relatives.with_bias(*a, dropout=0.5),
        RELATIVES["bias"][1],
        "mhc_post",
        "is applied to a part of",
    ),
    "custom op": (*RELATIVES["custom op"][:2], "mhc_pre", "hides the gates"),
    "graph break": (*RELATIVES["graph break"][:2], "mhc_pre", "the gates are not in this graph"),
    "an op that the kernels lack": (
        _gated(lambda m: m.cumsum(-1)),
        lambda *t: per_stream_inputs(*t, dtype=torch.float32),
        "mhc_pre",
        "`cumsum`",
    ),
    "a weight for each stream": (_own_weights, per_stream_inputs, "mhc_pre", "varies with stream"),
    "a returned slice": (
        _sliced(SLICE_USES["returned"]),
        lambda *t: per_stream_inputs(*t, dtype=torch.float32),
        "mhc_pre",
        "is a slice",
    ),
}


@pytest.mark.parametrize("name", MISSES)
def test_a_miss_names_the_obstacle(name):
    function, inputs, pattern, cause = MISSES[name]
    report = explain(function, options=INTERPRET)(*inputs(2, 3))
    [reason] = [miss.reason for miss in report.misses if miss.pattern == pattern]
    assert cause in reason


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    "read",
    [lambda state, x: (state * x[..., None]).sum(-2), lambda state, x: (x[..., None, :] @ state)[..., 0, :]],
)
def test_a_step_of_the_delta_rule_is_no_miss(read, batch, calls):
    """As in a decode step of Qwen3-Next."""

    def step(projected, state):
        q, k, v = projected.chunk(3, -1)
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (q, k))
        state = state + k[..., None] * (v - read(state, k))[..., None, :]
        return read(state, q), state

    report = explain(step, options=INTERPRET)(torch.randn(batch, 4, 48), torch.randn(batch, 4, 16, 16))
    assert not [own for own in (*report.matches, *report.misses) if own.pattern.startswith("mhc")], report


@pytest.mark.parametrize(
    ("name", "sizes", "spill"),
    [("streams in the batch", {}, UNTUNED_SPILL), ("attention residual", {"n": 8}, 0)],
)
@pytest.mark.slow
def test_the_kernels_compile_without_spills(name, sizes, spill):
    function, inputs, _ = RELATIVES[name]
    fused, given = compiled(function, dynamic=False), learned(inputs(2, 512, hidden=4096, **sizes))
    binaries = compile_kernels(lambda: gradients(fused, *given))
    assert {own.kernel.name: own.spilled_bytes for own in binaries if own.spilled_bytes > spill} == {}


def test_a_post_step_stays_in_the_report_when_the_pre_step_takes_its_copy_of_a_gate():
    def layer(x, weight):
        logits = F.rms_norm(x.flatten(-2), weight.shape[1:], eps=1e-6) @ weight.T
        pre, post = logits[..., :4].sigmoid(), logits[..., 4:8].mT.contiguous().mT.sigmoid()
        comb = logits[..., 8:].unflatten(-1, (4, 4)).softmax(-1)
        return comb.mT @ x + post[..., None] * (pre[..., None] * x).sum(-2, keepdim=True).sin()

    assert_fuses(
        layer, torch.randn(2, 3, 4, 16), torch.randn(24, 64), patterns=["mhc_pre", "mhc_post"], atol=1e-5
    )
