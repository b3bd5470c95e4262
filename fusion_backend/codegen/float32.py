"""Triton functions that multiply float32 blocks on the tensor cores, over all of float32's range.

Three bfloat16 pieces have a float32's 24 bits, but a bfloat16 has no bit below 2**-133 and a float32 has them down to
2**-149. So a number is multiplied by 2**16 before it is cut, which makes the pieces exact down to the least subnormal.
At the other end, whatever the pieces cannot hold leaves an infinity or a NaN in their product, never a wrong finite
number. A kernel looks for those after its loop, where that costs little, and computes them again in plain float32:
see `with_second_pass` in `codegen/float32.jinja`.

A template calls these functions by name, and its kernel imports them.
"""

import triton
import triton.language as tl


@triton.jit
def cut_float32(x: tl.tensor, scale: tl.constexpr = 2.0**16) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Three bfloat16 blocks, largest first, that add up to `x * scale`.

    With the default scale that is exact, also for subnormals, and from 2**112 up one block is not finite.
    """
    rest = x.to(tl.float32) * scale
    # Cut by masks: converting to bfloat16 and back takes a slow instruction. Only `high` is rounded to nearest.
    high = ((rest.to(tl.uint32, bitcast=True) + 0x8000) & 0xFFFF0000).to(tl.float32, bitcast=True)
    rest -= high
    middle = (rest.to(tl.uint32, bitcast=True) & 0xFFFF0000).to(tl.float32, bitcast=True)
    return high.to(tl.bfloat16), middle.to(tl.bfloat16), (rest - middle).to(tl.bfloat16)


@triton.jit
def _scaled_dot(x: tl.tensor, y: tl.tensor, pieces: tl.constexpr, scale: tl.constexpr = 2.0**16) -> tl.tensor:
    """`x @ y`, times `scale` for each operand that is cut. The smallest products go first."""
    if x.dtype == tl.bfloat16:
        high, middle, low = cut_float32(y, scale)
        product = tl.dot(x, high, tl.dot(x, middle, tl.dot(x, low) if pieces == 3 else None))
    elif y.dtype == tl.bfloat16:
        high, middle, low = cut_float32(x, scale)
        product = tl.dot(high, y, tl.dot(middle, y, tl.dot(low, y) if pieces == 3 else None))
    else:
        x_high, x_middle, x_low = cut_float32(x, scale)
        y_high, y_middle, y_low = cut_float32(y, scale)
        # Of the nine products, three are below the last bit.
        product = (
            tl.dot(x_middle, y_middle, tl.dot(x_high, y_low, tl.dot(x_low, y_high))) if pieces == 3 else None
        )
        product = tl.dot(x_high, y_high, tl.dot(x_high, y_middle, tl.dot(x_middle, y_high, product)))
    return product


@triton.jit
def fast_dot(x: tl.tensor, y: tl.tensor, total: tl.tensor = 0.0, pieces: tl.constexpr = 3) -> tl.tensor:
    """`total + x @ y` on the tensor cores, to 24 bits or, with two `pieces`, to about 16. One operand may be bfloat16.

    An element may be infinite or NaN where an operand reaches 2**112, or the product 2**96.
    """
    unit: tl.constexpr = 2.0**-16 if x.dtype == tl.bfloat16 or y.dtype == tl.bfloat16 else 2.0**-32
    return tl.fma(_scaled_dot(x, y, pieces), unit, total)


@triton.jit
def plain_dot(x: tl.tensor, y: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + x @ y` by float32 multiply-adds, slowly. Triton's "ieee" dot would take all of a kernel's registers."""
    depth = tl.arange(0, x.shape[1])
    for k in range(x.shape[1]):
        column = tl.sum(tl.where(depth[None, :] == k, x.to(tl.float32), 0.0), 1, keep_dims=True)
        row = tl.sum(tl.where(depth[:, None] == k, y.to(tl.float32), 0.0), 0, keep_dims=True)
        total = tl.fma(column, row, total)
    return total


@triton.jit
def rough_dot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    """`x @ y` to about 16 bits, over all of float32's range. An operand below 2**-118 keeps fewer."""
    return _scaled_dot(x, y, 2, 1.0)


@triton.jit
def safe_dot(x: tl.tensor, y: tl.tensor, total: tl.tensor = 0.0, pieces: tl.constexpr = 3) -> tl.tensor:
    """`total + x @ y`, with the bits of `fast_dot` wherever that is finite. It is too slow for a hot loop."""
    product = _scaled_dot(x, y, pieces)
    unit: tl.constexpr = 2.0**-16 if x.dtype == tl.bfloat16 or y.dtype == tl.bfloat16 else 2.0**-32
    result = tl.fma(product, unit, total)
    if not all_finite(product):  # Not `result`: after one NaN in `total`, each step would be slow.
        result = finite_or(result, plain_dot(x, y, zeros_as(result) + total))
    return result


@triton.jit
def mended(result: tl.tensor, x: tl.tensor, y: tl.tensor, total: tl.tensor = 0.0) -> tl.tensor:
    """`result`, which is `total + x @ y` in float16, with the infinities that rounding `x` turned into NaN.

    Such products cannot overflow, so signs and zeros alone decide an element that is not finite.
    """
    signs = tl.where(x > 0, tl.maximum(x, 1.0), tl.where(x < 0, tl.minimum(x, -1.0), x))
    return finite_or(result, tl.dot(signs.to(tl.float16), y) + total)


@triton.jit
def all_finite(x: tl.tensor) -> tl.tensor:
    return tl.sum(x * 0.0) == 0.0


@triton.jit
def finite_or(x: tl.tensor, otherwise: tl.tensor) -> tl.tensor:
    return tl.where(x * 0.0 == 0.0, x, otherwise)


@triton.jit
def zeros_as(x: tl.tensor) -> tl.tensor:
    """Zeros in the layout of `x`. Converting a sum from another layout would spill registers."""
    return finite_or(x, 0.0) * 0.0
