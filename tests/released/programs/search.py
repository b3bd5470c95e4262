"""A search with a hole: a `tanh` of a vector, with whatever pointwise code comes before it."""

from dataclasses import dataclass
from pathlib import Path

import torch

import fusion_backend
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile, unsupported
from fusion_backend.ir import algebra, index, term
from fusion_backend.matching import inlining
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.inputs import Inputs
from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.testing import assert_fuses


@dataclass(frozen=True)
class Pointwise(TemplateOp, name="released_pointwise"):
    buffers: tuple[Buffer, ...]
    axis: index.Axis
    hole: term.Term

    @property
    def inputs(self):
        return self.buffers

    @property
    def outputs(self):
        return [Buffer("out", (self.axis.size,), self.hole.dtype)]

    def plan(self, planner: Planner):
        code = Tile(planner, {self.axis: 1024}).store({self.outputs[0][self.axis]: self.hole})
        template = Path(__file__).with_name("pointwise.py.jinja")
        planner.launch(template, [index.ceildiv(self.axis.size, 1024)], code=code)


def match_at(value: Value) -> Match:
    def build(builder: Builder):
        axis, inputs = index.Axis("i", value.shape[0]), Inputs()
        element = algebra.opened(value[axis])
        element, _ = inlining.inlined(element, value, must=inlining.is_pointwise, may=lambda _: False)
        if reason := unsupported(element):
            raise Unfusable(f"{reason}.")
        [hole] = inputs.take(element)
        result = inputs.call(Pointwise(inputs.buffers, inputs.axis(axis), hole), builder)[0]
        return {value: builder.shaped_like(value, result)}

    return Match(value, build)


@fusion_backend.register_search("squash", priority=5)
def find(graph: Graph):
    for value in graph:
        if "tanh" in value.operations:
            yield match_at(value) if len(value.shape) == 1 else Miss(value, "it is not a vector.")


def squash(x, y):
    return torch.tanh(x * 3 + y.flip(0).exp())


try:
    for dynamic in (False, True):
        report = assert_fuses(squash, *torch.randn(2, 50), patterns=["squash"], atol=1e-6, dynamic=dynamic)
        assert "tl.exp(" in report.kernels[0].source
    for inputs, words in ((torch.randn(2, 3, 4), "not a vector"), (torch.randn(2, 5).double(), "float64")):
        [miss] = assert_fuses(squash, *inputs, patterns=[], atol=1e-6).misses
        assert words in miss.reason
finally:
    fusion_backend.unregister_pattern("squash")
