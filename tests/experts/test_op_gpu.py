"""What only a GPU shows of the experts' kernels: races, orders of summation, large offsets and CUDA graphs."""

import pytest
import torch

from tests.support.expert_layers import ExpertBlock, assert_right, function_of

pytestmark = pytest.mark.gpu

KINDS = [("halves", "plain"), ("gpt_oss", "transposed"), ("gpt_oss", "mxfp4"), ("halves", "float8")]


@pytest.mark.parametrize(("form", "weights"), KINDS)
def test_every_regime_gives_a_token_the_same_bits_on_every_run(form, weights):
    block = ExpertBlock(16, 4, 1088, 576, form, weights)
    inputs = block.inputs(3000, "cuda")
    op = block.op(inputs, symbolic=True, invariant=True)
    [whole] = assert_right(block, inputs, function_of(op))
    for tokens in 1, 3, 16, 31, 150, 3000:
        last = [tensor[-tokens:].clone() if at < 3 else tensor for at, tensor in enumerate(inputs.values())]
        assert all(torch.equal(op(*last)[0], whole[-tokens:]) for _ in range(20)), tokens


@pytest.mark.parametrize("weights", ["mxfp4", "float8", "int8", "int4"])
def test_one_token_with_quantised_weights(weights):
    block = ExpertBlock(16, 4, 2880, 832, weights=weights)
    assert_right(block, block.inputs(1, "cuda"))


@pytest.mark.parametrize("tokens", [150, 3000])
@pytest.mark.parametrize(("form", "weights"), KINDS[:2])
def test_gradients_are_right_and_repeat_on_a_full_gpu(form, weights, tokens):
    block = ExpertBlock(16, 4, 1088, 576, form, weights)
    inputs = block.inputs(tokens, "cuda", trains=True)
    function = function_of(block.op(inputs))
    assert_right(block, inputs, function)
    leaves = [tensor for tensor in inputs.values() if tensor.requires_grad]
    first, *others = (torch.autograd.grad(out := function(*inputs.values()), leaves, out) for _ in range(20))
    assert all(all(map(torch.equal, first, other)) for other in others)


@pytest.mark.parametrize("tokens", [4, 500])
def test_a_cuda_graph_replays_under_any_routing(tokens):
    block = ExpertBlock(16, 4, 256, 128)
    inputs, graph = block.inputs(tokens, "cuda"), torch.cuda.CUDAGraph()
    function = function_of(block.op(inputs))
    function(*inputs.values())
    with torch.cuda.graph(graph):
        out = function(*inputs.values())
    for ids in torch.full_like(inputs["ids"], 3), torch.randint_like(inputs["ids"], 20):
        inputs["ids"].copy_(ids)
        graph.replay()
        assert_right(block, inputs, lambda *_: out)


@pytest.mark.parametrize(
    ("block", "tokens"), [(ExpertBlock(4, 2, 2048, 32), 2**19 + 70), (ExpertBlock(1100, 2, 2048, 512), 600)]
)
def test_offsets_past_two_to_the_31(block, tokens):
    inputs = block.inputs(tokens, "cuda")
    inputs["ids"][-8:, 0] = block.experts - 1
    last = {name: tensor[-8:] if at < 3 else tensor for at, (name, tensor) in enumerate(inputs.items())}
    for own in inputs, last:
        out = block.op(own)(*own.values())[0]
        torch.testing.assert_close(out[-8:], block.plain(last), rtol=0.02, atol=0.02)
