"""What to recognise, one package per family. Importing one registers its searches."""

from fusion_backend import registry
from fusion_backend.patterns import (
    attention,
    einsum,
    experts,
    indexer,
    invariant,
    linear_log_softmax,
    mhc,
    projection,
    recurrence,
    short_convolution,
)

__all__ = [
    "attention", "einsum", "experts", "indexer", "invariant", "linear_log_softmax", "mhc", "projection",
    "recurrence", "short_convolution",
]  # fmt: skip

registry.mark_as_built_in()  # Registering a pattern imports this package first, so no user's is among them.
