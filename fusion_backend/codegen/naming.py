"""Names for the variables of a hole, after what each computes."""

from __future__ import annotations

from fusion_backend.ir import term as tm
from fusion_backend.ir.term import Term

POINTER = "_ptr"  # ends the name of a buffer that is called after a variable of the user's

_WITH_AN_INPUT = {"add": "plus", "sub": "minus", "mul": "times", "div": "over"}
_BY_OP = {
    "add": "total", "sub": "difference", "mul": "scaled", "div": "ratio", "neg": "negated", "exp": "weight",
    "sigmoid": "gate", "rsqrt": "inverse_root", "sqrt": "root", "where": "selected", "index": "position",
    "cast": "converted", "maximum": "larger", "minimum": "smaller",
    "sum": "sum", "amax": "max", "peak": "max", "amin": "min",
}  # fmt: skip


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
