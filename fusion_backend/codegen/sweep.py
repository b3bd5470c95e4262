"""Writes the function `check_indices`, in which a kernel's programs share out an op's `IndexCheck`s."""

from __future__ import annotations

import contextlib
import functools
import math
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from fusion_backend.codegen import printer
from fusion_backend.codegen.asserts import checked_index
from fusion_backend.codegen.plan import Planner
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir import masks, pieces
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.index_checks import IndexCheck
from fusion_backend.ir.term import Term

_BLOCK = 256  # indices that a program checks at a time
_LARGE_BLOCK = 1024  # the same where there are `_MANY`
_MANY = 2**20
_PROGRAMS = 16  # for each multiprocessor, of a kernel that only checks


@contextlib.contextmanager
def checking(planner: Planner, checks: Sequence[IndexCheck], may_ride: bool = True) -> Iterator[None]:
    """Adds `checks` to the launches that are planned inside.

    If they `may_ride`, templates get the statement `index_checks`. A merge runs it while it waits for the kernel before
    it, which costs no time. A kernel with a `tl.dot` must not: any assert makes ptxas serialise its `wgmma`s.
    Where no launch runs the statement, a kernel of its own does.
    """
    if not checks:
        yield
        return
    loops, turns = zip(
        *(_loop(planner, check, f"check{at}_") for at, check in enumerate(checks)), strict=True
    )
    body = "\n".join(["# Each program checks its share of the indices, used or masked.", *loops])
    parameters = [name for name, _ in planner.arguments(body)]
    planner.define("check_indices", parameters, body)
    statement = f"check_indices({', '.join(parameters)})"
    planner.index_checks = statement if may_ride else ""
    yield
    riders = sum(ix.numel(launch.grid) for launch in planner.launches if statement in launch.kernel.source)
    programs = ix.least(functools.reduce(ix.greatest, turns), _PROGRAMS * planner.device.multiprocessors)
    if (active := 1 - ix.least(riders, 1)) != 0:
        planner.launch(
            Path(__file__).with_name("index_checks.py.jinja"), [active * programs], index_checks=statement
        )


def _loop(planner: Planner, check: IndexCheck, prefix: str) -> tuple[str, Expr]:
    """The code of one check, and how many turns its loop has."""
    position, steps = _without_repeats(check)
    # The axes that decide how many tokens are live take one value in a block.
    scalars = check.live.free - {check.token} if check.live else frozenset()
    blocks = _blocks(planner, position, scalars)
    counts = {axis: axis.size for axis in ix.by_name(scalars | position.free) if axis not in blocks}
    counts |= {axis: ix.ceildiv(axis.size, block) for axis, block in blocks.items()}
    turn = Axis("turn", ix.numel(counts.values()))
    tile, lines = Tile(planner, blocks), []
    for axis, start in zip(counts, ix.unflatten(turn, [*counts.values()]), strict=True):
        first = printer.expression(start * blocks.get(axis, 1))
        lanes = [tile.lanes(axis)] if axis in blocks else []
        lines.append(f"{axis} = {' + '.join([first] * (start != 0 or not lanes) + lanes)}")
    lines.append(tile.assign(**{f"{prefix}index": position}))
    mask = tile.mask(position.free)
    if check.live is None or check.token is None:
        lines.append(checked_index(planner, f"{prefix}index", check.size, mask))
    else:
        step = steps.get(check.token, 1)
        lines += _while_live(tile, check, check.live, check.token, step, f"{prefix}index", mask)
    first = "tl.program_id(0)"
    if not ix.is_static(turn.size) or turn.size * math.prod(blocks.values()) >= 2**31:
        first += ".to(tl.int64)"
    loop = f"for turn in range({first}, {printer.expression(turn.size)}, tl.num_programs(0)):"
    return "\n".join([loop, textwrap.indent("\n".join(lines), "    ")]), turn.size


def _while_live(
    tile: Tile, check: IndexCheck, live: Term, token: Axis, step: Expr, index: str, mask: str
) -> list[str]:
    """Statements that assert that no token is live from the first one whose index is out of range."""
    later, tokens = Axis("later", token.size), printer.expression(token.size)
    search = tile.sibling({later: _BLOCK})
    conditions = [tm.substitute(live, {token: later}), tm.apply("lt", tm.index(later), tm.index(later.size))]
    is_outside = f"({index} < 0) | ({index} >= {printer.expression(check.size)})"
    return [
        f"is_outside = {f'({is_outside}) & ({mask})' if mask else is_outside}",
        f"first_outside = tl.min(tl.where(is_outside, {printer.expression(token * step)}, {tokens}))",
        f"for start in range(first_outside, {tokens}, {_BLOCK}):  # An entry counts if a token from there on is live.",
        f"    later = start + {search.lanes(later)}",
        textwrap.indent(search.assign(is_live=masks.all_of(conditions)), "    "),
        f"    {checked_index(tile.planner, '-1', check.size, 'is_live')}",
    ]


def _without_repeats(check: IndexCheck) -> tuple[Term, dict[Axis, Expr]]:
    """The position over axes that give each of its values fewer times, and by how much each axis has shrunk.

    The tokens of a page share one entry of a block table, and the scores along a diagonal one distance.
    """
    position, steps = pieces.decided(check.position), {}
    for axis in ix.by_name(position.free):
        quotients = (q for part in tm.walk([position]) for i in part.indices for q in i.atoms(ix.Quotient))
        if len(divisors := {q.args[1] for q in quotients if q.args[0] == axis}) == 1:
            [step] = divisors
            run, within = Axis(axis.name, ix.ceildiv(axis.size, step)), Axis("within", step)
            if within not in (shared := tm.substitute(position, {axis: run * step + within})).free:
                position, steps[axis] = shared, step
    varying = [part for part in tm.walk([position]) if part.op in ("read", "index") and part.free]
    if check.live is None and len(varying) == 1 and _is_a_distance(distance := varying[0]):
        low, high = ix.bounds(distance.detail)
        [position] = tm.rewrite([position], {distance: tm.index(low + Axis("distance", high - low + 1))}.get)
    return position, steps


def _is_a_distance(term: Term) -> bool:
    """Whether it adds or subtracts several axes, and so takes every value between its bounds."""
    if term.op != "index" or term.args or len(term.free) < 2:
        return False
    return all(
        part == 1 or (part in term.free and abs(n) == 1) for part, n in ix.addends(term.detail).items()
    )


def _blocks(planner: Planner, position: Term, scalars: frozenset[Axis]) -> dict[Axis, int]:
    """The block of each axis, outermost first. The axes along which the indices lie closest are filled first."""
    reads = sorted(tm.reads(position), key=lambda read: -len(read.free))[:1]
    pairs = [pair for read in reads for pair in zip(planner.strides(read.tensor), read.indices, strict=True)]
    pairs.sort(key=lambda pair: pair[0] if ix.is_static(pair[0]) and pair[0] else math.inf)
    order = [
        *(axis for _, index in pairs for axis in ix.by_name(ix.axes_of(index))),
        *ix.by_name(position.free),
    ]
    count = ix.numel(
        axis.size if ix.is_static(axis.size) else _LARGE_BLOCK for axis in position.free - scalars
    )
    room = _LARGE_BLOCK if count >= _MANY else _BLOCK
    blocks: dict[Axis, int] = {}
    for axis in dict.fromkeys(order):
        if axis in position.free - scalars and room > 1:
            blocks[axis] = min(room, block_for(axis.size)) if ix.is_static(axis.size) else room
            room //= blocks[axis]
    return dict(reversed(blocks.items()))
