"""The logarithm of a decay that a function gives as a factor.

A factor that is data may be zero or negative, and one that has underflowed would give an infinite gradient. So a
logarithm is taken only of exponentials, sigmoids, and their powers and products, and from their arguments.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeGuard

import torch.nn.functional as F

from fusion_backend.patterns.recurrence.program import Applied, HoleNode


def has_one(factor: HoleNode) -> TypeGuard[Applied]:
    if not isinstance(factor, Applied):
        return False
    step, sources = factor.step, factor.sources
    match step.name, step.args[1:]:
        case "exp" | "exp2" | "sigmoid", _:
            return True
        case "rsub", [1]:
            return not step.kwargs and isinstance(sources[0], Applied) and sources[0].step.name == "sigmoid"
        case "pow" | "mul", [int(number) | float(number)]:
            return number > 0 and has_one(sources[0])
    return step.name == "mul" and all(map(has_one, sources))


def computed(factor: Any, value_of: Callable[[HoleNode], Any]) -> Any:
    """In float32, with the factor's shape."""
    step, operand = factor.step, factor.operands[0]
    if step.name == "rsub":  # 1 - sigmoid(x) is sigmoid(-x).
        [inner] = operand.hole.operands
        return F.logsigmoid(-operand.of(inner.of(value_of(inner.hole))).float())
    if step.name in ("pow", "mul"):
        first, *rest = (view.of(computed(view.hole, value_of)) for view in factor.operands)
        if step.name == "pow":
            return first * step.args[1]
        return first + (rest[0] if rest else math.log(step.args[1]))
    x = operand.of(value_of(operand.hole)).float()
    return F.logsigmoid(x) if step.name == "sigmoid" else x * math.log(2) if step.name == "exp2" else x
