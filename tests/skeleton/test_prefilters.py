"""No search finds less with its prefilter than without."""

import itertools

import pytest
import torch

from fusion_backend import registry
from fusion_backend._torch import fake_tensors
from fusion_backend.matching.match import Match
from fusion_backend.matching.skeleton import derived_prefilter
from fusion_backend.patterns.einsum import exclusions
from tests.support import contractions
from tests.support.mhc import post, spellings
from tests.support.mhc.outer_products import POST_STEPS
from tests.support.searching import graph_of


def assert_loses_nothing(pattern, monkeypatch, function, *args):
    [search] = [own.search for own in registry.patterns() if own.name == pattern]
    graph = graph_of(function, *args)

    def found():
        """By memory: a view of a result is the same result."""
        return {(fake_tensors.storage(own.at.fake), isinstance(own, Match)) for own in search(graph)}

    with_prefilter = found()
    monkeypatch.setattr(derived_prefilter, "may_be", lambda form, value: True)
    monkeypatch.setattr(derived_prefilter, "may_sum_squares", lambda value: True)
    monkeypatch.setattr(derived_prefilter.Reach, "is_cut_short", True)
    monkeypatch.setattr(exclusions, "is_linear_layer", lambda value: False)
    without = found()
    assert any(is_match for _, is_match in without)
    assert with_prefilter == without


POST = post.SPELLINGS | post.OTHERS | POST_STEPS


@pytest.mark.parametrize("name", POST)
@pytest.mark.quick(12)
def test_post_steps(name, monkeypatch):
    tokens = (3,) if name in POST_STEPS else (2, 3)
    assert_loses_nothing("mhc_post", monkeypatch, POST[name], *post.post_inputs(*tokens, dtype=torch.float32))


# A step with both a Sinkhorn and a mix passes on either, so each of these has just one.
ABSENT = spellings.COLLAPSES["absent"]
ENDINGS = [(f, ABSENT) for f in spellings.SINKHORNS.values()]
ENDINGS += [(torch.exp, f) for f in spellings.COLLAPSES.values() if f is not ABSENT]


@pytest.mark.parametrize(("name", "ending"), list(zip(spellings.LOGITS, itertools.cycle(ENDINGS))))
@pytest.mark.quick(10)
def test_pre_steps(name, ending, monkeypatch):
    step = spellings.block(spellings.LOGITS[name], *ending)
    assert_loses_nothing("mhc_pre", monkeypatch, step, *spellings.mhc_inputs(2, 3))


CONTRACTIONS = {name: (f, contractions.long_sum_inputs) for name, f in contractions.LONG_SUMS.items()}
CONTRACTIONS |= {
    f"per head, {name}": (f, lambda: contractions.per_head_inputs(6))
    for name, f in contractions.PER_HEAD.items()
}


@pytest.mark.parametrize("name", CONTRACTIONS)
@pytest.mark.quick(12)
def test_contractions(name, monkeypatch):
    function, inputs = CONTRACTIONS[name]
    assert_loses_nothing("einsum", monkeypatch, function, *inputs())
