"""What to recognise, one module per family. Importing one registers its searches."""

from fusion_backend.patterns import attention, einsum, invariant, mhc, mhc_post

__all__ = ["attention", "einsum", "invariant", "mhc", "mhc_post"]
