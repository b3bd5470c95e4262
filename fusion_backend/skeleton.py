"""Declares a pattern with holes. See `docs/skeletons.md`."""

from fusion_backend.matching.match import Match, Miss, Unfusable
from fusion_backend.matching.skeleton.bound_contraction import BoundContraction
from fusion_backend.matching.skeleton.bound_expression import BoundExpression
from fusion_backend.matching.skeleton.bound_rows import BoundRows, RowTerms
from fusion_backend.matching.skeleton.declaration import Skeleton
from fusion_backend.matching.skeleton.language import Either, Exp, Group, Hole, Index, Operand, Optional, Sum

skeleton = Skeleton

__all__ = [
    "BoundContraction", "BoundExpression", "BoundRows", "Either", "Exp", "Group", "Hole", "Index", "Match", "Miss",
    "Operand", "Optional", "RowTerms", "Sum", "Unfusable", "skeleton",
]  # fmt: skip
