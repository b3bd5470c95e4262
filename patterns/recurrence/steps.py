"""Finds a decode step: one token's update of a state that the graph is given, and the result that is read from it.

new[k, v] = state[k, v] * exp(decay[k]) + key[k] * update[v]
update[v] = beta * value[v],   or   beta * (value[v] - Σ_k state[k, v] * exp(decay[k]) * key[k])
out[v]    = Σ_k new[k, v] * query[k]
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from fusion_backend.arguments import FLOATS
from fusion_backend.ir import algebra
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.recurrence.layer import LARGEST_HEAD
from fusion_backend.matching.builder import Builder
from fusion_backend.matching.graph import Graph, Value
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.unfusable import Unfusable
from fusion_backend.patterns.recurrence import operands, shapes
from fusion_backend.patterns.recurrence.operands import NormedOperand, formula

_MOST_FACTORS = 16
_FORM = (
    "it updates a state, but not as `S = exp(g) S + k uᵀ` and `out = Sᵀq`, with `g` one number for each head or each "
    "key channel, and out of place."
)


def find_steps(graph: Graph) -> Iterator[Match | Miss]:
    for total, readers in shapes.state_updates(graph):
        batch, *others = total.shape
        fixed = {symbol for size in others for symbol in size.free_symbols}
        new = graph.assuming_static(but=batch.free_symbols - fixed).value(total.node)
        try:
            yield _match(new, readers)
        except Unfusable as error:
            yield Miss(new, str(error))


def products_of_steps(graph: Graph) -> set[fx.Node]:
    """The calls that read the state of a decode step that fuses. An earlier search leaves them to this family."""
    steps = [found.at for found in find_steps(graph) if isinstance(found, Match)]
    return {reader.node for step in steps for reader in shapes.readers_of_states(step)}


def _match(new: Value, readers: Sequence[Value]) -> Match:
    if len(new.shape) > 4 or not all(1 < size <= LARGEST_HEAD for size in new.shape[-2:]):
        raise Unfusable(
            f"its state is not [batch, heads, channels, channels], with 2 to {LARGEST_HEAD} channels."
        )
    for out in (new.graph.value(reader.node) for reader in readers):
        if new.dtype not in FLOATS or out.dtype not in FLOATS:
            raise Unfusable("its state or its result is not bfloat16, float16 or float32.")
        for key, column in (new.axes[-2:], new.axes[:-3:-1]):
            if query := _query(out, new, key, column):
                return _step(new, out, query, key, column)
    raise Unfusable(_FORM)


def _step(new: Value, out: Value, query: Term, key: Axis, column: Axis) -> Match:
    roles, delta_rule = _update(new[new.axes], key, column)
    roles["q"] = query
    batch, head = (*new.axes[:-2], ix.ZERO)[:2]
    has_channels = "decay" in roles and key in roles["decay"].free
    channels = {"q": [key], "k": [key], "v": [column], "decay": [key] * has_channels, "beta": []}
    given = {
        name: NormedOperand(roles[name], (batch, ix.ZERO, head, *channels[name]))
        for name in channels
        if name in roles
    }
    given["state"] = NormedOperand(roles["state"], (batch, head, key, column))

    def build(builder: Builder) -> dict[Value, Any]:
        result, state = operands.call(builder, given, delta_rule=delta_rule, scale=1.0, out_dtype=out.dtype)
        state = state.mT if key == new.axes[-1] else state
        return {new: builder.shaped_like(new, state).to(new.dtype), out: builder.shaped_like(out, result)}

    return Match(new, build)


def _query(out: Value, new: Value, key: Axis, column: Axis) -> Term | None:
    """What `out` multiplies the new state by before it sums over `key`, if it does."""
    axes, shape = zip(
        *((axis, size) for axis, size in zip(new.axes, new.shape, strict=True) if axis != key), strict=True
    )
    if ix.numel(shape) != ix.numel(out.shape):
        return None
    state = new[new.axes]
    factors = _summed(
        out[ix.reshape(axes, shape, out.shape)], key, lambda term: column in term.free and term is not state
    )
    others = [factor for factor in factors if _bare(factor) is not state]
    if len(factors) != len(others) + 1 or not others or any(column in factor.free for factor in others):
        return None
    return _product(others)


def _update(element: Term, key: Axis, column: Axis) -> tuple[dict[str, Term], bool]:
    """The op's inputs but for the query, and whether it has the delta rule."""

    def is_matrix(term: Term) -> bool:
        return {key, column} <= term.free

    body = formula(element)
    sides = [_factors(addend, is_matrix) for addend in body.args] if body.op == "add" else []
    for carried, written in (sides, sides[::-1]) if sides else ():
        states = [factor for factor in carried if is_matrix(factor) and _is_given(factor)]
        keys = [factor for factor in written if key in factor.free]
        if states and keys and not any(map(is_matrix, written)):
            roles = {"state": states[0], "k": _product(keys)}
            carried.remove(states[0])
            if carried:
                roles["decay"] = _logarithm(carried, column)
            updates = [factor for factor in written if key not in factor.free]
            corrected = _without_prediction(updates, [states[0], *carried, *keys], key, column)
            return roles | _value_and_beta(corrected or updates, column, bool(corrected)), bool(corrected)
    raise Unfusable(_FORM)


def _logarithm(factors: Sequence[Term], column: Axis) -> Term:
    """A factor that is no exponential may be zero or negative, and then has none."""
    exponents = []
    for body in map(formula, factors):
        if body.op == "const" and body.detail > 0:
            body = tm.apply("exp", tm.apply("log", tm.const(body.detail, torch.float32)))
        if body.op != "exp" or (exponent := _free_of(body.args[0], column)) is None:
            raise Unfusable(_FORM)
        exponents.append(exponent)
    return sum(exponents[1:], exponents[0])


def _without_prediction(
    updates: Sequence[Term], predicting: Sequence[Term], key: Axis, column: Axis
) -> list[Term]:
    """The update's factors, with `value` for `value - Σ_key product(predicting)`. Empty if it has no such factor."""
    wanted = collections.Counter(map(_bare, predicting))
    factors = [part for update in updates for part in _factors(update, lambda term: column in term.free)]
    by_column = [factor for factor in factors if column in factor.free]
    if len(by_column) != 1 or (body := formula(by_column[0])).op != "sub":
        return []
    found = _summed(body.args[1], key, lambda term: column in term.free and _bare(term) not in wanted)
    if collections.Counter(map(_bare, found)) != wanted:
        return []
    return [body.args[0], *(factor for factor in factors if column not in factor.free)]


def _value_and_beta(factors: Sequence[Term], column: Axis, is_value_first: bool) -> dict[str, Term]:
    betas = [
        None if is_value_first and at == 0 else _free_of(factor, column) for at, factor in enumerate(factors)
    ]
    values = [factor for factor, beta in zip(factors, betas, strict=True) if beta is None]
    if not values:
        raise Unfusable(_FORM)
    return {"v": _product(values)} | ({"beta": _product([*filter(None, betas)])} if any(betas) else {})


def _summed(element: Term, key: Axis, opens: Callable[[Term], bool]) -> list[Term]:
    """The factors of a sum over an axis like `key`, in terms of `key`. Empty if `element` is no such sum."""
    total = formula(element)
    if total.op != "sum" or [axis.size for axis in total.detail] != [key.size] or key in total.free:
        return []
    return _factors(tm.substitute(total.args[0], {total.detail[0]: key}), lambda term: opens(_bare(term)))


def _factors(term: Term, opens: Callable[[Term], bool]) -> list[Term]:
    """`term` as a flat product. Only a product for which `opens` holds is taken apart."""
    found: list[Term] = []
    pending = [term]
    while pending and len(found) + len(pending) < _MOST_FACTORS:
        factor = pending.pop()
        if (unexpanded := algebra.peel(factor, lambda cast: False)).free < factor.free:
            factor = unexpanded
        if opens(factor) and (body := formula(factor)).op == "mul":
            pending += body.args[::-1]
        else:
            found.append(factor)
    return found + pending


def _free_of(term: Term, axis: Axis) -> Term | None:
    """`term` without `axis`, if it only seems to depend on it, as pointwise code on an expanded tensor does."""

    def expand(part: Term) -> Term | None:
        body = algebra.opened(part) if axis in part.free else None
        return None if algebra.reductions(body) else body

    [inlined] = algebra.inline([term], expand)
    return None if axis in inlined.free else inlined


def _product(factors: Sequence[Term]) -> Term:
    if len(factors) == 1 and factors[0].dtype in FLOATS:
        return factors[0]
    return algebra.product([tm.cast(factor, torch.float32) for factor in factors])


def _bare(term: Term) -> Term:
    return algebra.peel(term, algebra.is_skippable)


def _is_given(term: Term) -> bool:
    return term.dtype in FLOATS and any(read.tensor.is_input for read in tm.reads(_bare(term))[-1:])
