"""The prefilters' questions: what the names and sizes of a graph's calls tell, before any is lifted.

Lifting a node costs far more than these questions. A search asks them first, so a graph
with nothing to fuse is hardly lifted at all. They may only rule out what the search itself would.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from fusion_backend.ir import algebra
from fusion_backend.matching.graph import Value
from fusion_backend.matching.lifting import array

Item = TypeVar("Item")

SDPA = "scaled_dot_product_attention"
PRODUCTS = frozenset(
    {"matmul", "mm", "bmm", "mv", "dot", "linear", "addmm", "baddbmm", "addmv", "addbmm", "tensordot", "einsum", SDPA}
)  # fmt: skip
SOFTMAXES = frozenset({"softmax", "_softmax", "log_softmax", "_log_softmax", "logsumexp"})
NORMS = frozenset({"norm", "linalg_vector_norm", "rms_norm", "layer_norm", "var", "std"})
TOTALS = frozenset({"sum", "mean"})
LOSSES = frozenset({"nll_loss_forward", "nll_loss2d_forward"})
SUMS = PRODUCTS | SOFTMAXES | NORMS | TOTALS | LOSSES  # every op whose rule has a sum
EXPONENTIALS = SOFTMAXES | {"exp", "exp2", "softplus", "log_sigmoid"}
SCALINGS = frozenset({"mul", "div", "neg", "square", "pow", "reciprocal"})
_LINEAR = frozenset({"mul", "div", "neg"})
WRITES = frozenset({"copy", "fill", "index_put", "index_copy", "slice_scatter", "select_scatter"})
_FILLS = frozenset(
    form.format(name) for name in ("zeros", "ones", "full", "empty") for form in ("new_{}", "{}_like")
)
# Views, copies, gathers and casts.
MOVES = frozenset(array.MOVES)

FARTHEST = 256  # values looked at for one question


def only(value: Value, operations: frozenset[str] = frozenset()) -> bool:
    """Whether `value` is computed, and by nothing but moves and `operations`."""
    return not value.is_input and value.operations - MOVES <= operations


def joins_several(value: Value) -> bool:
    """Whether `value` puts several tensors together. A `cat` of one, as einops's `pack` makes, is only a copy."""
    return bool(value.operations & {"cat", "stack"}) and len(value.operands) > 1


def fills(value: Value) -> bool:
    """Whether `value` is a constant that takes only its shape or its dtype from another, as `zeros_like` does."""
    return bool(value.operations & _FILLS) and only(value, _FILLS)


def nearby(
    starts: Iterable[Item], step: Callable[[Item], Iterable[Item]], most: float = FARTHEST
) -> list[Item]:
    """`starts` and what repeated `step`s reach from them, nearest first, until there are `most`."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for value in found:
        for other in step(value) if len(found) < most else ():
            if other not in seen:
                seen.add(other)
                found.append(other)
    return found


def origins(value: Value, through: frozenset[str] = frozenset()) -> list[Value]:
    """`value`, and what it comes from by moves and the ops in `through`."""
    return nearby([value], lambda other: other.operands if only(other, through) else ())


def contracts(value: Value) -> bool:
    """Whether `value` is one of the `PRODUCTS` and sums. One over no index, or over size 1, only multiplies."""
    if not value.operations & PRODUCTS:
        return False
    may_only_multiply = value.operations & {"einsum", "matmul", "bmm"} and all(
        operand.count <= value.count for operand in value.operands
    )
    return not may_only_multiply or value.body is None or bool(algebra.reductions(value.body))


def may_multiply_and_sum(value: Value) -> bool:
    """Whether `value` may be a sum of products of two different tensors."""
    if value.operations & PRODUCTS:
        return True
    if not value.operations & TOTALS:
        return False
    sources = [value, *(source for operand in value.operands for source in origins(operand, _LINEAR))]
    return any(source.operations & {"mul", "einsum", "matmul", "bmm", "mm"} for source in sources)


def is_summed(value: Value) -> bool:
    """Whether a `sum` or a `mean` takes `value`, or a multiple of it."""
    after = nearby(value.users, lambda user: user.users if only(user, _LINEAR) else ())
    return any(user.operations & TOTALS for user in after)
