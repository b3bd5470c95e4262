"""What only a GPU shows: races, large offsets, streams and CUDA graphs."""

import pytest
import torch

from fusion_backend.testing import assert_accurate, in_float64
from tests.support.convolutions import channels_last, inputs, next_chunk, prefill, step
from tests.support.running import gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("taps", "dynamic"), [(4, False), (4, True), (2, False), (7, False), (16, False)])
def test_a_full_gpu_is_right_and_repeats_its_bits(taps, dynamic):
    given = inputs(3, 1001, 2064, taps, torch.bfloat16, "cuda", trains=True)
    fast = torch.compile(channels_last, backend="fusion", dynamic=dynamic)
    oracle = in_float64(lambda *args: gradients(channels_last, *args), *given)
    assert_accurate(gradients(fast, *given), gradients(channels_last, *given), oracle)
    first, *others = (torch.autograd.grad(y := fast(*given), given, y) for _ in range(20))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize(("batch", "tokens"), [(1, 2**20 + 70), (70000, 16)])
def test_offsets_past_two_to_the_31_and_many_programs(batch, tokens):
    x = torch.randn(batch, tokens, 2048, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    _, w, b = inputs(1, 1, 2048, dtype=torch.bfloat16, device="cuda")
    y = torch.compile(channels_last, backend="fusion")(x, w, b)
    [grad] = torch.autograd.grad(y, x, y)
    end = x[-1:, -16:].detach().float().requires_grad_()
    expected = prefill(end, w.float(), b.float())
    [expected_grad] = torch.autograd.grad(expected, end, y[-1:, -16:].float())
    for ours, exact in ((y, expected), (grad, expected_grad)):
        torch.testing.assert_close(ours[-1:, -13:].float(), exact[:, -13:], rtol=0.01, atol=0.01)


def test_steps_replayed_on_a_side_stream_have_the_bits_of_training():
    x, w, b = inputs(5, 40, 1024, dtype=torch.bfloat16, device="cuda")
    options = {"fusion.batch_invariant": True}
    whole, chunk, one = (
        torch.compile(f, backend="fusion", options=options) for f in (prefill, next_chunk, step)
    )
    expected, state = whole(x, w.clone().requires_grad_(), b), x.new_zeros(5, 1024, 4)
    pieces, token = [chunk(x[:, :30], w, b, state) / 2], x[:, :1].clone()
    one(token, w, b, state.clone())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = one(token, w, b, state)
    for at in range(30, 40):
        token.copy_(x[:, at : at + 1])
        graph.replay()
        pieces.append(y.clone())
    assert torch.equal(torch.cat(pieces, 1), expected)
