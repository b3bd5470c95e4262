"""Nothing of a graph that was searched outlives its compiled code."""

import gc
import weakref

import pytest
import torch

from fusion_backend.matching.trace import Trace
from fusion_backend.testing import assert_fuses
from tests.support.attention import spellings
from tests.support.attention.caches import TOLERANCE, decode_inputs


@pytest.mark.parametrize("name", ["plain", "paged"])
def test_searched_graphs_are_freed(name, calls, monkeypatch):
    traces, make = [], Trace.__init__
    monkeypatch.setattr(
        Trace, "__init__", lambda self, *args: traces.append(weakref.ref(self)) or make(self, *args)
    )
    function, prepare = spellings.SPELLINGS[name]
    assert_fuses(function, *prepare(*decode_inputs()), patterns=["quantized_attention"], **TOLERANCE)
    torch.compiler.reset()
    gc.collect()
    assert traces
    assert not any(trace() for trace in traces)
