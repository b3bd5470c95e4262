"""When a finite mask, such as `finfo.min`, is certain to leave a key a weight of 0.

A key is *hidden* if a mask adds `hiding_value` or less to its score, or puts that in the score's place. Its
weight is 0 if the row has a live key, and the rest of the two scores cannot make up the difference. So a row skips
its hidden keys only if

- each of its biases either hides a key or is small, which `MaskSummary` checks;
- what remains of its scores is small. That follows from the code where a constant scale or a soft cap comes last,
  and otherwise from the largest elements of the keys.

Any other row reads all its keys. The bounds are for finite data: NaN at a hidden key need not reach the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import Evaluator
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import Segment, element

# As shares of a mask's depth. Twice their sum leaves 1%, which is more than the 104 at which exp underflows.
SMALL_BIASES, SMALL_SCORES = 0.125, 0.37
_LARGEST = torch.finfo(torch.float32).max
_AT_MOST_ONE = ("tanh", "rough_tanh", "sigmoid", "sin", "cos")


def hiding_value(dtype: torch.dtype) -> float:
    """`finfo.min`. A float32 mask may have been widened from bfloat16, whose range is a little shorter."""
    return max(torch.finfo(dtype).min, torch.finfo(torch.bfloat16).min)


def bound_from_code(score: Term) -> float:
    """A bound on the magnitude of `score` that holds for any finite data."""
    parts: Any = score.op, *score.args
    match parts:
        case ("const",):
            return abs(score.detail)
        case ("cast" | "detach", x):
            return bound_from_code(x)
        case ("mul", x, Term(op="const", detail=scale)) | ("mul", Term(op="const", detail=scale), x):
            return bound_from_code(x) * abs(scale)
        case "add" | "sub", a, b:
            return bound_from_code(a) + bound_from_code(b)
    return 1.0 if score.op in _AT_MOST_ONE else math.inf if has_infinity(score) else _LARGEST


def has_infinity(term: Term) -> bool:
    return any(part.op == "const" and math.isinf(part.detail) for part in tm.walk([term]))


@dataclass(frozen=True)
class ScoreCheck:
    """An input of the op that says, for each row, whether its scores are small. PyTorch calls compute it."""

    element: Term
    value: Term

    @staticmethod
    def of(segment: Segment, score: Term, depth: float, by_row: Sequence[Axis]) -> ScoreCheck:
        value = tm.apply("lt", _bound_from_data(score, segment), SMALL_SCORES * depth)
        axes = [axis for axis in by_row if axis in value.free]
        return ScoreCheck(element(f"{segment.name}scores_are_small", axes, torch.bool), value)

    def tensor(self, evaluate: Evaluator) -> Any:
        return evaluate(self.value, self.element.indices)


def _bound_from_data(score: Term, segment: Segment) -> Term:
    """A bound on the magnitude of `score` over all the tokens of a row. It needs no product of a query with a key."""
    products = dict(zip(segment.products, segment.keys, strict=True))

    def magnitude(term: Term) -> Term:
        return tm.apply("abs", tm.cast(term, torch.float32))

    def largest_finite(term: Term) -> Term:
        finite = tm.where(tm.apply("lt", magnitude(term), math.inf), magnitude(term), 0.0)
        return tm.reduce("amax", [segment.token], finite)

    def has_product(term: Term) -> bool:
        return not products.keys().isdisjoint(tm.walk([term]))

    def is_same_for_all_tokens(term: Term) -> bool:
        return segment.token not in term.free and not has_product(term)

    def combine(term: Term, bounds: list[Term]) -> Term:
        if product := products.get(term):
            return tm.reduce("sum", [product.axis], magnitude(product.left) * largest_finite(product.cached))
        if is_same_for_all_tokens(term):
            return magnitude(term)
        if term.op in _AT_MOST_ONE:
            return tm.const(1, torch.float32)
        if term.dtype.is_floating_point:
            match term.op:
                case "cast" | "detach" | "neg" | "abs":
                    return bounds[0]
                case "add" | "sub" | "maximum" | "minimum" | "where":
                    return bounds[-2] + bounds[-1]
                case "mul":
                    return bounds[0] * bounds[1]
                case "div" if is_same_for_all_tokens(term.args[1]):
                    return bounds[0] / bounds[1]
        return tm.const(math.inf, torch.float32) if has_product(term) else largest_finite(term)

    return tm.fold([score], combine)[0]
