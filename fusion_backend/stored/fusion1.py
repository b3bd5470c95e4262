"""The format `fusion1`, in which version 0.1 stored each call of `ops` as a template op with its key.

Such a key lists the fields of that version's classes, in order. Here it is read as plain tuples, and the arguments of
the call are picked out of them. So this module describes those old classes, and must not follow today's.
"""

from __future__ import annotations

import functools
import json
import string
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusion_backend.codegen import keys
from fusion_backend.codegen.op import MIGRATIONS, TemplateOp, define
from fusion_backend.codegen.plan import Planner
from fusion_backend.stored import fusion2

# From `fusion2` or its custom ops, and the old op's inputs, to the old op's outputs.
Call = Callable[..., list[Tensor]]


class _Migrated(TemplateOp):
    has_plan = False
    inputs = outputs = ()

    def __init__(self, call: Call) -> None:
        self._call = call

    def plan(self, planner: Planner) -> None:
        raise TypeError("a migrated op has no kernels of its own")

    def run(self, tensors: Sequence[Tensor], sizes: Sequence[int] = ()) -> list[Tensor]:
        return self._call(fusion2, *tensors)

    def run_fake(self, tensors: Sequence[Tensor], sizes: Sequence[int]) -> list[Tensor]:
        return self._call(torch.ops.fusion2, *tensors)

    def reference(self, *tensors: Tensor) -> Sequence[Tensor]:
        return fusion2.differentiated(self.run, tensors)


def migrated(key: str) -> TemplateOp | None:
    """None for a user's own op."""
    with keys.reading():
        rows, values = keys.rows(key), list[Any]()
        if (read := _OPS.get(rows[-1][1].removeprefix("fusion_backend.lowerings."))) is None:
            return None
        for kind, detail, *parts in rows:
            values.append(_VALUES[kind](detail, *(values[part] for part in parts)))
        return _Migrated(read(*values[-1]))


class _Term(NamedTuple):
    op: str
    dtype: torch.dtype
    detail: Any  # a constant's number; a read's buffer and indices
    args: tuple[_Term, ...]

    def at(self, *path: int) -> _Term:
        """The term that is reached by taking these arguments in turn."""
        return functools.reduce(lambda term, which: term.args[which], path, self)


class _Axis(NamedTuple):
    name: str
    size: int | None  # None if it is symbolic


_VALUES: dict[str, Callable[..., Any]] = {
    "constant": json.loads,
    "float": float.fromhex,
    "word": str,
    "dtype": lambda name: getattr(torch, name),
    "number": lambda _, numerator, denominator: numerator // denominator,
    "term": lambda _, op, dtype, detail, *args: _Term(op, dtype, detail, args),
    "axis": lambda _, name, size: _Axis(name, size),
    **dict.fromkeys(("tuple", "dataclass"), lambda _, *items: items),
    **dict.fromkeys(("symbol", "arithmetic"), lambda *_: None),
}


def _attention(
    buffers: Any, axes: Sequence[_Axis], _caches: Any, _channels: Any, segments: Any, *rest: Any
) -> Call:
    """The score is `where(token < used, product * scale * ks, -inf)`."""
    [(_, _, _, score, _, _)], (_, _, _, _, parts, _, _) = segments, rest
    scale, shape = score.at(1, 0, 1).detail, [axis.size for axis in axes[1:]]
    return lambda ops, q, *cache: [ops.attention(q, *cache, parts, scale).view(q.shape[0], *shape)]


def _contraction(buffers: Any, product: Any, result: _Term, *_: Any) -> Call:
    """A dimension of size 1 has the index 0 in place of an axis."""
    left, right, kept, _, _, _, _, is_invariant, _, _ = product
    if is_invariant:
        return lambda ops, a, b, bias=None: [ops.matmul_persistent(a, b, bias)]
    indices = left.detail[1], right.detail[1], kept
    axes = dict.fromkeys(axis for own in indices for axis in own if axis)
    letters = dict(zip(axes, string.ascii_letters, strict=False))
    expr = "{},{}->{}".format(*("".join(letters[axis] for axis in own if axis) for own in indices))

    def squeezed(tensor: Tensor, own: Sequence[Any]) -> Tensor:
        return tensor.squeeze([at for at, axis in enumerate(own[len(own) - tensor.dim() :]) if not axis])

    def call(ops: Any, *tensors: Tensor) -> list[Tensor]:
        a, b, *addend = map(squeezed, tensors, indices)
        out = ops.einsum(expr, a, b, addend[0] if addend else None, result.dtype)
        sizes = iter(out.shape)
        return [out.view([next(sizes) if axis else 1 for axis in kept])]

    return call


def _row_sum(layout: Any, dtype: torch.dtype, correction: float | None, *_: Any) -> Call:
    """Of `[outer, length, inner]`. With no `correction` it is a sum, which a very long `log_softmax` took."""

    def call(ops: Any, rows: Tensor) -> list[Tensor]:
        mean = ops.mean_dim(rows, [1], True, dtype)
        return [mean * rows.shape[1] if correction is None else mean]

    return call


def _log_softmax(*_: Any) -> Call:
    return lambda ops, rows: [ops.log_softmax(rows, 1)]


def _mhc_pre(
    operands: Any,
    parameters: Any,
    gates: Any,
    pre: _Term,
    dtype: torch.dtype,
    trains: bool,
    splits: Any,
    *_: Any,
) -> Call:
    """The terms are as follows, and each Sinkhorn round but the first divides twice:

    pre  = sigmoid(product * rsqrt(squares / size + rms_eps) * scale + base) + pre_eps
    post = sigmoid(...) * post_mult
    comb = softmax(...) + eps;  comb = comb / (sum(comb) + eps);  ...
    """
    (_, post, _), (_, comb, _) = gates
    divisions = 0
    while comb.op == "div":
        comb, divisions = comb.at(0), divisions + 1
    numbers = [term.detail for term in (pre.at(0, 0, 0, 0, 1, 0, 1), pre.at(1), comb.at(1), post.at(1))]

    def call(ops: Any, residual: Tensor, fn: Tensor, scale: Tensor, base: Tensor) -> list[Tensor]:
        post, *others = ops.mhc_pre_big_fuse(
            residual, fn, scale, base, *numbers, (divisions + 1) // 2, splits
        )
        # In training the op also returned sums, which only its own backward pass read.
        unread = [post.new_zeros(residual.shape[0], fn.shape[0] + 1)] if trains else []
        return [post.squeeze(-1), *others, *unread]

    return call


def _mhc_post(*_: Any) -> Call:
    return lambda ops, residual, layer_output, post, comb: [ops.mhc_post(layer_output, residual, post, comb)]


_OPS: dict[str, Callable[..., Call]] = {
    "attention.op:Attention:": _attention,
    "einsum.contraction:Contraction:": _contraction,
    "invariant.rows:RowSum:": _row_sum,
    "invariant.rows:Softmax:": _log_softmax,
    "mhc.pre:MhcPre:": _mhc_pre,
    "mhc.post:MhcPost:": _mhc_post,
}

MIGRATIONS["fusion1"] = migrated
for _name in ("attention", "einsum", "row_sum", "softmax", "mhc_pre", "mhc_post"):
    define(_name)  # whatever today's ops are called
