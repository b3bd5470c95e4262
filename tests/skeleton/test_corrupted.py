"""The built-in skeletons decide what fuses: with a corrupted one in its place, a family stops."""

import pytest
import torch

from fusion_backend import registry
from fusion_backend.matching.match import Match
from fusion_backend.patterns import einsum, mhc
from fusion_backend.patterns.einsum import b, k, m, n
from fusion_backend.patterns.mhc import h, i, j, r, s, t
from fusion_backend.skeleton import Hole, Operand, Optional, Sum, skeleton
from tests.support import contractions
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


PER_HEAD = next(iter(contractions.PER_HEAD.values())), lambda: contractions.per_head_inputs(6)
CASES = [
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
]


@pytest.mark.parametrize(("pattern", "declared", "corrupted", "function", "inputs"), CASES)
def test_a_family_stops_fusing(pattern, declared, corrupted, function, inputs, monkeypatch):
    [search] = [own.search for own in registry.patterns() if own.name == pattern]
    with torch.no_grad():
        graph = graph_of(function, *inputs())
    assert any(isinstance(found, Match) for found in search(graph))
    monkeypatch.setattr(declared, "__dict__", vars(skeleton(corrupted)))
    assert not any(isinstance(found, Match) for found in search(graph))
