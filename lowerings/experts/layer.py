"""A layer of routed experts in index notation.

A *pair* is a token with one of its choices. It goes through its expert's two products. A token's pairs are added up.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.products.tiles import SHORTEST_DECODED_STEP
from fusion_backend.codegen.tile import unsupported
from fusion_backend.ir import codes
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term

MOST_EXPERTS = 4096  # A program of the sort holds a count for each.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Matmul:
    """The product of each pair's row with its expert's `weight`, a term of the expert, `column` and `summed`."""

    name: str
    weight: Term
    column: Axis
    summed: Axis

    @property
    def totals(self) -> Buffer:
        """The placeholder for one pair's sums."""
        return Buffer(self.name, (self.column.size,), torch.float32)

    def at(self, column: Expr) -> Term:
        return self.totals[column]

    @property
    def decodes(self) -> bool:
        return bool(codes.stored(self.weight))

    def transposed(self, name: str) -> Matmul:
        return Matmul(name, self.weight, self.summed, self.column)

    def parts(self, feature: Axis, *holes: Term) -> tuple[Expr, ...] | None:
        """The columns that `holes` read for each `feature`: itself, one in each half, or two neighbours."""
        read = {own for own in tm.reads(*holes) if own.tensor == self.totals}
        for parts in ((feature,), (feature, feature.size + feature), (2 * feature, 2 * feature + 1)):
            if self.column.size == len(parts) * feature.size and read <= set(map(self.at, parts)):
                return parts
        return None


@dataclass(frozen=True)
class Routes:
    """Which expert each pair goes to. One whose `chosen` is outside the experts is dropped."""

    token: Axis
    choice: Axis
    expert: Axis
    chosen: Term

    @property
    def pairs(self) -> Expr:
        return self.token.size * self.choice.size

    @property
    def pair(self) -> Expr:
        """A pair's row in a buffer that is in the tokens' order."""
        return self.token * self.choice.size + self.choice

    @property
    def place(self) -> Axis:
        """A pair's row in a buffer that keeps each expert's pairs together."""
        return Axis("place", self.pairs)

    @property
    def is_routed(self) -> Term:
        chosen = tm.cast(self.chosen, torch.int64)
        is_early = tm.apply("lt", chosen, int(self.expert.size))
        return tm.apply("logical_and", tm.apply("ge", chosen, 0), is_early)

    def expert_or(self, dropped: int) -> Term:
        """A pair's expert in 32 bits."""
        return tm.where(self.is_routed, tm.cast(self.chosen, torch.int32), dropped)

    def at_own_expert(self, term: Term) -> Term:
        """`term` at each pair's expert. A dropped pair reads the first."""
        return tm.substitute(term, {self.expert: tm.SafeLookup(self.expert_or(0), self.expert.size)})

    def at_pair(self, term: Term, pair: str = "pair") -> Term:
        """`term` for a kernel that has the variables `expert` and `pair`."""
        at = ix.flattened([self.token, self.choice], Axis(pair, self.pairs))
        return tm.substitute(term, at | {self.expert: Axis("expert", self.expert.size)})


@dataclass(frozen=True)
class ExpertLayer:
    """`x` goes through `ups`, `hidden` and `down`, and `result` is summed over the choices."""

    token: Axis
    choice: Axis
    expert: Axis
    chosen: Term  # of the token and the choice
    x: Term  # a read, at the token, perhaps the choice, and the axis that `ups` sum
    ups: tuple[Matmul, ...]
    hidden: Term  # the activation, at `down.summed`
    down: Matmul
    result: Term  # at `down.column`
    dtype: torch.dtype  # of the products
    out_dtype: torch.dtype
    dropped: Term | None = None  # what a dropped pair adds, if not 0. It has no gradient.
    tf32: bool = False

    @property
    def routes(self) -> Routes:
        return Routes(self.token, self.choice, self.expert, self.chosen)

    @property
    def matmuls(self) -> tuple[Matmul, ...]:
        return (*self.ups, self.down)

    @property
    def decodes(self) -> bool:
        return any(matmul.decodes for matmul in self.matmuls)

    @property
    def terms(self) -> list[Term]:
        dropped = [self.dropped] if self.dropped else []
        return [self.chosen, self.x, self.hidden, self.result, *dropped, *(m.weight for m in self.matmuls)]

    def mapped(self, change: Callable[[Term], Term]) -> ExpertLayer:
        *ups, down = (dataclasses.replace(own, weight=change(own.weight)) for own in self.matmuls)
        return dataclasses.replace(
            self, chosen=change(self.chosen), x=change(self.x), ups=tuple(ups), hidden=change(self.hidden),
            down=down, result=change(self.result), dropped=self.dropped and change(self.dropped),
        )  # fmt: skip

    def up_columns(self, up: Matmul) -> tuple[Expr, ...]:
        parts = up.parts(self.down.summed, self.hidden)
        assert parts is not None, "see `objection`"
        return parts

    def objection(self, trains: bool) -> str | None:
        """Why the kernels cannot run this layer, or None."""
        sizes = [
            self.choice.size,
            self.expert.size,
            *(a.size for m in self.matmuls for a in (m.column, m.summed)),
        ]
        if not ix.is_static(*sizes) or 0 in sizes:
            return "a size other than the number of tokens is symbolic or 0. Keep the experts' shapes static to fuse."
        if self.expert.size > MOST_EXPERTS:
            return f"it has more than {MOST_EXPERTS} experts."
        if self.dtype not in _DTYPES:
            return f"its products are in {self.dtype}. Use bfloat16, float16 or float32 to fuse."
        if reason := unsupported(*self.terms):
            return reason
        found = [up.parts(self.down.summed, self.hidden) or () for up in self.ups]
        if not all(found) or sum(map(len, found)) > 2 or len({up.decodes for up in self.ups}) > 1:
            return (
                "the activation reads the first product other than whole, in halves or in alternate columns, "
                "or only one of its two weights is quantised."
            )
        if self.down.parts(self.down.column, self.result) is None:
            return "the code after the second product mixes its columns."
        if any(m.decodes and m.summed.size % SHORTEST_DECODED_STEP for m in self.matmuls):
            return f"a quantised weight's width is no multiple of {SHORTEST_DECODED_STEP}. Pad it to fuse."
        return self._objection_to_training() if trains else None

    def _objection_to_training(self) -> str | None:
        if any(m.decodes and m.column.size % SHORTEST_DECODED_STEP for m in self.matmuls):
            return f"a quantised weight's height is no multiple of {SHORTEST_DECODED_STEP}. Pad it to fuse."
        split = scale_and_rest(self.result, self.down.at(self.down.column))
        if split is None or self.down.column in split[0].free:
            return (
                "in training, the second product may only be scaled for each token and choice, and be added to. "
                "Move other code after the sum to fuse."
            )
        for read in tm.reads(self.hidden, self.result):
            is_of_pairs = not read.free.isdisjoint([self.token, self.choice])
            is_mixed = is_of_pairs and not read.free.isdisjoint([self.expert, self.down.summed])
            if read.dtype.is_floating_point and (is_mixed or read.args):
                return (
                    "in training, the code around the products may read tensors of the experts or of the choices, "
                    "and no other. Gather the routing weights first to fuse."
                )
        return None


def scale_and_rest(result: Term, total: Term) -> tuple[Term, Term | None] | None:
    """`result` as `scale · total + rest`, without its roundings. None if it has no such form."""

    def split(
        term: Term, found: Sequence[tuple[Term | None, Term | None] | None]
    ) -> tuple[Term | None, Term | None] | None:
        if term is total:
            return tm.const(1.0, torch.float32), None
        args = [own for own in found if own is not None]
        if len(args) < len(found):
            return None
        varying = [at for at, (scale, _) in enumerate(args) if scale is not None]
        if not varying:
            return None, term
        if term.op == "cast" and term.dtype.is_floating_point:
            return args[0]
        if term.op in ("add", "sub"):
            scale, rest = (_combined(term.op, a, b) for a, b in zip(*args, strict=True))
            return scale, rest
        if term.op == "neg" or (term.op == "mul" and len(varying) == 1) or (term.op, varying) == ("div", [0]):
            [at] = varying
            scale, rest = (
                part and _applied(term.op, [*term.args[:at], part, *term.args[at + 1 :]]) for part in args[at]
            )
            return scale, rest
        return None

    [found] = tm.fold([result], split)
    return (found[0], found[1]) if found and found[0] else None


def _combined(op: str, a: Term | None, b: Term | None) -> Term | None:
    if a and b:
        return tm.apply(op, a, b)
    return -b if b and op == "sub" else a or b


def _applied(op: str, args: Sequence[Term]) -> Term:
    others = [arg for arg in args if arg is not tm.const(1.0, torch.float32)]
    return tm.cast(others[0], torch.float32) if op == "mul" and len(others) == 1 else tm.apply(op, *args)
