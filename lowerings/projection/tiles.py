"""The tiles of a projection. The first row of a table whose conditions hold is used.

A tile with a `tl.dot` takes over half of the shared memory, unless it is for many waves. Otherwise two programs that
start early may land on one multiprocessor while another stays idle.
"""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from fusion_backend.codegen.block import SMALLEST_BLOCK
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.products.schedule import covering
from fusion_backend.codegen.tile import block_for
from fusion_backend.codegen.tuning import Table
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.lowerings.projection.group import Branch, SharedInput

TABLE = Path(__file__).with_suffix(".json")


@dataclass(frozen=True)
class ProjectionTile:
    tokens: int  # With one, the sums are taken without the tensor cores.
    rows: int  # of all the weights of a branch together. With one token, a shorter sum gets more.
    depth: int
    num_warps: int
    num_stages: int = 1
    least_fill: int = 0  # programs for every 100 multiprocessors
    least_depth: int = 0
    least_products: int = 0  # of all branches together
    prefetched: int = 0  # bytes of weights that a program asks L2 for, where it cannot load them early


TOKENS = (1, 16, 32, 64)  # Each has a table, which serves the counts above the one before.
MOST_TOKENS = TOKENS[-1]
STORED = {tokens: Table(TABLE, f"stored/{tokens}", ProjectionTile) for tokens in TOKENS}
QUANTISED = Table(TABLE, "quantised/1", ProjectionTile)  # On a GPU, `einsum` takes more tokens.
ANY = "projection"  # the entry by which a tile overrides all tables

WIDEST_RUN = 512  # rows of a weight that the code may combine, as a norm does within a head
LARGEST_HOLE = 1024  # elements that the code holds for one run and one token
LARGEST_RUN = 2**17  # bytes of weights that a program may read in order to hold a head
LARGEST_NORM = 2**14  # elements, with the padding of a `tl.dot`, that every program may normalise
_LONGEST_STEP = 2**14  # without the tensor cores
SHORTEST_STEP = 512  # the same, for a quantised weight. A step must divide its width.
_NO_PRODUCTS = ProjectionTile(tokens=1, rows=1, depth=1, num_warps=4)
_NORMALISED, _FINISHED = 4096, 256  # elements that a program of a branch with no products takes
_HOLE_ELEMENTS = 4096  # for each warp


def table_for(group: SharedInput, tokens: int) -> int:
    """The one of `TOKENS` whose table serves."""
    needs_dot = any(
        own.width > 1 or (own.is_quantised and group.k.size % SHORTEST_STEP) for own in group.products
    )
    return next((own for own in TOKENS[needs_dot:] if tokens <= own), MOST_TOKENS)


def choose(group: SharedInput, tokens: int, device: Device) -> ProjectionTile:
    if not group.products:
        return _NO_PRODUCTS
    size = table_for(group, tokens)
    is_quantised = size == 1 and any(own.is_quantised for own in group.products)
    *others, last = (QUANTISED if is_quantised else STORED[size]).on(device)
    fitting = (
        own
        for own in others
        if group.k.size >= own.least_depth
        and len(group.products) >= own.least_products
        and 100 * programs(group, own) >= own.least_fill * device.multiprocessors
    )
    return device.tile(ANY, next(fitting, last))


def programs(group: SharedInput, tile: ProjectionTile) -> int:
    return sum(-(-int(branch.run.size) // runs_per_program(group, branch, tile)) for branch in group.branches)


def step(group: SharedInput, tile: ProjectionTile) -> int:
    """How much of the sum a program with one token takes at once."""
    depth, is_quantised = int(group.k.size), any(own.is_quantised for own in group.products)
    return min(_LONGEST_STEP, depth & -depth) if is_quantised else covering(_LONGEST_STEP, depth)


def runs_per_program(group: SharedInput, branch: Branch, tile: ProjectionTile) -> int:
    if not (widths := [block_for(own.width) for own in branch.products]):
        elements = _NORMALISED if branch.is_norm else _FINISHED // hole_size(branch)
        return max(min(elements // tile.tokens, block_for(branch.run.size)), 1)
    own = [width for width, product in zip(widths, branch.products, strict=True) if not product.is_shared]
    if tile.tokens == 1:
        rows = tile.rows * tile.depth // block_for(group.k.size)
        return max(min(rows // block_for(len(widths)), block_for(branch.run.size)), 1)
    held = _HOLE_ELEMENTS * tile.num_warps // (tile.tokens * hole_size(branch))
    runs = min(tile.rows // block_for(sum(own) or 1), block_for(branch.run.size), held)
    return max(runs, SMALLEST_BLOCK // min(own, default=SMALLEST_BLOCK), 1)


def hole_size(branch: Branch) -> int:
    """The most elements that the code of `branch` holds for one run and one token."""
    terms = tm.walk(term for pair in branch.results for term in pair)
    return max((int(ix.numel(block_for(a.size) for a in t.free if ix.is_fresh(a))) for t in terms), default=1)
