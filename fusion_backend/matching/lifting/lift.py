"""Applies the rules to recorded ATen calls."""

from __future__ import annotations

import collections
from collections.abc import Callable, Mapping
from typing import Any

import sympy
import torch

from fusion_backend._torch import aten_calls, eager, fake_tensors, pytree
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term
from fusion_backend.matching.lifting.array import RULES, Array, Call, Element, Indices, NoRule, fresh
from fusion_backend.matching.lifting.rules.writes import FOR_PATTERNS

Mark = Callable[[Term, torch.dtype], Term]


def lift(
    recording: aten_calls.Recording,
    known: Mapping[int, Array],
    size: Callable[[Any], Expr],
    opaque: bool = False,
    mark: Mark | None = None,
) -> list[Array | None]:
    """An array for each tensor in the recording's result, or None where it has no form.

    `known` has the inputs by `id`. With `opaque`, an op without a rule becomes a `call` term,
    which equals only the same call on equal tensors. `mark` wraps each element of each call's result.
    """
    arrays: dict[int, Array | None] = dict(known)

    def convert(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [convert(item) for item in value]
        if type(value) is torch.Tensor and value.numel() == 1:  # a literal
            number = tm.const(fake_tensors.literal(value), value.dtype)
            return Array((sympy.S.One,) * value.dim(), value.dtype, lambda at: number)
        if isinstance(value, torch.Tensor):
            if (array := arrays.get(id(value))) is None:
                raise NoRule
            return array
        if isinstance(value, torch.SymInt):
            return int(expr) if (expr := size(value)).is_Integer else expr
        if isinstance(value, torch.SymFloat) and eager.hint(value) is not None:
            return float(eager.hint(value))
        if isinstance(value, torch.SymFloat | torch.SymBool | complex):
            raise NoRule
        return value

    def run(aten: aten_calls.AtenCall) -> None:
        results = [t for t in pytree.tree_leaves(aten.result) if isinstance(t, torch.Tensor)]
        shapes = [tuple(map(size, t.shape)) for t in results]
        elements: list[Element | None] = [None] * len(results)
        try:
            if results and all(_is_ordinary(t, aten) for t in results) and not any(0 in s for s in shapes):
                arguments = {name: convert(value) for name, value in aten.arguments.items()}
                elements = _elements(aten.name, arguments, shapes, results, opaque)
        except NoRule:
            pass
        for result, shape, element in zip(results, shapes, elements, strict=True):
            arrays[id(result)] = element and _array(shape, result.dtype, element, mark)

    views: dict[int, aten_calls.AtenCall] = {}  # the call that made each
    aliases: dict[int, set[int]] = collections.defaultdict(set)  # the tensors in each storage

    def follow_write(part: Any) -> None:
        """Updates what `part` is a view of, and then the other views of that. The remaining aliases lose their form."""
        stale = aliases[fake_tensors.storage(part)] - {id(part)}
        while view := views.get(id(part)):
            base = next(iter(view.arguments.values()))
            run(aten_calls.AtenCall(f"{view.name}_scatter", view.arguments | {"src": part}, base))
            stale.discard(id(part := base))
        arrays.update(dict.fromkeys(stale))
        for view in (view for tensor, view in views.items() if tensor in stale):
            run(view)

    for aten in recording.calls:
        run(aten)
        if not recording.written:
            continue
        given = [t for t in pytree.tree_leaves(aten.arguments) if fake_tensors.is_fake(t)]
        for result in filter(fake_tensors.is_fake, pytree.tree_leaves(aten.result)):
            aliases[fake_tensors.storage(result)].add(id(result))
            if any(result is t for t in given):
                if any(result is t for t in recording.written):
                    follow_write(result)
            elif (
                result is aten.result
                and given
                and fake_tensors.storage(result) == fake_tensors.storage(given[0])
            ):
                views[id(result)] = aten
    return [arrays.get(id(t)) for t in pytree.tree_leaves(recording.result)]


def _array(shape: tuple[Expr, ...], dtype: torch.dtype, element: Element, mark: Mark | None) -> Array:
    """An in-place op converts to its target's type, as `x.gt_(0)` does. Floats are not rounded here."""

    def typed(at: Indices) -> Term:
        term = element(at)
        term = term if term.dtype.is_floating_point and dtype.is_floating_point else tm.cast(term, dtype)
        return mark(term, dtype) if mark else term

    return Array(shape, dtype, typed)


def _is_ordinary(result: torch.Tensor, aten: aten_calls.AtenCall) -> bool:
    tensors = [t for t in pytree.tree_leaves(aten.arguments) if isinstance(t, torch.Tensor)]
    beside = all(t.device == result.device or t.dim() == 0 < result.dim() for t in tensors)  # or a scalar
    filled = all(eager.hint(t.numel()) != 0 for t in tensors)
    return beside and filled and not any(t.dtype.is_complex for t in (result, *tensors))


def _elements(
    name: str,
    arguments: dict[str, Any],
    shapes: list[tuple[Expr, ...]],
    results: list[torch.Tensor],
    opaque: bool,
) -> list[Element | None]:
    rule = FOR_PATTERNS[name] if opaque and name in FOR_PATTERNS else RULES.get(name.removesuffix("_"))
    first = next(iter(arguments.values()), None)
    if rule and arguments.get("out", first) is first:  # With `out=x`, it is an op in place.
        call = Call(**{name: value for name, value in arguments.items() if name != "out"})
        call.arrays = [value for value in vars(call).values() if isinstance(value, Array)]
        call.x = first
        call.shape, call.shapes, call.result_dtype = shapes[0], shapes, results[0].dtype
        try:
            found = rule(call)
            return [found] if callable(found) else list(found)
        except NoRule:
            pass
    if not opaque or name.endswith("_") or name.startswith(("empty", "new_empty", "as_strided")):
        raise NoRule
    return [_opaque(name, arguments, which, result.dtype) for which, result in enumerate(results)]


def _opaque(name: str, arguments: dict[str, Any], which: int, dtype: torch.dtype) -> Element:
    flat = pytree.tree_leaves(arguments)
    rank = next((value.rank for value in flat if isinstance(value, Array)), 0)
    if isinstance(arguments.get("dim"), int) and arguments["dim"] < 0:
        flat = pytree.tree_leaves(arguments | {"dim": arguments["dim"] + rank})

    def whole(array: Array) -> tuple[Term, Any]:
        axes = fresh(array.shape, [])
        term = array(axes)
        present = tuple(axis for axis in axes if axis in term.free)
        layout = array.shape, array.dtype, [axis in present for axis in axes]
        return Term("whole", (term,), term.dtype, present), layout

    def element(at: Indices) -> Term:
        tensors = [whole(value) for value in flat if isinstance(value, Array)]
        others = repr([[shape for _, shape in tensors], [None if isinstance(v, Array) else v for v in flat]])
        args = (*(term for term, _ in tensors), *(tm.index(ix.simplify(i)) for i in at))
        return Term("call", args, dtype, (name, which, others))

    return element
