"""Calls that differ only in their data share a replay, and no others do."""

from unittest import mock

import pytest
import torch

from fusion_backend._torch import aten_calls
from fusion_backend.ir.evaluate import on_tensors
from tests.support.searching import graph_of


def test_alike_calls_are_replayed_once():
    graph = graph_of(lambda x: x.sin().sin().sin(), torch.ones(2, 3))
    with mock.patch.object(aten_calls, "record", wraps=aten_calls.record) as record:
        first, *others = graph
        assert [value.sources for value in others] == [[first], others[:1], others[1:2]]
    assert record.call_count == 1


PAIRS = {
    "other tensors": lambda x, y: (x - y, y - x),
    "one tensor twice": lambda x, y: (x * x, x * y, y * y),
    "a number or a tensor": lambda x, y: (x.clamp(y, None), x.clamp(None, y), x.clamp(1, None)),
    "other numbers": lambda x, y: (x * 2, y * 3, x * 0.0, x * -0.0),
    "other axes": lambda x, y: (x.sum(0), y.sum(1)),
    "other dtypes": lambda x, y: (x / 2, y.int() / 2),
    "a call that returns a view or a copy": lambda x, y: (x.reshape(9), y.T.reshape(9), y.reshape(9)),
}


@pytest.mark.parametrize("name", PAIRS)
def test_each_call_keeps_its_own_meaning(name):
    args = torch.randn(3, 3) * 4, torch.randn(3, 3) * 4
    graph = graph_of(PAIRS[name], *args)
    known = dict(zip([value for value in graph if value.is_input], args, strict=True))
    for value in graph:
        if not value.is_input:
            known[value] = on_tensors([*known], [*known.values()])(value.body, value.axes)
    results = [known[graph.value(node)] for node in graph.trace.nodes[-1].args[0]]
    for actual, expected in zip(results, PAIRS[name](*args), strict=True):
        torch.testing.assert_close(actual, expected)
        assert torch.equal(actual.signbit(), expected.signbit())
