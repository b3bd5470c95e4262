"""Adds constants to integers that fit in 16 bits.

LLVM packs two such additions into one `add.s16x2`, whatever the integers' type. For sm_90, `ptxas` 12.8 and 12.9 can
then drop the constant (issue 11581 of Triton). LLVM does not pack inline assembly.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fusion_backend.codegen import printer
from fusion_backend.ir import intervals
from fusion_backend.ir.term import Term

_SHORT = intervals.Interval(-(2**15), 2**16 - 1)  # signed or not


def adds_a_constant(term: Term) -> bool:
    if term.op not in ("add", "sub") or term.dtype.is_floating_point or term.dtype == torch.bool:
        return False
    return sum(arg.op == "const" for arg in term.args) == 1 and _SHORT.holds(intervals.of_term(term))


def addition(term: Term, args: Sequence[str]) -> str:
    """Its code, given that of its arguments. The low 32 bits of each are enough for so small a result."""
    [constant] = [(int(arg.detail) + 2**31) % 2**32 - 2**31 for arg in term.args if arg.op == "const"]
    operands = ", ".join(str(constant) if arg.op == "const" else "$1" for arg in term.args)
    [variable] = [code for code, arg in zip(args, term.args, strict=True) if arg.op != "const"]
    return (
        f'tl.inline_asm_elementwise("{term.op}.s32 $0, {operands};", "=r,r", [tl.cast({variable}, tl.int32)], '
        f"tl.int32, is_pure=True, pack=1).to({printer.TRITON_TYPES[term.dtype]})"
    )
