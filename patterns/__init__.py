"""What to recognise, one module per family. Importing one registers its searches."""

from fusion_backend.patterns import mhc

__all__ = ["mhc"]
