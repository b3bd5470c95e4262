"""The op behind the pattern `projection`. It is for inference, and has no gradient."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.ir.index import Expr
from fusion_backend.lowerings.projection import kernel
from fusion_backend.lowerings.projection.group import SharedInput


@dataclass(frozen=True)
class Projection(TemplateOp, name="projection"):
    buffers: tuple[Buffer, ...]
    group: SharedInput
    results: tuple[Buffer, ...]
    caches: tuple[Buffer, ...] = ()  # Some results go to a few places in these.
    symbols: tuple[Expr, ...] = ()
    most_tokens: int = 0  # that a symbolic number of them is planned for. More are slow, but right.

    @property
    def inputs(self) -> Sequence[Buffer]:
        return (*self.buffers, *self.caches)

    @property
    def outputs(self) -> Sequence[Buffer]:
        return self.results

    @property
    def updated(self) -> Sequence[Buffer]:
        return self.caches

    @property
    def sizes(self) -> Sequence[Expr]:
        return self.symbols

    def plan(self, planner: Planner) -> None:
        kernel.plan(planner, self.group, self.most_tokens)
