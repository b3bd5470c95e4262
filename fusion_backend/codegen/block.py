"""Loads and stores of a whole block, as the operands and the result of a `tl.dot` need."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence

from fusion_backend.codegen.tile import Tile
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term

SMALLEST_BLOCK = 16  # of `tl.dot`


class Block:
    """Loads and stores that span all of a tile's axes, also those that an address ignores."""

    def __init__(
        self, beside: Tile, blocks: dict[Axis, int], ragged: Sequence[Axis] = (), terms: Iterable[Term] = ()
    ) -> None:
        self.tile, self.blocks = beside.sibling(blocks, terms), blocks
        self.tile.ragged.update(ragged)
        self.mask = self.tile.mask(blocks)

    def _pointer(self, element: Term) -> str:
        pointer = self.tile.pointer(element)
        return pointer + "".join(f" + 0 * {a}" for a in self.blocks if not re.search(rf"\b{a}\b", pointer))

    def load(self, element: Term) -> str:
        return f"tl.load({self._pointer(element)}" + (f", mask={self.mask}, other=0.0)" if self.mask else ")")

    def store(self, element: Term, value: str, only: str = "") -> str:
        """`only` is a further condition on the lanes that are stored."""
        mask = self.tile.mask({*self.blocks, *element.free})
        mask = f"{only} & ({mask})" if only and mask else only or mask
        return f"tl.store({self._pointer(element)}, {value}" + (f", mask={mask})" if mask else ")")
