"""A template op whose inputs and sizes are whatever its terms read."""

from __future__ import annotations

import abc
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import is_placeholder

TEMPLATES = Path(__file__).parent


class TermOp(TemplateOp):
    @property
    @abc.abstractmethod
    def terms(self) -> list[Term]:
        """Everything that its kernels evaluate."""

    @functools.cached_property
    def inputs(self) -> Sequence[Buffer]:
        return list(dict.fromkeys(read.tensor for read in tm.reads(*self.terms) if not is_placeholder(read)))

    @functools.cached_property
    def sizes(self) -> Sequence[Expr]:
        indices = [index for term in tm.walk(self.terms) for index in term.indices]
        shapes = [size for buffer in (*self.inputs, *self.outputs) for size in buffer.shape]
        used = [*indices, *shapes, *(axis.size for axis in ix.axes_of(*indices))]
        symbols = {symbol for size in used for symbol in size.free_symbols if not isinstance(symbol, Axis)}
        return sorted(symbols - {size for buffer in self.inputs for size in buffer.shape}, key=str)

    def on(self, memory: Mapping[Buffer, Any]) -> list[Any]:
        """Calls it with the tensors that it reads. The shapes in `memory` give its sizes."""
        known = {s: n for buffer, t in memory.items() for s, n in zip(buffer.shape, t.shape, strict=True)}
        tensors = [memory[buffer].detach() for buffer in self.inputs]
        return self(*tensors, sizes=[known[symbol] for symbol in self.sizes])
