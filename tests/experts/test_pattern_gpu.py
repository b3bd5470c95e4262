"""Experts from the user's code to the GPU, with Inductor around them."""

import pytest
import torch

from fusion_backend import explain
from tests.support import moe
from tests.support.running import assert_gradients

pytestmark = pytest.mark.gpu

SIZES = {"experts": 8, "width": 256, "inner": 128, "device": "cuda"}
BLOCKS = [moe.masked, moe.by_bmm]


@pytest.mark.parametrize(
    "name", ["ends by histc", "sum by index_add", "weighted_first", "masked", "by_einsum"]
)
def test_a_spelling_trains(name):
    inputs = moe.inputs(300, trains=True, **SIZES)
    assert_gradients(moe.SPELLINGS[name], *inputs, patterns=["experts"], options={"fusion.interpret": False})


@pytest.mark.parametrize("block", BLOCKS)
def test_a_graph_captured_on_a_side_stream_replays_under_any_routing(block):
    inputs, fused, graph = (
        moe.inputs(32, **SIZES),
        torch.compile(block, backend="fusion"),
        torch.cuda.CUDAGraph(),
    )
    fused(*inputs)
    with torch.cuda.graph(graph):
        out = fused(*inputs)
    for ids in (torch.randint_like(inputs[-1], 8), torch.full_like(inputs[-1], 3)):
        inputs[-1].copy_(ids)
        graph.replay()
        assert torch.equal(out, fused(*inputs))
        torch.testing.assert_close(out, block(*inputs), atol=0.1, rtol=0.02)


def test_under_invariance_a_token_has_the_same_bits_in_any_batch_and_spelling():
    x, up, down, weights, ids = moe.inputs(4100, **SIZES)
    results = []
    for block, dynamic, counts in [
        (moe.SPELLINGS["sum by index_add"], True, (4100, 2, 255)),
        (moe.by_bmm, False, (1, 33)),
    ]:
        for count in counts:
            run = explain(block, options={"fusion.batch_invariant": True}, dynamic=dynamic)
            report = run(x[:count], up, down, weights[:count], ids[:count])
            assert [match.pattern for match in report.matches] == ["experts"], report
            results.append(report.output[0])
    assert all(torch.equal(results[0], other) for other in results[1:])
