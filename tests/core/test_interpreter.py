"""What the harness corrects in Triton's interpreter."""

import textwrap

import pytest
import torch
import triton.language as tl

from fusion_backend.codegen import interpreter, runtime
from fusion_backend.codegen.plan import Kernel


def run(body, a, b, dtype):
    """Runs `body`, which turns the 16 × 16 tiles `a` and `b` into `c`."""
    source = textwrap.dedent(f"""
        import triton
        import triton.language as tl
        from triton.language.extra import libdevice

        @triton.jit
        def kernel(A, B, C, count):
            at = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
            a, b = tl.load(A + at), tl.load(B + at)
            {body}
            tl.store(C + at, c)
    """)
    c = torch.empty(16, 16, dtype=dtype)
    interpreter.run(runtime.load(Kernel("kernel", source)), (1,), [a, b, c, 3])
    return c


@pytest.fixture
def tiles():
    return torch.randn(16, 16), torch.randn(16, 16)


def test_bfloat16_arithmetic(tiles):
    a, b = (t.bfloat16() for t in tiles)
    assert torch.equal(
        run("c = tl.where(a < b, a + b, a * 2.5)", a, b, a.dtype), torch.where(a < b, a + b, a * 2.5)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float8_e4m3fn])
def test_dot_and_rounding_to_nearest(dtype, tiles):
    a, b = (t.to(dtype) for t in tiles)
    assert torch.equal(run("c = a", *tiles, dtype).float(), a.float())
    torch.testing.assert_close(run("c = tl.dot(a, b)", a, b, torch.float32), a.float() @ b.float())


def test_int8_to_bfloat16():
    a = torch.arange(-128, 128, dtype=torch.int8).view(16, 16)
    assert torch.equal(run("c = a.to(tl.bfloat16)", a, a, torch.bfloat16), a.bfloat16())


def test_libdevice(tiles):
    torch.testing.assert_close(run("c = libdevice.tanh(a)", *tiles, torch.float32), tiles[0].tanh())


def test_a_loop_bound_known_at_run_time(tiles):
    body = "c = a\n            for _ in range(count):\n                c += b"
    torch.testing.assert_close(run(body, *tiles, torch.float32), tiles[0] + 3 * tiles[1])


def test_an_access_outside_the_arguments_is_an_error(tiles):
    with pytest.raises(Exception, match="outside its arguments"):
        run("c = tl.load(A + at + 1)", *tiles, torch.float32)


def test_triton_is_left_as_it_was(tiles):
    before = [dict(vars(part)) for part in (tl, tl.core, tl.tensor, tl.math)]
    run("c = a + tl.sum(b) + a.max(1)[:, None]", *tiles, torch.float32)
    assert [dict(vars(part)) for part in (tl, tl.core, tl.tensor, tl.math)] == before
