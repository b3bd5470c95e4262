"""What to recognise, one module per family. Importing one registers its searches."""

from fusion_backend.patterns import mhc, mhc_post

__all__ = ["mhc", "mhc_post"]
