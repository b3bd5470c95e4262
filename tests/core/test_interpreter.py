"""What the harness corrects in Triton's interpreter."""

import functools
import textwrap

import pytest
import torch
import triton.language as tl

from fusion_backend._triton import interpreter
from fusion_backend.codegen import runtime
from fusion_backend.codegen.plan import Kernel


def run(body, a, b, dtype, count=3):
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
    kernel, c = runtime.load(Kernel("kernel", source)), torch.empty(16, 16, dtype=dtype, device=a.device)
    if a.is_cuda:
        kernel[(1,)](a, b, c, count)
    else:
        interpreter.run(kernel, (1,), [a, b, c, count])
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


def odd_values():
    a = torch.randn(16, 16)
    a[0], a[1, 0], a[2, :3] = torch.nan, torch.nan, torch.tensor([1e20, -1e20, 1 + 2**-12])
    return a


def truncated(x, bits):
    return (x.view(torch.int32) & -(1 << bits)).view(torch.float32)


def halves():
    return torch.randint(-8, 8, (16, 16)).bfloat16() / 2


def normal():
    return torch.randn(16, 16)


# With a GPU these run on it, which shows that the expected values are the hardware's.
AS_ON_A_GPU = {
    "c = tl.maximum(a, b)": (odd_values, torch.fmax),
    "c = tl.minimum(a, b)": (odd_values, torch.fmin),
    "c = tl.maximum(a, b, tl.PropagateNan.ALL)": (odd_values, torch.maximum),
    "c = tl.clamp(a, 0.0, 1.0)": (odd_values, lambda a, b: a.nan_to_num(0).clamp(0, 1)),
    "c = tl.max(a, 1)[:, None] + 0 * b": (
        odd_values,
        lambda a, b: functools.reduce(torch.fmax, a.T)[:, None].expand(16, 16),
    ),
    "c = a.to(tl.int32)": (
        odd_values,
        lambda a, b: a.double().nan_to_num(0).clamp(-(2**31), 2**31 - 1).int(),
    ),
    "c = a.to(tl.bfloat16, fp_downcast_rounding='rtz')": (normal, lambda a, b: truncated(a, 16).bfloat16()),
    "c = tl.fma(a, a, b)": (normal, lambda a, b: (a.double() ** 2 + b).float()),
    "c = tl.dot(a, (at % 17 == 0).to(tl.float32))": (normal, lambda a, b: truncated(a, 13)),
    "c = tl.dot(a, (at % 17 == 0).to(tl.float32), input_precision='ieee')": (normal, lambda a, b: a),
    "c = -a": (halves, lambda a, b: -a),
    "c = tl.fma(a, a, a)": (halves, lambda a, b: a * a + a),
    "c = tl.sum(a, 1)[:, None] + a": (halves, lambda a, b: a.sum(1, keepdim=True) + a),
    "c = count + count + at * 0": (normal, lambda a, b: torch.full((16, 16), 2**32 + 2)),
}


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("body", AS_ON_A_GPU)
def test_rounding_and_nan_are_a_gpus(body, device):
    make, function = AS_ON_A_GPU[body]
    a, b = make(), normal()
    expected = function(a, b)
    actual = run(body, a.to(device), b.to(device), expected.dtype, count=2**31 + 1)
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0, equal_nan=True)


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
