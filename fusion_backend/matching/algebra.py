"""The algebra of terms, under the path by which searches import it. It is defined in `ir/algebra.py`."""

from fusion_backend.ir.algebra import *  # noqa: F403
