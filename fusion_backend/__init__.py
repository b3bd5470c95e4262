"""A `torch.compile` backend that runs model blocks written in plain PyTorch as generated Triton kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from fusion_backend import ops
from fusion_backend import stored as _stored  # noqa: F401  # defines the ops that exported programs call
from fusion_backend.decorators import recurrence
from fusion_backend.matching.by_example import register_pattern
from fusion_backend.registry import register_search, unregister_pattern
from fusion_backend.report import Report, RetreatWarning
from fusion_backend.verify import VerificationError
from fusion_backend.versions import UntestedVersionWarning

if TYPE_CHECKING:
    from fusion_backend.compiler import backend, explain

__all__ = [
    "Report",
    "RetreatWarning",
    "UntestedVersionWarning",
    "VerificationError",
    "backend",
    "explain",
    "ops",
    "recurrence",
    "register_pattern",
    "register_search",
    "unregister_pattern",
]


def __getattr__(name: str) -> Any:
    """The compiler brings in Dynamo, and `skeleton` the whole matcher, so each is imported when it is first used."""
    if name in ("backend", "explain"):
        return getattr(importlib.import_module("fusion_backend.compiler"), name)
    if name != "skeleton":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("fusion_backend.skeleton")
