"""Kernels that move blocks through tensor descriptors."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch
from torch._inductor import compile_fx

from fusion_backend import ops
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Descriptor
from fusion_backend.ir import index as ix
from fusion_backend.testing import assert_accurate, compile_kernels, interpret, through_inductor
from tests.support.alignment import moved

TOKENS = ix.size_symbol("tokens")


@dataclasses.dataclass(frozen=True)
class HeadsFirst(TemplateOp, name="heads_first"):
    inputs = (Buffer("x", (TOKENS, 2, 16), torch.float16),)
    outputs = (Buffer("out", (2, TOKENS, 16), torch.float16),)

    def plan(self, planner):
        [x], [out] = self.inputs, self.outputs
        token, head, one = planner.strides(x)
        descriptors = {
            "source": Descriptor(x, out.shape, (head, token, one), (1, 8, 16)),
            "target": Descriptor(out, out.shape, planner.strides(out), (1, 8, 16)),
        }
        template = Path(__file__).with_name("copy_blocks.py.jinja")
        planner.launch(template, [2, ix.ceildiv(TOKENS, 8)], descriptors=descriptors)


def sliced(tokens, device):
    return torch.randn(tokens, 2, 48, dtype=torch.float16, device=device)[:, :, 16:32]


def test_an_eager_call_follows_the_strides_and_stops_at_the_edge(device):
    for x in (sliced(11, device), sliced(11, device)):
        assert torch.equal(HeadsFirst()(x)[0], x.transpose(0, 1))


def test_tma_moves_the_blocks():
    [binary] = compile_kernels(HeadsFirst(), sliced(11, "cpu"))
    assert binary.ptx.count("cp.async.bulk.tensor") == 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_builds_the_descriptors(dynamic):
    op = HeadsFirst()
    call, key = torch.ops.fusion.heads_first, op.key
    compiled = torch.compile(lambda x: call([x[:, :, 16:32]], [], key)[0], backend="fusion", dynamic=dynamic)
    x = torch.randn(11, 2, 48, dtype=torch.float16)
    with through_inductor() as modules:
        assert torch.equal(compiled(x), x[:, :, 16:32].transpose(0, 1))
    assert modules[0].count("TensorDescriptor.from_tensor") == 2


class Projection(torch.nn.Module):
    """Its product is large enough to take descriptors."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.randn(64, 128, dtype=torch.bfloat16), requires_grad=False)

    def forward(self, x):
        return ops.matmul_persistent(x, self.weight)


def test_a_parameter_that_is_no_longer_aligned_is_copied():
    first, second, x = Projection(), Projection(), torch.randn(128, 64, dtype=torch.bfloat16)
    second.weight.data = moved(second.weight)
    fast = torch.compile(lambda layer, x: layer(x), backend="fusion")
    with through_inductor() as modules, interpret():
        results = [fast(first, x), fast(second, x)]
        first.weight.data = moved(first.weight)
        results.append(fast(first, x))
    assert [module.count("TensorDescriptor.from_tensor") > 0 for module in modules] == [True]
    for result, layer in zip(results, (first, second, first), strict=True):
        assert_accurate(result, x @ layer.weight, x.double() @ layer.weight.double())


def test_a_kernel_follows_each_copy_of_a_misaligned_input(monkeypatch):
    """The next launch may load that input before it waits. On a GPU, Inductor checks all inputs but parameters."""
    monkeypatch.setattr(compile_fx, "get_input_idxs_to_check", lambda inputs, _: [*range(len(inputs))])
    call, key = torch.ops.fusion.heads_first, HeadsFirst().key
    fast, x = torch.compile(lambda x: call([x], [], key)[0], backend="fusion"), torch.randn(11, 2, 16).half()
    with through_inductor() as modules:
        assert all(torch.equal(fast(own), x.transpose(0, 1)) for own in (x, moved(x)))
    copies = re.findall(r".*(?:copy_if_misaligned|clone_preserve_strides)\(.*", modules[0])
    assert copies
    assert all(".new_ones(1)" in line for line in copies)


@torch.library.custom_op("test_descriptors::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


def test_a_write_to_a_misaligned_buffer_reaches_both_it_and_the_kernel():
    call, key = torch.ops.fusion.heads_first, HeadsFirst().key

    def function(cache):
        before = call([cache], [], key)[0]
        increment(cache)
        return before, call([cache], [], key)[0]

    fast, cache = torch.compile(function, backend="fusion"), torch.randn(11, 2, 16, dtype=torch.float16)
    with through_inductor():
        for own in (cache.clone(), moved(cache)):
            before, after = fast(own)
            assert torch.equal(own, cache + 1)
            assert torch.equal(before, cache.transpose(0, 1))
            assert torch.equal(after, own.transpose(0, 1))
