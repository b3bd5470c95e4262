"""What each ATen op means in index notation. Importing a module here registers its rules."""

from fusion_backend.matching.lifting.rules import arithmetic, attention, bits, reductions, views, writes

__all__ = ["arithmetic", "attention", "bits", "reductions", "views", "writes"]
