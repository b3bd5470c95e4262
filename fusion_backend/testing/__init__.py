"""For our tests and for pattern authors: run, check, snapshot and compile generated kernels without a GPU."""

from fusion_backend.arguments import interpret
from fusion_backend.testing.compiling import Binary, compile_kernels, record_launches, through_inductor
from fusion_backend.testing.fusing import assert_accurate, assert_fuses, in_float64
from fusion_backend.testing.invariance import assert_batch_invariant
from fusion_backend.testing.snapshots import assert_snapshot

__all__ = [
    "Binary",
    "assert_accurate",
    "assert_batch_invariant",
    "assert_fuses",
    "assert_snapshot",
    "compile_kernels",
    "in_float64",
    "interpret",
    "record_launches",
    "through_inductor",
]
