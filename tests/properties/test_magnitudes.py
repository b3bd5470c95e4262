"""Near the ends of each dtype's range, whatever eager holds the fused code holds too, forward and backward."""

import math

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fusion_backend.testing import in_float64
from tests.support.properties import blocks
from tests.support.properties.blocks import BLOCKS, Draw, with_seeds
from tests.support.running import INTERPRET, left_to_inductor

pytestmark = pytest.mark.usefixtures("without_inductor")

SHARES = (-0.9, -0.6, 0, 0.6, 0.9)  # of the dtype's largest exponent
ATTEMPTS, RUNS = 200, 12
QUICK = {blocks.per_head: 2, blocks.post_step: 1, blocks.invariant_reduction: 1, blocks.users_pattern: 2}


def magnitudes(dtype):
    return [2.0 ** round(share * -math.log2(torch.finfo(dtype).tiny)) for share in SHARES]


def trained(function, upstream, *inputs):
    """The results, then the inputs' gradients for random ones of the results, of the size `upstream`."""
    inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in inputs]
    results, generator = tree_leaves(function(*inputs)), torch.Generator().manual_seed(1)
    seeds = [torch.randint(1, 4, r.shape, generator=generator).to(r) * upstream for r in results]
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    return [*results, *torch.autograd.grad(results, leaves, seeds, materialize_grads=True)]


def error(tensor, exact):
    """As a share of the largest element. It is 1 for a flush to zero."""
    return float((tensor.double() - exact).abs().max().detach() / exact.detach().abs().max())


def is_held(tensor, exact):
    return exact.abs().max() >= torch.finfo(tensor.dtype).tiny and error(tensor, exact) < 0.02


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@with_seeds(BLOCKS, QUICK)
def test_what_eager_holds_is_held(block, seed, dtype):
    draw = Draw(block.__name__, seed, dtype, dtype=dtype, scales=magnitudes(dtype)[1:-1])
    made, runs = block(draw), 0
    fused = torch.compile(made.function, backend="fusion", options=INTERPRET | made.options, dynamic=False)
    with made.registration():
        for _ in range(ATTEMPTS):
            upstream, *sizes = draw.rng.choices(magnitudes(dtype), k=1 + len(made.inputs))
            inputs = [t * m if t.is_floating_point() else t for t, m in zip(made.inputs, sizes, strict=True)]
            eager = trained(made.function, upstream, *inputs)
            exact = in_float64(lambda *own: trained(made.function, upstream, *own), *inputs)  # noqa: B023
            held = [at for at, pair in enumerate(zip(eager, exact, strict=True)) if is_held(*pair)]
            if 0 in held and runs < RUNS:
                ours, runs = trained(fused, upstream, *inputs), runs + 1
                lost = [at for at in held if not error(ours[at], exact[at]) < 0.25]
                assert not lost, f"tensors {lost} at {sizes}, with gradients of {upstream}, for {draw}"
            if runs == RUNS:
                break
    assert runs


def test_a_few_queries_over_codes_keep_their_gradients_at_huge_scores():
    """The backward pass subtracts the forward pass's maximum, so both must round a score alike."""
    test_what_eager_holds_is_held(blocks.attention, 5, torch.float32)


ADDED = {
    "addmm": lambda x, a, b, alpha: torch.addmm(x, a[0], b[0], alpha=alpha),
    "addbmm": lambda x, a, b, alpha: torch.addbmm(x, a, b, alpha=alpha),
}


@pytest.mark.parametrize("invariant", [True, False])
@pytest.mark.parametrize(("size", "alpha"), [(2.0**-90, 2.0**76), (2.0**80, -(2.0**-76))])
@pytest.mark.parametrize("name", ADDED)
@pytest.mark.quick(2)
def test_a_product_that_only_alpha_brings_into_range(name, size, alpha, invariant):
    """BLAS may apply `alpha` before the sum. Under batch invariance we hold what either order holds."""
    inputs = torch.zeros(20), torch.rand(2, 3, 20) * size, torch.rand(2, 20, 20) * size

    def function(*inputs):
        return ADDED[name](*inputs, alpha)

    fused = torch.compile(
        function, backend="fusion", options=INTERPRET | {"fusion.batch_invariant": invariant}
    )
    with left_to_inductor(run_eagerly=True):
        ours, eager = (trained(own, 1.0, *inputs) for own in (fused, function))
    exact = in_float64(lambda *own: trained(function, 1.0, *own), *inputs)
    torch.testing.assert_close(ours, [t.float() for t in exact] if invariant else eager, rtol=1e-5, atol=0)
