"""Whether one spelling of a formula overflows or flushes to zero where another does not.

Both are evaluated at the same few thousand magnitudes, drawn from each argument's whole range. One number stands
for all the elements of a tensor, so shapes cost nothing. Only exponents are modelled: nothing is rounded.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fusion_backend._torch import eager
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.pointwise import POINTWISE
from fusion_backend.ir.term import Term

_DRAWS = 8192
_MODERATE = 8  # Half of the draws lie within this many powers of two of 1, where activations bend.
_CANCELLED = 1 / 16  # of one term: what is left of a sum whose terms cancel
_FEWEST_BITS = 5
_SYMBOLIC_SIZE = 1024
_FLOAT64 = 2.0**200  # stands for float64's range, to leave room for the exact values beyond it


def stored(term: Term, dtype: torch.dtype) -> Term:
    """`term` as an element of a tensor that eager writes to memory. Inside one op it computes in float32."""
    return Term("stored", (term,), dtype)


def keeps_range(original: Term, rewritten: Term, gradients: bool) -> bool:
    """Whether `rewritten` has its exact value wherever `original` has, with all intermediates in range.

    A subnormal intermediate of `rewritten` is in range while it has some digits left. With `gradients` it must
    be nearly normal: by as much as a value is smaller than in `original`, its gradient is larger.
    """

    def smallest(dtype: torch.dtype) -> float:
        normal = _limits(dtype)[0]
        return normal / 4 if gradients else normal * min(torch.finfo(dtype).eps * 2**_FEWEST_BITS, 1)

    with eager.without_modes():
        generator = torch.Generator().manual_seed(0)
        tensors = dict.fromkeys(read.tensor for read in tm.reads(original, rewritten))
        draws = {tensor: _draw(tensor.dtype, generator) for tensor in tensors}
        holds = _error(original, draws, lambda dtype: _limits(dtype)[0]) <= 2.0**-10
        return not (holds & ~(_error(rewritten, draws, smallest) <= 2.0**-_FEWEST_BITS)).any()


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    """The smallest normal number and the largest. bfloat16 counts as float32."""
    info = torch.finfo(torch.float32 if dtype == torch.bfloat16 else dtype)
    return (1 / _FLOAT64, _FLOAT64) if dtype == torch.float64 else (info.tiny, info.max)


def _draw(dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    place, sign, kind = torch.rand(3, _DRAWS, generator=generator, dtype=torch.float64, device="cpu")
    if not dtype.is_floating_point:
        return (place * (2 if dtype == torch.bool else 128)).floor()
    low, high = map(math.log2, _limits(dtype))
    moderate = ((2 * place - 1) * _MODERATE).clamp(low, high)
    return torch.where(kind < 0.5, moderate, low + place * (high - low)).exp2().copysign(sign - 0.5)


def _error(
    root: Term, draws: Mapping[Any, torch.Tensor], smallest: Callable[[torch.dtype], float]
) -> torch.Tensor:
    """For each draw, the relative error that the dtypes' ranges cause; NaN if the result is not finite."""

    def limited(value: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        value = torch.where(value.abs() < smallest(dtype), 0.0, value)
        return torch.where(value.abs() > _limits(dtype)[1], value * math.inf, value)

    exact, found = _evaluate(root, draws, lambda value, dtype: value), _evaluate(root, draws, limited)
    return torch.where((found == exact) & exact.isfinite(), 0.0, (found / exact - 1).abs())


def _evaluate(
    root: Term,
    draws: Mapping[Any, torch.Tensor],
    limited: Callable[[torch.Tensor, torch.dtype], torch.Tensor],
) -> torch.Tensor:
    values: dict[Term, torch.Tensor] = {}
    partial: dict[Term, torch.Tensor] = {}  # additions before they are limited: a sum may be reordered
    for term in tm.walk([root]):
        adds = term.op in ("add", "sub")
        args = [partial.get(arg, values[arg]) if adds else values[arg] for arg in term.args]
        value = draws[term.tensor] if term.op == "read" else _apply(term, args).double()
        if adds or (term.op == "stored" and term.args[0] in partial):
            partial[term] = value if adds else partial[term.args[0]]
        if term.dtype.is_floating_point and term.op != "read":
            is_stored = term.op in ("stored", "cast") or term.dtype == torch.float64
            value = limited(value, term.dtype if is_stored else torch.float32)
        values[term] = value
    return values[root]


def _apply(term: Term, args: Sequence[torch.Tensor]) -> torch.Tensor:
    if term.op in ("const", "index"):
        number = term.detail if term.op == "const" else _typical(term.detail)
        return torch.tensor(number, dtype=torch.float64, device="cpu")
    if term.op == "sum":  # With random signs, n terms add up to about √n of them. In some draws they cancel.
        usual = args[0] * math.sqrt(_typical(ix.numel(axis.size for axis in term.detail)))
        return torch.where(torch.arange(_DRAWS, device="cpu") % 4 == 0, args[0] * _CANCELLED, usual)
    if term.op == "where":
        return torch.where(args[0] != 0, args[1], args[2])
    if term.op.startswith(("bitwise", "shift")):
        return POINTWISE[term.op].torch(*(arg.long() for arg in args))
    if term.op in POINTWISE:
        return POINTWISE[term.op].torch(*args)
    return args[0] if args else torch.ones((), device="cpu")  # a cast, an extreme, or an op without a rule


def _typical(index: ix.Expr) -> int:
    return compute(index, lambda symbol: 0 if isinstance(symbol, ix.Axis) else _SYMBOLIC_SIZE)
