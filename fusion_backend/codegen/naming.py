"""Names for the inputs and the variables of a hole, after what each is for."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term

POINTER = (
    "_ptr"  # ends the name of a buffer that is called after its role, so that no template's variable has it
)

_BY_USE = {"mul": "scale", "div": "scale", "add": "bias", "sub": "bias", "maximum": "logit", "where": "fill"}
_WITH_AN_INPUT = {"add": "plus", "sub": "minus", "mul": "times", "div": "over"}
_BY_OP = {
    "add": "total", "sub": "difference", "mul": "scaled", "div": "ratio", "neg": "negated", "exp": "weight",
    "sigmoid": "gate", "rsqrt": "inverse_root", "sqrt": "root", "where": "selected", "index": "position",
    "cast": "converted", "maximum": "larger", "minimum": "smaller", "bitcast": "reinterpreted",
    "bitwise_and": "bits", "bitwise_or": "bits", "bitwise_xor": "bits",
    "shift_left": "shifted", "shift_right": "shifted",
    "sum": "sum", "amax": "max", "peak": "max", "amin": "min",
}  # fmt: skip


def roles(terms: Sequence[Term]) -> dict[Term, str]:
    """For each read in `terms`, in order, a word for what is first done with it."""
    user: dict[Term, Term] = {}
    for term in tm.walk(terms):
        user |= {arg: term for arg in term.args if arg not in user}

    def role(read: Term) -> str:
        if read.dtype == torch.bool:
            return "mask"
        uses = [read]
        while uses[-1] in user:
            uses.append(user[uses[-1]])
        first = next((use.op for use in uses[1:] if use.op not in ("cast", "detach")), "")
        if read.args and len(read.indices) == 1:
            return "entries"
        if read.dtype.is_floating_point:
            return _BY_USE.get(first, "operand")
        if any(use.op == "read" for use in uses[1:]):
            return "table"
        return "lengths" if any(use.op in ("lt", "le", "gt", "ge") for use in uses) else "integers"

    return {read: role(read) for read in tm.reads(*terms)}


def stem(term: Term) -> str:
    """A variable's name, without the number that keeps it apart from others and from the template's."""
    if term.op == "read":
        return term.tensor.name.removesuffix(POINTER)
    if term.op in tm.COMPARISONS or term.op.startswith("logical_"):
        return "condition"
    if term.op == "detach" or (term.op == "cast" and term.args[0].op != "const"):
        return stem(term.args[0])
    if term.op == "minimum" and term.args[0].op == "maximum":
        return "clamped"
    if term.op == "div" and _is_a_sum_of(*term.args[::-1]):
        return "normalised"
    name = _BY_OP.get(term.op, term.op)
    if not term.args or not (subject := _input(term.args[-1])):
        return name
    if term.op in _WITH_AN_INPUT:
        return f"{_WITH_AN_INPUT[term.op]}_{subject}"
    return f"{name}_of_{subject}" if term.op in tm.REDUCTIONS else name


def _input(term: Term) -> str:
    return stem(term) if term.op == "read" else _input(term.args[0]) if term.op == "cast" else ""


def _is_a_sum_of(denominator: Term, numerator: Term) -> bool:
    """Also with an epsilon added."""
    total = denominator.args[0] if denominator.op == "add" else denominator
    return total.op == "sum" and total.args[0] is numerator
