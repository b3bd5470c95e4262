"""What each ATen op means in index notation. Importing a module here registers its rules."""

from fusion_backend.matching.lifting.rules import arithmetic, attention, reductions, views

__all__ = ["arithmetic", "attention", "reductions", "views"]
