"""A `torch.compile` backend that runs model blocks written in plain PyTorch as generated Triton kernels."""

import importlib
from types import ModuleType

from fusion_backend import ops
from fusion_backend.compiler import backend, explain
from fusion_backend.matching.by_example import register_pattern
from fusion_backend.registry import register_search, unregister_pattern
from fusion_backend.report import Report, RetreatWarning
from fusion_backend.verify import VerificationError
from fusion_backend.versions import UntestedVersionWarning

__all__ = [
    "Report",
    "RetreatWarning",
    "UntestedVersionWarning",
    "VerificationError",
    "backend",
    "explain",
    "ops",
    "register_pattern",
    "register_search",
    "unregister_pattern",
]


def __getattr__(name: str) -> ModuleType:
    """`skeleton` brings in the whole matcher, so it is imported when it is first used."""
    if name != "skeleton":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module("fusion_backend.skeleton")
