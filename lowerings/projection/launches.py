"""Takes out of a group what its programs would repeat or wait for. Each part is a group too, and a launch.

Every program computes the norm again, which is slow for the many tokens of a `tl.dot`. And a program that must hold a
whole head leaves most multiprocessors idle, if the head is large.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import torch

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.lowerings.projection import tiles
from fusion_backend.lowerings.projection.group import Branch, SharedInput, WeightRows

Allocate: TypeAlias = Callable[[str, Sequence[Expr], torch.dtype], Buffer]


def in_launches(group: SharedInput, tokens: int, allocate: Allocate = Buffer) -> list[SharedInput]:  # type: ignore[assignment]
    """The norm, the products and the code on whole heads. The first and the last only where that is faster."""
    after: list[Branch] = []
    branches: list[Branch] = []
    for branch in group.branches:
        held = (
            own.width * sum(group.bytes_in_a_row(own).values()) for own in branch.products if own.width > 1
        )
        if sum(held) <= tiles.LARGEST_RUN:
            branches.append(branch)
            continue
        names = (f"sums{len(after) or ''}_{own.total.name}" for own in branch.products)
        stored = {
            own.total: allocate(name, own.total.shape, torch.float32)
            for own, name in zip(branch.products, names, strict=True)
        }
        branches += _row_by_row(group, branch, stored)
        after.append(_from_memory(branch, stored))
    products = dataclasses.replace(group, branches=tuple(branches))
    last = [dataclasses.replace(group, branches=tuple(after))] if after else []
    return [*_norm_apart(products, tokens, allocate), *last]


def _row_by_row(group: SharedInput, branch: Branch, stored: dict[Buffer, Buffer]) -> Iterator[Branch]:
    """For each product of `branch`, one that only stores its sums."""
    for own in branch.products:
        row = Axis("run", own.total.shape[1] * own.width)
        run, place = ix.unflatten(row, own.total.shape[1:])
        total = Buffer("total", (group.token.size, row.size, 1), torch.float32)
        product = WeightRows(total, tm.substitute(own.weight, {branch.run: run, own.place: place}), own.dtype)
        yield Branch(
            row, (product,), ((stored[own.total][group.token, run, place], total[group.token, row, 0]),)
        )


def _from_memory(branch: Branch, stored: dict[Buffer, Buffer]) -> Branch:
    """The code of `branch` on the sums in `stored`."""
    elements, values = zip(*branch.results, strict=True)
    loaded = tm.rewrite(values, lambda t: stored[t.tensor][t.indices] if t.tensor in stored else None)
    return Branch(branch.run, (), tuple(zip(elements, loaded, strict=True)))


def _norm_apart(group: SharedInput, tokens: int, allocate: Allocate) -> list[SharedInput]:
    columns = tiles.table_for(group, tokens)
    if not tm.sums(group.operand) or columns == 1 or columns * group.k.size <= tiles.LARGEST_NORM:
        return [group]
    dtype = max((own.dtype for own in group.products), key=lambda own: own.itemsize)
    is_wider = (
        group.operand.dtype.itemsize > dtype.itemsize and len({own.dtype for own in group.products}) == 1
    )
    normed = allocate("normed", (group.token.size, group.k.size), dtype if is_wider else group.operand.dtype)
    run = Axis("run", group.k.size)
    results = [(normed[group.token, run], tm.substitute(group.operand, {group.k: run}))]
    results += [pair for branch in group.branches if branch.is_norm for pair in branch.results]
    others = tuple(branch for branch in group.branches if not branch.is_norm)
    return [
        dataclasses.replace(group, branches=(Branch(run, (), tuple(results), is_norm=True),)),
        dataclasses.replace(group, operand=normed[group.token, group.k], branches=others),
    ]
