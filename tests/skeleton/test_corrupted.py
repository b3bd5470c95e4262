"""The built-in skeletons decide what fuses: with a corrupted one in its place, a family stops."""

import pytest
import torch

from fusion_backend import registry
from fusion_backend.matching.match import Match
from fusion_backend.patterns import einsum, mhc
from fusion_backend.patterns.attention import skeleton as attention
from fusion_backend.patterns.einsum import b, k, m, n
from fusion_backend.patterns.experts import skeleton as experts
from fusion_backend.patterns.linear_log_softmax import skeleton as head
from fusion_backend.patterns.mhc import h, i, j, r, s, t
from fusion_backend.patterns.projection import skeleton as projection
from fusion_backend.skeleton import Exp, Hole, Operand, Optional, Sum, skeleton
from tests.support import contractions, heads, moe, projections
from tests.support.attention import blocks, caches
from tests.support.attention.spellings import plain
from tests.support.mhc import post, relatives, spellings
from tests.support.searching import graph_of


def without_a_batch(left: Hole, right: Hole, epilogue: Hole):
    return epilogue(Sum(k, left[m, k] * right[n, k]))[m, n]


def with_a_norm(left: Hole, right: Hole, epilogue: Hole):
    x = left[b, m, k]
    return epilogue(Sum(k, x * right[b, n, k]), Sum(k, x * x))[b, m, n]


def with_a_second_product(residual: Operand, weight: Hole, other: Hole, gates: Hole, mix: Hole):
    x = residual[t, i, h]
    sums = Sum((i, h), x * x), Sum((i, h), weight[r, i, h] * x), Sum((i, h), other[r, i, h] * x)
    return gates(*sums)[t, ...], Optional(Sum(i, mix(*sums)[t, i] * x))


def with_one_norm_for_all_streams(residual: Operand, weight: Hole, gates: Hole, mix: Hole):
    x = residual[t, s, h]
    sums = Sum((s, h), x * x), Sum((s, h), weight[r, s, h] * x)
    return gates(*sums)[t, ...], Sum(s, mix(*sums)[t, s] * x)


def with_one_comb_for_all_tokens(streams: Operand, layer: Operand, post: Hole, comb: Hole):
    return post[t, j] * layer[t, h] + Sum(i, comb[i, j] * streams[t, i, h])


def with_one_x_for_all_tokens(x: Operand, weight: Hole, biased: Hole):
    t, n, k = projection.t, projection.n, projection.k
    return biased(Sum(k, x[k] * weight[n, k]))[t, n]


def with_one_norm_for_all_tokens(summand: Hole, scaled: Hole):
    return scaled(Sum(projection.k, summand[projection.k]))[projection.t, projection.k]


def attention_with(keys="btd", values="btc", weigh=Exp):
    """Attention's skeleton with other indices for its keys or values, or another function of its scores."""
    b, m, t, d, c = (getattr(attention, name) for name in "bmtdc")
    keys, values = (tuple(getattr(attention, name) for name in own) for own in (keys, values))

    def corrupted(query: Hole, key: Hole, value: Hole, scale: Hole, share: Hole, score: Hole, result: Hole):
        weight = weigh(score(Sum(d, query[b, m, d] * key[keys]))[b, m, t])
        sums = Sum(t, weight * share[b, m, t]), Sum(t, weight * scale[b, m, t] * value[values])
        return result(*sums)[b, m, c]

    return corrupted


def head_with(sums, tokens=(head.t,)):
    """The head's skeleton with other sums of its logit `z`, or other indices for its hidden state."""

    def corrupted(hidden: Operand, weight: Operand, logit: Hole, share: Hole, result: Hole):
        z = logit(Sum(head.h, hidden[(*tokens, head.h)] * weight[head.v, head.h]))[head.t, head.v]
        return result(*(Sum(head.v, summand) for summand in sums(z)))[head.t]

    return corrupted


def experts_with(rows="tjk", chosen="tj", first="eik", second="eni", firsts=2):
    """The experts' skeleton with other indices for a part, or with one first product. `e` is the chosen expert."""

    def corrupted(
        x: Operand, ids: Operand, gate: Hole, up: Hole, down: Hole, activation: Hole, weighted: Hole
    ):
        def at(names):
            return tuple(ids[at(chosen)] if name == "e" else getattr(experts, name) for name in names)

        sums = [Sum(experts.k, x[at(rows)] * weight[at(first)]) for weight in (gate, up)[:firsts]]
        total = Sum(experts.i, activation(*sums)[at("tji")] * down[at(second)])
        return Sum(experts.j, weighted(total)[at("tjn")])

    return corrupted


EXPERTS = "experts", experts.experts
ATTENTION = "attention", attention.attention
QUANTISED = "quantized_attention", attention.attention
HEAD = "linear_log_softmax", head.linear_log_softmax
PER_HEAD = next(iter(contractions.PER_HEAD.values())), lambda: contractions.per_head_inputs(6)
NORMED = projections.after_a_layer_norm, lambda: projections.mlp_inputs(3)
CASES = [
    ("projection", projection.linear, with_one_x_for_all_tokens, *NORMED),
    ("projection", projection.norm, with_one_norm_for_all_tokens, *NORMED),
    ("einsum", einsum.contraction, without_a_batch, *PER_HEAD),
    ("einsum", einsum.contraction, with_a_norm, *PER_HEAD),
    ("mhc_pre", mhc.pre_step, with_a_second_product, spellings.block(), lambda: spellings.mhc_inputs(3)),
    (
        "mhc_pre",
        mhc.pre_step_per_stream,
        with_one_norm_for_all_streams,
        relatives.per_stream,
        lambda: relatives.per_stream_inputs(3),
    ),
    ("mhc_post", mhc.post_step, with_one_comb_for_all_tokens, post.post_step, lambda: post.post_inputs(3)),
    (*ATTENTION, attention_with(weigh=lambda score: score), blocks.causal, blocks.operands),
    (*ATTENTION, attention_with(keys="td"), blocks.causal, blocks.operands),
    (*ATTENTION, attention_with(values="tc"), blocks.causal, blocks.operands),
    (*QUANTISED, attention_with(values="bt"), plain, caches.decode_inputs),
    (*HEAD, head_with(lambda z: [z]), heads.log_probs, heads.head_inputs),
    (*HEAD, head_with(lambda z: [Exp(z)], tokens=()), heads.log_probs, heads.head_inputs),
    (*HEAD, head_with(lambda z: [Exp(z)]), heads.entropy, heads.head_inputs),
    (*EXPERTS, experts_with(first="ik"), moe.by_sorting, moe.inputs),
    (*EXPERTS, experts_with(second="ni"), moe.by_bmm, moe.inputs),
    (*EXPERTS, experts_with(chosen="t"), moe.summed_by_the_product, moe.inputs),
    (*EXPERTS, experts_with(rows="tk"), moe.weighted_first, moe.inputs),
    (*EXPERTS, experts_with(firsts=1), moe.by_einsum, moe.inputs),
]


def fuses(pattern, graph):
    [search] = [own.search for own in registry.patterns() if own.name == pattern]
    return any(isinstance(found, Match) for found in search(graph))


@pytest.mark.parametrize(("pattern", "declared", "corrupted", "function", "inputs"), CASES)
def test_a_family_stops_fusing(pattern, declared, corrupted, function, inputs, monkeypatch):
    with torch.no_grad():
        graph = graph_of(function, *inputs())
    assert fuses(pattern, graph)
    monkeypatch.setattr(declared, "__dict__", vars(skeleton(corrupted)))
    assert not fuses(pattern, graph)


@pytest.mark.parametrize(
    ("pattern", "declared", "intact", "function", "inputs"),
    [
        (*ATTENTION, attention_with(), blocks.causal, blocks.operands),
        (*HEAD, head_with(lambda z: [Exp(z)]), heads.log_probs, heads.head_inputs),
        (*EXPERTS, experts_with(), moe.weighted_first, moe.inputs),
    ],
)
def test_only_the_corruption_stops_it(pattern, declared, intact, function, inputs, monkeypatch):
    monkeypatch.setattr(declared, "__dict__", vars(skeleton(intact)))
    assert fuses(pattern, graph_of(function, *inputs()))
