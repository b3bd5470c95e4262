"""Kernels that move blocks through tensor descriptors."""

import dataclasses
from pathlib import Path

import pytest
import torch

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Descriptor
from fusion_backend.ir import index as ix
from fusion_backend.testing import compile_kernels, through_inductor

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


def test_the_copy_engine_moves_the_blocks():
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
