"""Reads Einstein's notation for two operands, with `torch.einsum`'s rules."""

from __future__ import annotations

import re
import string
from collections.abc import Sequence
from typing import Any

from fusion_backend._torch.marks import mark_constant

Labels = tuple[str, ...]


def parse(expr: str, a_rank: int, b_rank: int) -> tuple[Labels, Labels, Labels] | str:
    """One label per dimension of `a`, `b` and the result; or what is wrong with `expr`.

    The dimensions under an ellipsis are `dim0`, `dim1`, ..., from the right.
    """
    inputs, arrow, output = expr.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != 2:
        return f"it must name two operands, not {len(texts)}"
    for text in (*texts, output):
        if stray := re.search(r"[^A-Za-z]", text.replace("...", "", 1)):
            return f"{stray[0]!r} in {text!r} is not a letter or part of a single '...'"
    operands = []
    for name, text, rank in zip("ab", texts, (a_rank, b_rank), strict=True):
        letters = len(text.replace("...", ""))
        if letters > rank or (letters < rank and "..." not in text):
            return f"{text!r} names {letters} dimensions, but {name} has {rank}"
        operands.append(_labels(text, rank - letters))
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    result = _labels(output, len({label for own in operands for label in own if len(label) > 1}))
    for label in result:
        if result.count(label) > 1:
            return f"the output index {label!r} appears more than once"
        if label not in operands[0] + operands[1]:
            return f"the output index {label!r} is in neither operand"
    return operands[0], operands[1], result


mark_constant(parse)


def written(labels: tuple[Labels, Labels, Labels]) -> str:
    """The expression with an arrow and no ellipsis, lettered in the order of first use."""
    letters = dict(zip(dict.fromkeys(labels[0] + labels[1]), string.ascii_letters, strict=False))
    return "{},{}->{}".format(*("".join(letters[label] for label in own) for own in labels))


mark_constant(written)


def _labels(text: str, hidden: int) -> Labels:
    before, dots, after = text.partition("...")
    return (*before, *(f"dim{at}" for at in reversed(range(hidden if dots else 0))), *after)


def label_sizes(a: Labels, a_shape: Sequence[Any], b: Labels, b_shape: Sequence[Any]) -> dict[str, Any]:
    """The size of each label. Between the operands, a size of 1 broadcasts."""
    sizes: dict[str, Any] = {}
    for name, labels, shape in (("a", a, a_shape), ("b", b, b_shape)):
        for label, size in zip(labels, shape, strict=True):
            if (first := shape[labels.index(label)]) != size:
                raise ValueError(
                    f"the index {label!r} is repeated in {name} with the sizes {first} and {size}"
                )
            if label not in sizes or sizes[label] == 1:
                sizes[label] = size
            elif size != 1 and size != sizes[label]:
                shown = repr(label) if len(label) == 1 else "under '...'"
                raise ValueError(f"the index {shown} has the size {sizes[label]} in a, but {size} in b")
    return sizes
