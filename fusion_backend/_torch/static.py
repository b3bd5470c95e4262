"""Tells the compiler that a tensor stays where it is, so that CUDA graphs may update it in place."""

from torch._dynamo import mark_static_address

__all__ = ["mark_static_address"]
