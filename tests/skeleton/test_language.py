"""Skeletons other than the built-in ones: what they bind, their near misses, and the malformed ones."""

import re

import pytest
import torch

from fusion_backend import explain
from fusion_backend.skeleton import Either, Exp, Group, Hole, Index, Operand, Optional, Sum, skeleton
from tests.support.mhc.post import post_inputs
from tests.support.running import INTERPRET
from tests.support.searching import graph_of

t, k, n = Group("t"), Group("k"), Group("n")
h, r, e = Index("h"), Index("r", max=4), Index("e", max=16)


@skeleton
def low_rank_update(x: Operand, a: Hole, b: Operand):
    return x[t, h] + Sum(r, a[t, r] * b[r, h])


@pytest.mark.parametrize(
    ("function", "rank", "binds"),
    [
        (lambda x, a, b: x + 2 * (a @ b), 3, True),
        (lambda x, a, b: sum((a[..., i, None] * b[i] for i in range(3)), x), 3, True),
        (lambda x, a, b: x + a @ b, 5, False),
        (lambda x, a, b: x + (a @ b).tanh(), 3, False),
    ],
)
def test_a_summed_index_takes_the_size_that_it_finds(function, rank, binds):
    graph = graph_of(function, torch.ones(2, 5, 8), torch.ones(2, 5, rank), torch.ones(rank, 8))
    found = list(low_rank_update.search(graph, lambda m: [{name: b.shape for name, b in m.buffers.items()}]))
    assert found[-1:] == [{"x": (10, 8), "a": (10, rank), "b": (rank, 8)}] * binds


@pytest.mark.parametrize(("shape", "ends"), [((4, 5), ["relu", "matmul"]), ((2, 4, 5), [])])
def test_a_product_binds_only_with_a_group_for_each_axis(shape, ends):
    @skeleton
    def unbatched(a: Hole, b: Hole, after: Hole):
        return after(Sum(k, a[t, k] * b[k, n]))[t, n]

    graph = graph_of(lambda a, b: (a @ b).relu(), torch.ones(2, 3, 4), torch.ones(shape))
    assert [
        *unbatched.search(graph, lambda m: [m.factored(own).result.name for own in m.epilogues()])
    ] == ends


def _with_a_gain(y, x, post, comb, other):
    gain = other.exp()
    return post[..., None] * y[..., None, :] + comb @ x * gain


def _with_a_bias(y, x, post, comb, other):
    bias = other.exp()
    return post[..., None] * y[..., None, :] + bias + comb @ x


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (
            _with_a_gain,
            "varies with j and column, and no part of `Σ comb[token, i, j] * streams[token, i, column]`",
        ),
        (_with_a_bias, "is added to `post[token, j] * layer[token, column] + Σ comb"),
    ],
)
def test_a_near_miss_names_the_part_and_the_line(function, words, calls):
    report = explain(function, options=INTERPRET)(*post_inputs(3, dtype=torch.float32), torch.rand(4, 32))
    [miss] = report.misses
    assert not report.matches
    assert f"test_language.py:{function.__code__.co_firstlineno + 1}) {words}" in miss.reason


def _sums(x, w):
    return Sum(h, x[t, h] * x[t, h]), Sum(h, w[e, h] * x[t, h])


MALFORMED = {
    "takes distinct Indices": lambda x, w, f: x[t, 0] + w[t, h],
    "Give each part its indices": lambda x, w, f: x,
    "not `sub`": lambda x, w, f: x[t, h] - w[t, h],
    "not `const`": lambda x, w, f: 2 * x[t, h] + w[t, h],
    "must vary with each": lambda x, w, f: x[t, h] + Sum(r, w[t, h]),
    "each part once": lambda x, w, f: x[t, h] + w[t] * x[t, h] * x[t, h],
    "must have a Sum, or add": lambda x, w, f: x[t, h] * w[h],
    "Give each its own name": lambda x, w, f: f(Sum(h, x[t, h] * x[n, h]))[t, n],
    "at most one element of another part": lambda x, w, f: Sum(h, x[w[t], f[t], h]),
    "must be a factor of a Sum": lambda x, w, f: x[t, h] + Exp(w[t]),
    "the same indices": lambda x, w, f: Either(x[t, h] + w[t], x[t, r] + w[t]),
    "as two skeletons": lambda x, w, f: Either(x[t, h] + w[t], Sum(r, x[t, r] * w[r, h])),
    "called on one or more Sums": lambda x, w, f: f(x[t, h])[t, h],
    "the same name": lambda x, w, f: x[t, h] + w[t, Index("h", max=4)],
    "has a second result": lambda x, w, f: (x[t, h] + w[t], x[t, h]),
    "or else end with `...`": lambda x, w, f: f(*_sums(x, w))[t],
    "only a whole result may end": lambda x, w, f: x[t, h] + f(*_sums(x, w))[t, ...],
    "in place of `...`": lambda x, w, f: f(_sums(x, w)[0])[t, ...],
    "must share one Operand": lambda x, w, f: f(Sum(h, x[t, h] * w[t, e, h]))[t, ...],
    "all Sums run over the last": lambda x, w, f: f(Sum(r, x[t, r, h] * w[e, r]))[t, ...],
    "must start with a Group": lambda x, w, f: f(Sum(h, x[r, h] * w[e, h]))[r, ...],
    "needs a max and a Sum of squares": lambda x, w, f: f(Sum(h, x[t, r, h] * w[e, h]))[t, ...],
    "such as a head": lambda x, w, f: f(Sum(h, x[t, h] * w[n, e, h]))[t, n, ...],
    "one index of its own": lambda x, w, f: f(Sum(h, x[t, h] * w[r, e, h]))[t, ...],
    "a further result must sum": lambda x, w, f: (f(*_sums(x, w))[t, ...], Optional(_sums(x, w)[1])),
    "must be an int of 2 or more": lambda x, w, f: x[t, Index("i", max=0)],
}


@pytest.mark.parametrize("words", MALFORMED)
def test_a_malformed_skeleton_says_why(words):
    def mine(x: Operand, w: Hole, f: Hole):
        return MALFORMED[words](x, w, f)

    with pytest.raises(ValueError, match=f"the skeleton mine is malformed: .*{re.escape(words)}"):
        skeleton(mine)


def test_a_part_needs_its_annotation():
    with pytest.raises(ValueError, match="annotate x as an Operand or a Hole"):
        skeleton(lambda x: x[t, h])


def test_the_prefilter_for_a_whole_graph():
    @skeleton
    def partition(a: Hole, b: Hole, score: Hole, result: Hole):
        return result(Sum(n, Exp(score(Sum(k, a[t, k] * b[n, k]))[t, n])))[t]

    functions = lambda x: (x @ x).logsumexp(1), lambda x: (x @ x).sum(1), lambda x: x.logsumexp(1)
    graphs = [graph_of(function, torch.ones(3, 3)) for function in functions]
    assert [partition.may_be_in(graph) for graph in graphs] == [True, False, False]
