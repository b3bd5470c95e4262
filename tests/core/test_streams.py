"""New code runs on the stream, in the memory pool and under the memory budget of the code that it replaces."""

import pytest
import torch
from torch.fx.traceback import annotate

from fusion_backend import explain
from fusion_backend._torch import inductor
from fusion_backend.testing import record_launches
from tests.support.contractions import long_sum, long_sum_inputs
from tests.support.mhc.post import post_inputs, post_step
from tests.support.patterns import registered, swiglu, two
from tests.support.running import INTERPRET, compiled, gradients

side, other = torch.Stream(device="cpu"), torch.Stream(device="cpu")
POOL = {"mempool": 0, "mempool_device": 0}  # what `torch.cuda.use_mem_pool` is traced as


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that Inductor would get. They do not run: a CPU has no events to wait for."""
    seen = []
    monkeypatch.setattr(
        inductor, "compile_graph", lambda gm, *_: seen.append(gm.graph) or (lambda *_: [None])
    )
    return seen


@pytest.mark.parametrize(
    ("block", "make", "pattern"),
    [
        (long_sum, long_sum_inputs, "einsum"),
        (post_step, lambda: post_inputs(3), "mhc_post"),
        (swiglu, two, "mine"),
    ],
)
def test_new_nodes_keep_their_stream_and_pool(block, make, pattern, graphs):
    def function(*inputs):
        with side, annotate(POOL):
            return block(*inputs)

    with registered(swiglu):
        assert [match.pattern for match in explain(function, options=INTERPRET)(*make()).matches] == [pattern]
    computed = [node for node in graphs[0].nodes if node.op.startswith("call") and node.all_input_nodes]
    assert computed
    assert all({"stream", *POOL} <= node.meta.get("custom", {}).keys() for node in computed)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="memory budgets by region are newer")
def test_a_memory_budget_covers_the_new_nodes(calls):
    def function(a, b):
        with torch.autograd.graph.region_activation_memory_budget(0.5):
            return long_sum(a, b).sin()

    inputs = [t.requires_grad_() for t in long_sum_inputs(dtype=torch.float32)]
    expected = gradients(lambda a, b: long_sum(a, b).sin(), *inputs)
    with record_launches() as launched:
        actual = gradients(compiled(function), *inputs)
    assert launched
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def on_two_streams(a, b):
    products = a @ b.mT
    with side:
        return products.sum(0)


def in_two_pools(a, b):
    products = a @ b.mT
    with annotate(POOL):
        return products.sum(0)


def around_a_wait(a, b):
    with side:
        products = a @ b.mT
        side.wait_stream(other)
        return products.sum(0)


@pytest.mark.parametrize(
    ("function", "words"),
    [(on_two_streams, "two streams"), (in_two_pools, "two memory pools"), (around_a_wait, "synchronised")],
)
def test_work_is_not_moved_to_another_place(function, words, graphs):
    report = explain(function, options=INTERPRET)(*long_sum_inputs())
    assert not report.matches
    assert [words in miss.reason for miss in report.misses] == [True]


def test_a_view_and_a_wait_may_come_before_the_block(graphs):
    def function(a, b):
        columns = b.mT
        with side:
            side.wait_stream(other)
            return (a @ columns).sum(0)

    assert explain(function, options=INTERPRET)(*long_sum_inputs()).matches
