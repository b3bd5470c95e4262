"""The formats in which `torch.export` stores calls of `ops`. Every later release must run a program in any of them."""

from fusion_backend.stored import fusion1, fusion2

__all__ = ["fusion1", "fusion2"]
