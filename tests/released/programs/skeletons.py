"""The other forms of a skeleton, and searches of the user's own."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

import fusion_backend
from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index
from fusion_backend.skeleton import Either, Exp, Group, Hole, Index, Miss, Operand, Optional, Sum, skeleton
from fusion_backend.testing import assert_fuses

t, m, n, k = map(Group, ("token", "row", "column", "summed"))
h, r = Index("width"), Index("rank", max=4)
i, j = Index("i", size="streams", max=4), Index("j", size="streams", max=4)


@skeleton
def low_rank_update(x: Operand, a: Hole, b: Operand, gain: Hole):
    update = Sum(r, a[t, r] * b[r, h])
    return Either(x[t, h] + update, gain[h] * x[t, h] + update)


@dataclass(frozen=True)
class Update(TemplateOp, name="released_update"):
    inputs: tuple = ()

    @property
    def outputs(self):
        return [Buffer("out", self.inputs[0].shape, torch.float32)]

    def plan(self, planner):
        (x, a, b), [out] = self.inputs, self.outputs
        token, column = index.Axis("token", x.shape[0]), index.Axis("column", x.shape[1])
        value = sum((a[token, rank] * b[rank, column] for rank in range(b.shape[0])), x[token, column])
        tile = Tile(planner, {column: block_for(column.size)})
        code = tile.store({out[token, column]: value})
        planner.launch(Path(__file__).with_name("rows.py.jinja"), [token.size], tile=tile, code=code)


@low_rank_update.lower("update", priority=5, when=lambda match: "gain" not in match.buffers)
def lower(match):
    buffers = tuple(match.buffers[name] for name in "xab")
    yield match.replace(Update(buffers)) if buffers[2].shape[0] == 2 else Miss(match.at, "its rank is not 2.")


def update(x, a, b):
    return x + a @ b


try:
    assert_fuses(
        update, torch.randn(5, 8), torch.randn(5, 2), torch.randn(2, 8), patterns=["update"], atol=1e-6
    )
    report = assert_fuses(
        update, torch.randn(5, 8), torch.randn(5, 3), torch.randn(3, 8), patterns=[], atol=1e-6
    )
finally:
    fusion_backend.unregister_pattern("update")
assert [(miss.pattern, miss.reason) for miss in report.misses] == [("update", "its rank is not 2.")]


@skeleton
def product(a: Hole, b: Hole, epilogue: Hole):
    return epilogue(Sum(k, a[m, k] * b[n, k]))[m, n]


@skeleton
def mixing(streams: Operand, weight: Hole, gates: Hole, mix: Hole):
    x = streams[t, i, h]
    sums = Sum((i, h), x * x), Sum((i, h), weight[j, i, h] * x)
    return gates(*sums)[t, ...], Optional(Sum(i, mix(*sums)[t, i] * x))


@skeleton
def attention(query: Hole, key: Hole, value: Hole, score: Hole, result: Hole):
    weight = Exp(score(Sum(k, query[m, k] * key[t, k]))[m, t])
    return result(Sum(t, weight * value[t, n]), Sum(t, weight))[m, n]


seen = []


@fusion_backend.register_search("survey", priority=5)
def survey(graph):
    def note(match):
        seen.append(all(match.factored(epilogue) for epilogue in match.epilogues()))
        yield Miss(match.at, "it is only counted.")

    seen.append(attention.may_be_in(graph))
    yield from product.search(graph, note, lambda match: True)


try:
    report = fusion_backend.explain(lambda a, b: (a @ b.T).relu(), options={"fusion.interpret": True})(
        *torch.randn(2, 4, 8)
    )
finally:
    fusion_backend.unregister_pattern("survey")
assert seen == [False, True]
assert [miss.reason for miss in report.misses if miss.pattern == "survey"] == ["it is only counted."]

with pytest.raises(ValueError, match="malformed"):

    @skeleton
    def alone(x: Operand):
        return x[t, h]
