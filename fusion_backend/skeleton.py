"""Declares a pattern with holes. See `docs/skeletons.md`."""

from fusion_backend.ir.stages import Region, Stage
from fusion_backend.matching.match import Match, Miss
from fusion_backend.matching.skeleton.bound import Bound, RowTerms
from fusion_backend.matching.skeleton.declaration import Skeleton
from fusion_backend.matching.skeleton.language import Either, Exp, Group, Hole, Index, Operand, Optional, Sum
from fusion_backend.matching.unfusable import Unfusable

skeleton = Skeleton

__all__ = [
    "Bound", "Either", "Exp", "Group", "Hole", "Index", "Match", "Miss", "Operand", "Optional", "Region", "RowTerms",
    "Stage", "Sum", "Unfusable", "skeleton",
]  # fmt: skip
