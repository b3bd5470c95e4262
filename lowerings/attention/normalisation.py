"""Questions about the user's code after the sums over tokens: the normalisation, with its sinks and scales."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from fusion_backend.ir import masks
from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.attention.segment import MAX, ONE, is_placeholder


def coefficient(result: Term, accumulators: Collection[Term]) -> Term | None:
    """The `c` for which `result` is `c · Σ accumulators`, if there is one."""
    linear: dict[Term, dict[Term, Term] | None] = {}  # for each term that reads an accumulator
    for term in tm.walk([result]):
        if term in accumulators:
            linear[term] = {term: ONE}
        elif any(arg in linear for arg in term.args):
            linear[term] = _coefficients(term, [linear.get(arg, arg) for arg in term.args])
    found = linear.get(result) or {}
    return (
        next(iter(found.values()))
        if len(found) == len(accumulators) and len({*found.values()}) == 1
        else None
    )


def conditions(result: Term, accumulators: Collection[Term]) -> list[Term]:
    """What must hold for `result` to be more than a 0 that the user has put in its place."""
    choices = filter(None, map(masks.zeroed, tm.walk([result])))
    return [
        condition for condition, value in choices if any(read in accumulators for read in tm.reads(value))
    ]


def _coefficients(term: Term, args: Sequence[dict[Term, Term] | Term | None]) -> dict[Term, Term] | None:
    match term.op, *args:
        case "cast", dict(own) if term.dtype.is_floating_point and term.dtype.itemsize > 1:
            return own
        case "add", dict(a), dict(b) if a.keys().isdisjoint(b):
            return a | b
        case ("mul", dict(own), Term() as factor) | ("mul", Term() as factor, dict(own)):
            return {at: factor if c is ONE else c * factor for at, c in own.items()}
        case "div", dict(own), Term() as divisor:
            return {at: c / divisor for at, c in own.items()}
        case "where", Term() as condition, dict(own), Term(op="const", detail=0):
            return {at: tm.where(condition, c, 0.0) for at, c in own.items()}
        case "where", Term() as condition, Term(op="const", detail=0), dict(own):
            return {at: tm.where(condition, 0.0, c) for at, c in own.items()}
    return None


def ignores_shift(results: Sequence[Term], shift: Term) -> bool:
    """Whether `results` stay the same when a number is added to `shift`, so that no gradient flows through it."""
    # Adding x to the shift adds k·x to a term of kind ("adds", k), and multiplies one of ("scales", k) by exp(k·x).
    kinds: dict[Term, tuple[str, int] | None] = {shift: ("adds", 1)}
    for term in tm.walk(results, lambda term: () if term is shift or term.op == "detach" else term.args):
        if term is shift or term.op == "detach" or not any(arg in kinds for arg in term.args):
            continue
        args = term.args
        if term.op == "where" and _is_exception(args[0]):
            args = tuple(arg for arg in args[1:] if arg.op != "const")
        elif _is_exception(term):
            continue
        found = [kinds.get(arg, ("", 0)) for arg in args]
        kind = None if None in found else _kind(term.op, [own for own in found if own])
        if kind is None or kind[1] != 0:
            kinds[term] = kind
    return not any(result in kinds for result in results)


def _is_exception(condition: Term) -> bool:
    """Whether it tests for NaN or an infinity."""
    if condition.op not in ("eq", "ne"):
        return False
    a, b = condition.args
    return a is b or (b.op == "const" and math.isinf(b.detail))


def _kind(op: str, args: Sequence[tuple[str, int]]) -> tuple[str, int] | None:
    names, rates = {name for name, _ in args} - {""}, [rate for _, rate in args]
    if len(names) != 1:
        return None if names else ("", 0)
    [name] = names
    if op in ("cast", "maximum", "minimum") or (op == "where" and len(args) < 3):
        return (name, rates[0]) if len(set(rates)) == 1 else None
    match name, op:
        case ("adds", "add") | ("scales", "mul"):
            return name, sum(rates)
        case ("adds", "sub") | ("scales", "div"):
            return name, rates[0] - rates[1]
        case "adds", "neg":
            return name, -rates[0]
        case "scales", "add" | "sub":
            return (name, rates[0]) if rates[0] == rates[1] else None
        case ("adds", "exp") | ("scales", "log"):
            return "scales" if op == "exp" else "adds", rates[0]
    return None


def differentiates_max(*terms: Term) -> bool:
    return MAX in tm.walk(terms, lambda term: () if term.op == "detach" else term.args)


def bare_parameters(term: Term) -> list[Term]:
    """The reads of tensors that may make `term` exactly 0: all but those in an exponent, as sinks are."""
    found = tm.walk([term], lambda part: () if part.op in ("exp", "sigmoid", "detach") else part.args)
    return [part for part in found if part.op == "read" and not is_placeholder(part)]


def is_plain_softmax(coefficient: Term, denominator: Term) -> bool:
    """Whether the coefficient is `1 / denominator`, in a row whose maximum is finite."""

    def simplified(term: Term) -> Term | None:
        parts: Any = term.op, *term.args
        match parts:
            case ("detach", x) | ("maximum", x, _) if term.args[-1] is x:
                return x
            case "where", Term(op="eq", args=(x, Term(op="const", detail=value))), _, otherwise:
                return otherwise if (x, value) in ((MAX, -math.inf), (denominator, 0)) else None
            case "sub", a, b if a is b:
                return tm.const(0, term.dtype)
            case "sub", x, Term(op="const", detail=0):
                return x
            case "exp", Term(op="const", detail=0):
                return ONE
            case ("mul", x, Term(op="const", detail=1)) | ("mul", Term(op="const", detail=1), x):
                return x
        return None

    [term] = tm.rewrite([coefficient], simplified)
    return term.op == "div" and term.args == (ONE, denominator)
