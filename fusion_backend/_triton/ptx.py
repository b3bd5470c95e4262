"""Executes the inline PTX of `tl.inline_asm_elementwise` with NumPy, for the interpreter."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

_WARP = 32


def _permute(low: np.ndarray, high: np.ndarray, selector: np.ndarray) -> np.ndarray:
    """Each nibble of `selector` picks one of eight bytes. Its top bit spreads that byte's sign instead."""
    pool = low.astype(np.uint64) | high.astype(np.uint64) << 32
    result = np.zeros_like(low)
    for place in range(4):
        nibble = selector >> 4 * place
        byte = (pool >> 8 * (nibble & 7) & 255).astype(np.uint32)
        result |= np.where(nibble & 8, (byte >> 7) * 255, byte) << 8 * place
    return result


def _logic(a: np.ndarray, b: np.ndarray, c: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Bit `4a + 2b + c` of `table` is the result for those three bits."""
    result = np.zeros_like(a)
    for row in range(8):
        hit = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        result |= hit * (table >> row & 1)
    return result


def _round_pair(high: np.ndarray, low: np.ndarray) -> np.ndarray:
    pairs = torch.from_numpy(np.stack([low, high], 1).view(np.float32)).bfloat16()
    return pairs.view(torch.int32).numpy().view(np.uint32).ravel()


def _fma_of_pairs(dtype: torch.dtype, *registers: np.ndarray) -> np.ndarray:
    a, b, c = (torch.from_numpy(own.view(np.int16)).view(dtype).double() for own in registers)
    return (a * b + c).to(dtype).view(torch.int32).numpy().view(np.uint32)


def _signed_field(word: np.ndarray, start: np.ndarray, length: np.ndarray) -> np.ndarray:
    return ((word << 32 - start - length).view(np.int32) >> (32 - length).view(np.int32)).view(np.uint32)


def _shuffle(value: np.ndarray, lane: np.ndarray, *_: np.ndarray) -> np.ndarray:
    """Each thread gets the `value` of the thread in its warp that `lane` names."""
    return value[np.arange(value.size) // _WARP * _WARP + lane % _WARP]


INSTRUCTIONS: dict[str, Callable[..., np.ndarray]] = {
    "cvt.rn.bf16x2.f32": _round_pair,
    "fma.rn.f16x2": functools.partial(_fma_of_pairs, torch.float16),
    "fma.rn.bf16x2": functools.partial(_fma_of_pairs, torch.bfloat16),
    "add.s32": np.add,
    "sub.s32": np.subtract,
    "mov.b32": np.copy,
    "mov.u32": np.copy,
    "bfe.s32": _signed_field,
    "shfl.sync.idx.b32": _shuffle,
    "lop3.b32": _logic,
    "shr.b32": np.right_shift,
    "xor.b32": np.bitwise_xor,
    "tanh.approx.f32": lambda a: np.tanh(a.view(np.float32)).view(np.uint32),
    "prmt.b32": _permute,
    "sub.f16x2": lambda a, b: (a.view(np.float16) - b.view(np.float16)).view(np.uint32),
}


def run(
    asm: str, constraints: str, arguments: Sequence[np.ndarray], dtypes: Sequence[Any], pack: int
) -> list[np.ndarray]:
    """One result per dtype. Each `pack` elements of an argument or a result fill whole 32-bit registers."""
    arguments = np.broadcast_arrays(*arguments)
    shape, size = arguments[0].shape, arguments[0].size
    groups = -(-size // (pack * _WARP)) * _WARP  # one for each thread
    widths = [pack * np.dtype(dtype).itemsize // 4 for dtype in dtypes]
    words = [w for a in arguments for w in np.resize(a, (groups, pack)).view(np.uint32).T]
    if constraints.split(",") != ["=r"] * sum(widths) + ["r"] * len(words):
        raise ValueError(
            f"the constraints {constraints!r} do not describe {pack} elements in 32-bit registers"
        )
    registers = {f"${at}": word.copy() for at, word in enumerate(words, sum(widths))}
    registers["%laneid"] = np.arange(groups, dtype=np.uint32) % _WARP

    def operand(text: str) -> np.ndarray:
        return (
            np.full(groups, int(text, 0) % 2**32, np.uint32) if text[0] in "-0123456789" else registers[text]
        )

    for statement in asm.strip("{} \n").split(";"):
        opcode, *operands = statement.replace(",", " ").split() or [".reg"]
        if opcode in INSTRUCTIONS:
            registers[operands[0]] = INSTRUCTIONS[opcode](*map(operand, operands[1:]))
        elif opcode != ".reg":
            raise NotImplementedError(f"the interpreter lacks the PTX instruction {opcode}")
    outputs = (registers[f"${at}"] for at in range(sum(widths)))
    return [
        np.stack([next(outputs) for _ in range(width)], 1).view(dtype).ravel()[:size].reshape(shape)
        for width, dtype in zip(widths, dtypes, strict=True)
    ]
