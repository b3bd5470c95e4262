"""What the tiled kernels share. A program holds a block of queries and walks over tiles of keys, or the reverse.

In a tile of scores, what the program holds runs down and what it walks over runs across.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen import decoding, printer
from fusion_backend.codegen.block import SMALLEST_BLOCK, Block
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import codes, masks
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention import tiles
from fusion_backend.lowerings.attention.masking import CHUNKS, Masks, Span
from fusion_backend.lowerings.attention.segment import Segment, codes_of, placeholder, product_at

_EXISTS = tm.cast(placeholder("exists"), torch.bool)  # of a lane
_LEFT = ix.size_symbol("left")  # indices from a tile's start to the end


@dataclass(frozen=True)
class QueryRows:
    """The queries that share keys, as one axis. Those that the masks tell apart are outermost."""

    masked: tuple[Axis, ...]
    others: tuple[Axis, ...]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.masked + self.others

    @property
    def size(self) -> Expr:
        return ix.numel(axis.size for axis in self.axes)

    @property
    def alike(self) -> Expr:
        """How many neighbours have the same mask."""
        return ix.numel(axis.size for axis in self.others)

    def fill(self, tile: tiles.WalkTile) -> bool:
        """Whether all the rows of a program have the same mask. A window is then just the keys that it reads."""
        return bool(self.masked) and ix.exact_quotient(self.alike, tile.held) is not None


def mask_bytes(segments: Sequence[Segment], rows: QueryRows) -> int:
    """The bytes of masks and biases that one score reads, at most."""

    def of(segment: Segment) -> int:
        reads = (read for read in tm.reads(segment.score) if read.free.intersection(rows.axes))
        return sum(read.dtype.itemsize for read in reads if segment.token in read.free)

    return max(map(of, segments))


@dataclass(frozen=True)
class Columns:
    """Some elements of a head, in a block whose size is a power of two."""

    start: int
    axis: Axis
    block: int

    @staticmethod
    def covering(width: Expr) -> list[Columns]:
        """One block, or two where that pads less: 576 is 512 and 64."""
        width = int(width)
        whole = max(SMALLEST_BLOCK, block_for(width))
        half, rest = whole // 2, max(SMALLEST_BLOCK, block_for(max(width - whole // 2, 1)))
        blocks = [(0, whole)] if half + rest >= whole else [(0, half), (half, rest)]
        return [Columns(start, Axis(f"column{n}", min(n, width - start)), n) for start, n in blocks]

    def of(self, term: Term, axes: Sequence[Axis]) -> Term:
        """`term`, whose element of a head is at `axes`, in these columns."""
        return tm.substitute(term, ix.flattened(axes, self.start + self.axis))


@dataclass(frozen=True)
class Matrix:
    """An operand of products, with a variable for each block of its columns."""

    names: tuple[str, ...]
    columns: tuple[Columns, ...]
    dtype: torch.dtype

    @property
    def blocks(self) -> list[tuple[str, int]]:
        return [(name, own.block) for name, own in zip(self.names, self.columns, strict=True)]


class Loads:
    """Collects the statements that load operands whose rows are `down`. Equal blocks are loaded once."""

    def __init__(self, program: Program, down: Axis, height: int, place: Mapping[Axis, Expr]) -> None:
        self._program, self._down, self._height, self._place = program, down, height, place
        self._names: dict[tuple[Term, torch.dtype], str] = {}
        self._lines: list[str] = []

    def __str__(self) -> str:
        return "\n".join(self._lines)

    def take(self) -> str:
        """The statements so far. Later ones go elsewhere."""
        taken, self._lines = str(self), []
        return taken

    def __call__(
        self, name: str, term: Term, axes: Sequence[Axis], dtype: torch.dtype, columns: Sequence[Columns] = ()
    ) -> Matrix:
        columns = columns or self._program.columns(axes)
        term, names = tm.substitute(codes_of(term) or term, self._place), []
        for at, own in enumerate(columns):
            key = own.of(term, axes), dtype
            if key not in self._names:
                self._names[key] = name + f"_{'ab'[at]}" * (len(columns) > 1)
                self._lines.append(self._load(self._names[key], *key, own))
            names.append(self._names[key])
        return Matrix(tuple(names), tuple(columns), dtype)

    def _load(self, name: str, term: Term, dtype: torch.dtype, columns: Columns) -> str:
        block = Block(self._program.code, {self._down: self._height, columns.axis: columns.block})
        convert = f".to({printer.TRITON_TYPES[dtype]})"
        if term.op == "read" and not term.args and term.dtype.itemsize > 1:
            return f"{name} = {block.load(term)}{convert * (term.dtype != dtype)}"
        if codes.packing(term, columns.axis).within:
            return decoding.decoded(block.tile, name, term, block.blocks, dtype)
        statements = block.tile.assign(**{name: tm.cast(term, torch.float32)})
        value = f"tl.where({block.mask}, {name}, 0.0)" if block.mask else name
        return f"{statements}\n{name} = tl.broadcast_to({value}, [{self._height}, {columns.block}]){convert}"


class Program:
    """One program of a kernel. It holds a block of the indices `held`, run together as `name`."""

    def __init__(
        self, planner: Planner, name: str, held: Sequence[Axis], tile: tiles.WalkTile, pieces: int
    ) -> None:
        self.tile, self._held, self._pieces = tile, held, pieces
        self._size = ix.numel(axis.size for axis in held)
        whole_blocks = ix.exact_quotient(self._size, tile.held)
        self.block = Axis(
            "block", planner.scalar(f"{name}_blocks", whole_blocks or ix.ceildiv(self._size, tile.held))
        )
        self._is_ragged = whole_blocks is None
        if self._is_ragged:  # Lanes past the end repeat the last index, so that loads need no mask.
            self.axis = Axis(name, self.block.size * tile.held)
            self.place = ix.flattened(held, self.axis)
        else:  # Counted from the block's start, so that what all its lanes share is a scalar.
            self.axis = Axis(name, tile.held)
            self.place = ix.flattened(
                held, self.axis + (self.block * tile.held if self.block.size != 1 else 0)
            )
        self.code = Tile(planner, {self.axis: tile.held})
        self.code.contracts = False
        self.loads = Loads(self, self.axis, tile.held, self.place)
        self._columns: dict[str, int] = {}

    def columns(self, axes: Sequence[Axis]) -> list[Columns]:
        found = Columns.covering(ix.numel(axis.size for axis in axes))
        self._columns |= {own.axis.name: own.block for own in found}
        return found

    def grid(self, caches: Sequence[Axis], *more: Axis) -> list[Axis]:
        """A sample's heads take turns, so that its longest walks start first and its keys stay in the L2 cache."""
        return [*caches[:-1], self.block, *caches[-1:], *more]

    def header(self, grid: Grid, backwards: bool = False) -> str:
        """Defines the indices. With `backwards` the last block goes first."""
        lines = [grid.decode()]
        if backwards and self.block.size != 1:
            last = printer.expression(self.block.size - 1)
            lines.append(f"block = {last} - block  # Under a causal mask the last queries take longest.")
        lines += [
            f"{self.axis} = {self.indices(self._start)}",
            f"lane = tl.arange(0, {self.tile.step})[None, :]",
            f"lane_down = tl.arange(0, {self.tile.step})[:, None]",
            *(f"{name} = tl.arange(0, {block})[None, :]" for name, block in self._columns.items()),
        ]
        return "\n".join(lines)

    @property
    def _start(self) -> str:
        return f"block * {self.tile.held}" if self.block.size != 1 and self._is_ragged else ""

    def indices(self, start: str, clamped: bool = True) -> str:
        """The code for the block of indices from `start`."""
        lanes = f"{start}{' + ' * bool(start)}tl.arange(0, {self.tile.held})[:, None]"
        last = printer.expression(self._size - 1)
        return f"tl.minimum({lanes}, {last})" if clamped and self._is_ragged else lanes

    def load(self, element: Term, more: Mapping[Axis, int]) -> str:
        """The code that loads a block of the held indices and of the axes in `more`."""
        return Block(self.code, {self.axis: self.tile.held, **more}).load(tm.substitute(element, self.place))

    def dot(self, left: str, right: str, dtype: torch.dtype, addend: str = "") -> str:
        arguments = ", ".join(filter(None, [left, right, addend]))
        if dtype != torch.float32:
            return f"tl.dot({arguments})"
        return f"fast_dot({arguments}{', pieces=2' * (self._pieces == 2)})"

    def product(self, held: Matrix, walked: Matrix) -> str:
        """The code for `held @ walked.T`."""
        code = ""
        for left, right in zip(held.names, walked.names, strict=True):
            code = self.dot(left, f"tl.trans({right})", held.dtype, code)
        return code

    def epilogue(self, known: Mapping[Term, str], stores: Sequence[StoredValue]) -> str:
        """Statements that write results. The template holds each term of `known` in a variable."""
        lines, axis, place = [], self.axis, self.place
        if self._is_ragged:
            lines, axis = (
                [f"{axis} = {self.indices(self._start, clamped=False)}"],
                Axis(axis.name, self._size),
            )
            place = ix.flattened(self._held, axis)
        for store in stores:
            element, value = (tm.substitute(term, place) for term in (store.element, store.value))
            blocks = {axis: self.tile.held}
            if store.columns:
                blocks[store.columns.axis] = store.columns.block
                element, value = (store.columns.of(term, store.axes) for term in (element, value))
            block = Block(self.code, blocks)
            for term, variable in known.items():
                block.tile.define(term, variable)
            lines += [] if value in known else [block.tile.assign(result=value)]
            lines.append(block.store(element, known.get(value, "result")))
        return "\n".join(lines)


@dataclass(frozen=True)
class StoredValue:
    """One value for each index that a program holds or, with `columns`, for those elements at `axes` too."""

    element: Term
    value: Term
    columns: Columns | None = None
    axes: Sequence[Axis] = ()


class Walk:
    """A program's loop over the indices `walked`, a tile at a time. `walk.jinja` writes it out.

    `span` counts runs of `alike` indices. With `from_first`, tiles are counted from its start and not from 0. Held
    indices whose spans start elsewhere then take turns, if `exactly`, or else share the earliest start.
    """

    shown = staticmethod(printer.expression)

    def __init__(
        self, program: Program, walked: Sequence[Axis], found: Masks, span: Span, alike: Expr = 1,
        from_first: bool = False, exactly: bool = False,
    ) -> None:  # fmt: skip
        self._program, self._masks, self.alike, step = program, found, alike, program.tile.step
        self.step, self.size = step, ix.numel(axis.size for axis in walked)
        names = ("span_first", "span_last", "inner_first", "inner_last", "span_chunks")
        self._ends = {
            name: tm.substitute(end, program.place) for name, end in zip(names, span.terms, strict=False)
        }
        self.varies = any(program.axis in end.free for end in self._ends.values())
        self.is_summarised = span.chunks is not None
        self.has_origin = from_first and span.first.op != "const"
        self.takes_turns = self.has_origin and exactly and program.axis in self._ends["span_first"].free
        self.is_ragged = self.has_origin or ix.exact_quotient(self.size, step) is None
        self.has_edges = bool(found.conditions) or self.is_ragged
        # A branch would take the scores out of the tensor cores' layout, in which an exact sum is cheap.
        self.skips_inner_masks = self.has_edges and not exactly
        # Under batch invariance every tile is visited: splits are merged as their first tiles pass.
        self.chunk = ix.ceildiv(ix.exact_quotient(self.size, alike), CHUNKS) * alike if not exactly else None
        # Lanes count from the tile's start, so that the addresses within a tile are the same at each step.
        self.start = Axis("tile", ix.ceildiv(self.size, step)) * step + Axis("origin", self.size) * int(
            self.has_origin
        )
        self._lane, down = (Axis(name, _LEFT if self.is_ragged else step) for name in ("lane", "lane_down"))
        self._place = program.place | ix.flattened(walked, self.start + self._lane)
        self._blocks = {program.axis: program.tile.held, self._lane: step}
        self.loads = Loads(program, down, step, ix.flattened(walked, self.start + down))
        self.code = program.code.sibling(self._blocks)
        self.products = self.inner_score = self.masked_score = ""
        self.cut_products: list[str] = []  # the variables of those whose operands are cut into pieces

    def multiply(self, pairs: Sequence[tuple[Matrix, Matrix]]) -> None:
        """Writes the code for the products of held with walked operands, and for the scores that follow.

        What is loaded after this call is loaded after the scores, which keeps it out of registers until then.
        """
        program, found = self._program, self._masks
        names = ["product" + str(which) * (len(pairs) > 1) for which in range(len(pairs))]
        for which, name in enumerate(names):
            self.code.define(product_at(which), name)
        products = (f"{name} = {program.product(*pair)}" for name, pair in zip(names, pairs, strict=True))
        self.products = "\n".join([self.loads.take(), *products])
        self.cut_products = [
            n for n, (held, _) in zip(names, pairs, strict=True) if held.dtype == torch.float32
        ]
        self.inner_score = self.assign(score=found.inner_score)
        score = tm.substitute(found.score, self._place)
        conditions = [tm.substitute(condition, self._place) for condition in found.infinite]
        conditions += [_EXISTS] * (self.is_ragged and not self.takes_turns)
        score = tm.where(masks.all_of(conditions), score, -math.inf) if conditions else score
        [score] = tm.rewrite(
            [score], {tm.substitute(found.inner_score, self._place): placeholder("score")}.get
        )
        lane, clamp = self._lane, ""
        if self.is_ragged and any(read.free >= {program.axis, lane} for read in tm.reads(score)):
            # A load's own mask would take a register for each element.
            lane, clamp = Axis("inside", program.tile.step), "inside = tl.minimum(lane, left - 1)\n"
        edge = self.code.sibling({program.axis: program.tile.held, lane: program.tile.step})
        known = {product_at(which): name for which, name in enumerate(names)}
        for term, name in (known | {placeholder("score"): "score", _EXISTS: "lane < left"}).items():
            edge.define(term, name)
        self.masked_score = clamp + edge.assign(score=tm.substitute(score, {self._lane: lane}))

    def assign(self, **terms: Term) -> str:
        return self.code.assign(**{name: tm.substitute(term, self._place) for name, term in terms.items()})

    def store(self, element: Term, value: str) -> str:
        return Block(self.code, self._blocks).store(tm.substitute(element, self._place), value)

    @property
    def spans(self) -> str:
        needs_inner = self.skips_inner_masks or self.is_summarised
        unused = ("inner_first", "inner_last") * (not needs_inner) + ("span_chunks",) * (self.chunk is None)
        ends = {name: end for name, end in self._ends.items() if name not in unused}
        return self._program.code.sibling({self._program.axis: self._program.tile.held}).assign(**ends)

    def over_block(self, reduction: str, end: str, arguments: str = "") -> str:
        """The code for a reduction over one end of the held indices' spans."""
        return f"tl.{reduction}({end}{arguments})" if self._program.axis in self._ends[end].free else end

    def tiles_to(self, extreme: str, end: str) -> str:
        """The same in tiles, rounded down for the least and up for the greatest."""
        code, step = self.over_block(extreme, end), self._program.tile.step
        code = printer.expression(ix.size_symbol("end") * self.alike).replace("end", code)
        code = f"{code} - origin" if self.has_origin else code
        return (
            f"tl.cdiv({code}, {step})"
            if extreme == "max"
            else f"{f'({code})' if self.has_origin else code} // {step}"
        )
