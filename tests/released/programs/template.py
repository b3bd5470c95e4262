"""A pattern whose replacement is a template op: the manual's example."""

from dataclasses import dataclass
from pathlib import Path

import torch

import fusion_backend
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index, term
from fusion_backend.testing import assert_fuses, compile_kernels, through_inductor

TEMPLATE = Path(__file__).with_name("pointwise.py.jinja")
SIZE = index.size_symbol("size")


@dataclass(frozen=True)
class SwiGLU(TemplateOp, name="released_swiglu"):
    dtype: torch.dtype

    @property
    def inputs(self):
        return [Buffer("gate", (SIZE,), self.dtype), Buffer("up", (SIZE,), self.dtype)]

    @property
    def outputs(self):
        return [Buffer("out", (SIZE,), self.dtype)]

    def plan(self, planner):
        i, (gate, up), [out] = index.Axis("i", SIZE), self.inputs, self.outputs
        code = Tile(planner, {i: 1024}).store({out[i]: gate[i] * term.apply("sigmoid", gate[i]) * up[i]})
        planner.launch(TEMPLATE, [index.ceildiv(SIZE, 1024)], code=code)


def fused(gate, up):
    return SwiGLU(gate.dtype)(gate.flatten(), up.flatten())[0].view(gate.shape)


@fusion_backend.register_pattern(
    name="swiglu",
    example_inputs=lambda: (torch.randn(8), torch.randn(8)),
    replacement=fused,
    when=lambda gate, up: gate.shape == up.shape or "its operands differ in shape.",
)
def swiglu(gate, up):
    return torch.nn.functional.silu(gate) * up


try:
    with through_inductor() as modules:
        assert_fuses(
            lambda g, u: u * g / (1 + torch.exp(-g)), *torch.randn(2, 3, 100), patterns=["swiglu"], rtol=1e-6
        )
finally:
    fusion_backend.unregister_pattern("swiglu")
assert "def pointwise(" in modules[0]
[binary] = compile_kernels(fused, *torch.empty(2, 4096), capability=80)
assert not binary.spilled_bytes
