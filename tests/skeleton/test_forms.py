"""Each form of a skeleton binds its spellings and not its lookalikes, and its `Region` has the code's values."""

import contextlib

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.ir import algebra
from fusion_backend.ir import term as tm
from fusion_backend.skeleton import Either, Exp, Group, Hole, Index, Operand, Sum, skeleton
from fusion_backend.testing import assert_fuses
from tests.support.running import assert_gradients
from tests.support.searching import graph_of

pytestmark = pytest.mark.usefixtures("without_inductor")

ALONE = {"fusion.disable": ["einsum", "attention", "projection"]}  # They would take `InPyTorch`'s calls.
s, t, n, k, j = map(Group, "stnkj")
h, d, r, e = Index("h"), Index("d"), Index("r", max=16), Index("e", max=64)


class InPyTorch:
    """Stands in for an op: it computes a region stage by stage, with PyTorch calls."""

    def __init__(self, region):
        self.region, self.inputs, self.sizes = region, region.inputs, region.sizes

    def __call__(self, *tensors, sizes):
        memory = dict(zip(self.inputs, tensors, strict=True))
        symbols = {size: x.size(dim) for own, x in memory.items() for dim, size in enumerate(own.shape)}
        symbols |= dict(zip(self.sizes, sizes, strict=True))
        evaluate = tensors[0].tracer.evaluator(memory.__getitem__, symbols.__getitem__)
        for stage in self.region.stages:
            product = algebra.product([tm.cast(operand, torch.float32) for operand in stage.operands])
            memory[stage.total.tensor] = evaluate(tm.reduce("sum", stage.axes, product), stage.total.indices)
        return [evaluate(tm.cast(value, out.dtype), out.indices) for out, value in self.region.results]


@contextlib.contextmanager
def registered(form, part):
    """Yields the matches. The form's last parameters are called holes, and those before them are all `part`."""
    names = form.__code__.co_varnames[: form.__code__.co_argcount]
    form.__annotations__ = {name: Hole if name in "fg" else part for name in names}
    found = []

    @skeleton(form).lower("mine", priority=50)
    def lower(m):
        found.append(m)
        yield m.replace(InPyTorch(m.region()))

    try:
        yield found
    finally:
        fusion_backend.unregister_pattern("mine")


def rotated(q, cos):
    low, high = q.chunk(2, -1)
    return q * cos + torch.cat([-high, low], -1) * cos.flip(-1)


def llama_norm(x, gain):
    return gain * (x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def cut_in_two(x, w, v):
    gate, up = F.linear(x, torch.cat([w, v])).chunk(2, -1)
    return F.silu(gate) * up


def interleaved(x, w, v):
    both = F.linear(x, w, v[:, 0])
    return both[..., ::2].clamp(max=7).sigmoid() * (both[..., 1::2] + 1)


def with_heads_first(x, w, v):
    q = F.linear(x, w, v[:, 0]).unflatten(-1, (2, -1)).transpose(1, 2)
    return rotated(q, v[: x.shape[1], :6])


def scores(x, w):
    """Two heads of 8, and the rows of `w` as keys."""
    return torch.einsum("bshd,td->bsht", x.unflatten(-1, (2, 8)), w[:, :8])


def spelt_out_attention(x, w, v):
    weights = (x @ w.T / 4).exp()
    return weights @ v / weights.sum(-1, keepdim=True)


def chosen(x):
    return x[..., :2].gt(0).long() + torch.arange(2)


def gathered_by_bmm(x, w, v):
    rows = x.flatten(0, 1).repeat_interleave(2, 0)
    return torch.bmm(w.view(3, 4, 16)[chosen(x).flatten()], rows[..., None])


def attention(q, key, v, f, g):
    weight = Exp(f(Sum(k, q[t, k] * key[s, k]))[t, s])
    return g(Sum(s, weight * v[s, n]), Sum(s, weight))[t, n]


def indexer(weight, q, key, f):
    each = f(Sum(k, q[s, h, k] * key[t, k]))[s, h, t]
    return Either(Sum(h, weight[s, h] * each), Sum(h, each))


FORMS = {
    "gated": lambda x, a, c, f: f(Sum(k, x[t, k] * a[n, k]), Sum(k, x[t, k] * c[n, k]))[t, n],
    "normed": lambda x, g_w, f: f(Sum(k, x[t, k] * x[t, k]), Sum(k, g_w[n, k] * x[t, k]))[t, n],
    "router": lambda x, w, f: f(Sum(k, w[e, k] * x[t, k]))[t, ...],
    "heads": lambda x, w, f: f(Sum(k, w[h, d, k] * x[t, k]))[t, h, ...],
    "distance": lambda x, y, f: f(
        Sum(k, x[t, k] * x[t, k]), Sum(k, y[n, k] * y[n, k]), Sum(k, x[t, k] * y[n, k])
    )[t, n],
    "indexer": indexer,
    "masked indexer": lambda q, key, f, g: g(Sum(h, f(Sum(k, q[s, h, k] * key[t, k]))[s, h, t]))[s, t],
    "chain": lambda x, down, up, f: Sum(r, f(Sum(k, x[t, k] * down[r, k]))[t, r] * up[n, r]),
    "gathered": lambda x, w, ids: Sum(k, x[t, k] * w[ids[t, j], n, k]),
    "norm": lambda x, f: f(Sum(k, x[t, k] * x[t, k]))[t, k],
    "attention": attention,
}

# Each takes x[batch, tokens, 16], w[12, 16] and v[12, 16]. The last entry names a call that the block takes in.
SPELLINGS = {
    "two weights": ("gated", lambda x, w, v: F.silu(x @ w.T) * F.linear(x, v), "mul"),
    "up first": ("gated", lambda x, w, v: (F.linear(x, v) + 1) * F.gelu(F.linear(x, w, v[:, 0])), "mul"),
    "cut in two": ("gated", cut_in_two, "mul"),
    "interleaved": ("gated", interleaved, "mul"),
    "norm first": ("normed", lambda x, w, v: F.linear(F.rms_norm(x, (16,)), w).relu(), "relu"),
    "norm last": ("normed", lambda x, w, v: x @ w.T / x.norm(dim=-1, keepdim=True), "truediv"),
    "softmax": ("router", lambda x, w, v: (F.linear(x, w) + v[:, 0]).softmax(-1), "softmax"),
    "two results": ("router", lambda x, w, v: ((p := (x @ w.T).sigmoid()), p.amax(-1)), "p"),
    "rotary": ("heads", with_heads_first, "add"),
    "norm of each head": (
        "heads",
        lambda x, w, v: F.rms_norm((x @ w.T).unflatten(-1, (3, 4)), (4,), v[0, :4]),
        "rms_norm",
    ),
    "euclidean": (
        "distance",
        lambda x, w, v: (x.pow(2).sum(-1, True) + (w * w).sum(1) - 2 * x @ w.T).relu(),
        "relu",
    ),
    "cosine": ("distance", lambda x, w, v: F.normalize(x, dim=-1) @ F.normalize(w).T, "matmul"),
    "heads weighed": ("indexer", lambda x, w, v: (scores(x, w).relu() * x[..., :2, None]).sum(2), "sum_1"),
    "heads by matmul": ("indexer", lambda x, w, v: x[..., None, :2] @ (scores(x, w) / 4).relu(), "matmul"),
    "heads added": ("indexer", lambda x, w, v: scores(x, w).relu().sum(2), "sum_1"),
    "masked": (
        "masked indexer",
        lambda x, w, v: (scores(x, w).relu() * x[..., :2, None]).sum(2).masked_fill(v[:, 0] > 0, -9),
        "masked_fill",
    ),
    "low rank": ("chain", lambda x, w, v: x @ w.T @ v, "matmul_1"),
    "a small MLP": ("chain", lambda x, w, v: (F.gelu(F.linear(x, w, v[:, 0])) @ v * x).tanh(), "matmul"),
    "by einsum": (
        "gathered",
        lambda x, w, v: torch.einsum("btk,btjnk->btjn", x, w.view(3, 4, 16)[chosen(x)]),
        "einsum",
    ),
    "by bmm": ("gathered", gathered_by_bmm, "bmm"),
    "as in Llama": ("norm", lambda x, w, v: llama_norm(x, v[0]), "mul_1"),
    "with no maximum": ("attention", spelt_out_attention, "truediv_1"),
}

LOOKALIKES = {
    "another input": ("gated", lambda x, w, v: F.silu(x @ w.T) * (x.flip(1) @ v.T)),
    "one product": ("gated", lambda x, w, v: F.silu(y := x @ w.T) * y),
    "a product that is also returned": ("gated", lambda x, w, v: (F.silu(x @ w.T) * (up := x @ v.T), up)),
    "the norm of another token": ("normed", lambda x, w, v: x @ w.T / x.flip(1).norm(dim=-1, keepdim=True)),
    "a layer norm": ("normed", lambda x, w, v: F.layer_norm(x, (16,)) @ w.T),
    "no heads": ("heads", lambda x, w, v: (x @ w.T).softmax(-1)),
    "the norm of another tensor": (
        "distance",
        lambda x, w, v: x.pow(2).sum(-1, True) + (v * v).sum(1) - x @ w.T,
    ),
    "the largest head": ("indexer", lambda x, w, v: scores(x, w).relu().amax(2)),
    "a softmax between": ("chain", lambda x, w, v: (x @ w.T).softmax(-1) @ v),
    "no gather": ("gathered", lambda x, w, v: torch.einsum("btk,jnk->btjn", x, w.view(3, 4, 16))),
    "two exponents": (
        "attention",
        lambda x, w, v: (y := x @ w.T).exp() @ v / (2 * y).exp().sum(-1, keepdim=True),
    ),
}


def inputs(*tokens, dtype=torch.float32):
    return [torch.randn(*tokens, 16).to(dtype), *(torch.randn(2, 12, 16) / 4).to(dtype).clone().unbind()]


def check(name, part=Operand, tokens=(2, 5), dtype=torch.float32, **options):
    form, function, last = SPELLINGS[name]
    with registered(FORMS[form], part) as found:
        options |= {"options": ALONE, "atol": 1e-5}
        assert_fuses(function, *inputs(*tokens, dtype=dtype), patterns=["mine"], **options)
    assert found[0].result.name == last
    return found[0]


@pytest.mark.parametrize("part", [Operand, Hole])
@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(22)
def test_a_spelling_binds(name, part):
    check(name, part)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(4)
def test_one_token(name):
    check(name, tokens=(1, 1), dtype=torch.bfloat16)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(3)
def test_the_number_of_tokens_stays_symbolic(name):
    first = check(name, tokens=(7, 5), dynamic=True).region().results[0][0].indices[0]
    assert first.size.is_Symbol


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(3)
def test_gradients(name):
    form, function, _ = SPELLINGS[name]
    with registered(FORMS[form], Operand):
        given = [own.clone().requires_grad_() for own in inputs(2, 5)]
        assert_gradients(function, *given, patterns=["mine"], options=ALONE)


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_does_not_bind(name):
    form, function = LOOKALIKES[name]
    with registered(FORMS[form], Operand) as found:
        fusion_backend.explain(function)(*inputs(2, 5))
    assert not found


@pytest.mark.parametrize("tokens", [(1, 1), (2, 5)])
def test_a_hole_takes_the_gain_of_a_norm(tokens):
    @skeleton
    def normed(x: Operand, weight: Hole, f: Hole):
        return FORMS["normed"](x, weight, f)

    def function(x, w, v):
        return F.linear(llama_norm(x, v[0]), w)

    [m] = normed.search(graph_of(function, *inputs(*tokens)), lambda m: [m])
    assert [read.tensor.name for read in tm.reads(m.terms["x"])] == ["l_x_"]
    assert len(tm.reads(m.terms["weight"])) == 2


def test_a_gain_that_no_operand_takes_is_a_near_miss():
    with registered(FORMS["normed"], Operand):
        report = fusion_backend.explain(lambda x, w, v: F.linear(llama_norm(x, v[0]), w), options=ALONE)(
            *inputs(2, 5)
        )
    [miss] = report.misses
    assert "varies with k, and no part of `Σ g_w[n, k] * x[t, k]` can take it" in miss.reason
