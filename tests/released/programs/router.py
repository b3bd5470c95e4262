"""A skeleton with a hole over each row: the manual's tutorial, in training and under batch invariance too."""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir.evaluate import on_tensors
from fusion_backend.ir.index import Axis
from fusion_backend.skeleton import Group, Hole, Index, Operand, RowTerms, Sum, skeleton
from fusion_backend.testing import assert_fuses

TEMPLATE = Path(__file__).with_name("router.py.jinja")
t, h, e = Group("token"), Index("column"), Index("expert", max=256)


@skeleton
def router(x: Operand, weight: Hole, scores: Hole):
    squares, logits = Sum(h, x[t, h] * x[t, h]), Sum(h, weight[e, h] * x[t, h])
    return scores(squares, logits)[t, ...]


@dataclass(frozen=True)
class Router(TemplateOp, name="released_router"):
    terms: RowTerms

    @property
    def inputs(self):
        return self.terms.inputs

    @property
    def outputs(self):
        return [element.tensor for element, _ in self.terms.results]

    def plan(self, planner):
        (x, weight, *_), results = self.inputs, dict(self.terms.results)
        sums = planner.workspace("sums", self.terms.sums.shape, torch.float32)
        token, expert, column = map(Axis, ("token", "expert", "column"), (x.shape[0], *weight.shape))
        tile = Tile(planner, {expert: block_for(expert.size), column: 32})
        planner.launch(
            TEMPLATE, [token.size], tile=tile, width=column.size, x=x[token, column], weight=weight[expert, column],
            logit=sums[token, expert], square=sums[token, expert.size],
            hole=tile.sibling({}, results.values()).store(results),
        )  # fmt: skip

    def reference(self, x, weight, *others):
        sums = torch.cat([x.float() @ weight.float().T, x.float().square().sum(1, keepdim=True)], 1)
        evaluate = on_tensors([*self.inputs, self.terms.sums], [x, weight, *others, sums])
        return [evaluate(value, element.indices).to(element.dtype) for element, value in self.terms.results]

    def as_batch_invariant(self):
        return self


@router.lower("router", priority=10)
def lower(match):
    yield match.replace(Router(match.for_op()))


def route(x, gain, weight, bias):
    scores = F.linear(F.rms_norm(x, gain.shape, gain), weight).sigmoid()
    return scores, (scores + bias).topk(2).indices


inputs = torch.randn(2, 3, 64), torch.rand(64), torch.randn(16, 64) / 8, torch.rand(16)
try:
    report = assert_fuses(route, *inputs, patterns=["router"], atol=1e-6)
    weight = inputs[2].requires_grad_()
    options = {"fusion.interpret": True, "fusion.batch_invariant": True}
    trained = fusion_backend.explain(route, options=options)(*inputs)
finally:
    fusion_backend.unregister_pattern("router")
assert "tl.sigmoid" in report.kernels[0].source
assert [match.pattern for match in trained.matches] == ["router"]
assert not trained.misses
torch.testing.assert_close(
    *(torch.autograd.grad(scores.sum(), weight) for scores, _ in (trained.output, route(*inputs)))
)
