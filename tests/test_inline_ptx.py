"""The interpreter's inline PTX and bit counts."""

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from fusion_backend._triton import interpreter, ptx


@triton.jit
def shuffle(words, out):
    at = tl.arange(0, 8)
    low, high = tl.inline_asm_elementwise(
        "{ .reg .b32 t; xor.b32 t, $2, 0x01000000; prmt.b32 $0, t, 0x55, 0x4a03; mov.b32 $1, t; }",
        "=r,=r,r",
        [tl.load(words + at)],
        (tl.int32, tl.int32),
        is_pure=True,
        pack=1,
    )
    tl.store(out + at, low)
    tl.store(out + 8 + at, libdevice.popc(high))
    tl.store(out + 16 + at, libdevice.ffs(high))


def test_the_interpreter_computes_what_the_gpu_does(device):
    words = torch.tensor([0x12B45678, 0x01000000, -1, 0x00340000] * 2, dtype=torch.int32, device=device)
    out = words.new_empty(3, 8)
    if device == "cuda":
        shuffle[(1,)](words, out)
    else:
        interpreter.run(shuffle, (1,), [words, out])
    assert out[:, :4].tolist() == [
        [0x55FF7813, 0x55000000, 0x55FFFFFE, 0x55000001],
        [15, 0, 31, 4],
        [4, 0, 1, 19],
    ]


def test_packed_halves_subtract_separately():
    a, b = np.array([[1, 2], [3, 4]], np.float16), np.array([[0.5, 4], [3, -1]], np.float16)
    [result] = ptx.run("sub.f16x2 $0, $1, $2;", "=r,r,r", [a, b], [np.float16], 2)
    assert result.tolist() == [[0.5, -2], [0, 5]]


@triton.jit
def round_pairs(values, out):
    at = tl.arange(0, 256)
    x = tl.load(values + at)
    tl.store(
        out + at,
        tl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], tl.bfloat16, True, 2),
    )


def test_pairs_round_to_the_nearest_even_bfloat16(device):
    values = torch.randn(256, device=device)
    values[:5] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, -torch.inf, torch.nan])
    out = torch.empty_like(values, dtype=torch.bfloat16)
    if device == "cuda":
        round_pairs[(1,)](values, out, num_warps=1)
    else:
        interpreter.run(round_pairs, (1,), [values, out])
    torch.testing.assert_close(out, values.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_an_unknown_instruction_is_named():
    with pytest.raises(NotImplementedError, match=r"brev\.b32"):
        ptx.run("brev.b32 $0, $1;", "=r,r", [np.zeros(2, np.int32)], [np.int32], 1)
