"""The algebra of terms, under the path by which searches import it. It is defined in `ir/algebra.py`."""

from fusion_backend.ir.algebra import (
    Contraction,
    addends,
    contraction,
    inline,
    is_exact,
    is_reshape,
    is_skippable,
    may_regroup,
    opened,
    peel,
    product,
    reductions,
    rolled,
    same_element,
    unstacked,
    without_sign,
)

__all__ = [
    "Contraction",
    "addends",
    "contraction",
    "inline",
    "is_exact",
    "is_reshape",
    "is_skippable",
    "may_regroup",
    "opened",
    "peel",
    "product",
    "reductions",
    "rolled",
    "same_element",
    "unstacked",
    "without_sign",
]
