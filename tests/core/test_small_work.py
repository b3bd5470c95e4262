"""Counters, outer products and `topk` of a few rows take no launch of their own."""

import pytest
import torch
from functorch.compile import make_boxed_func

from fusion_backend._torch import backward, small_work


@pytest.fixture
def left(monkeypatch, device):
    """The ATen calls that Inductor gets. A CPU stands in for the GPU, and runs them eagerly."""
    names, inner = [], backward.inner_compiler

    def compile_aten(gm, *args, **kwargs):
        names.extend(str(node.target) for node in gm.graph.nodes)
        return inner()(gm, *args, **kwargs) if device == "cuda" else make_boxed_func(gm.forward)

    monkeypatch.setattr(small_work, "DEVICES", (device,))
    monkeypatch.setattr(backward, "inner_compiler", lambda: compile_aten)
    with torch._inductor.config.patch(force_disable_caches=True):
        yield names


def test_counters_advance_together_after_all_reads(left, device):
    def step(counters, x):
        for at, counter in enumerate(counters):
            x.index_copy_(0, counter[None], x[:1] + at)
            counter.add_(1 + at // 3)
        return x * counters[1]

    ours, eager = (
        [[*map(torch.clone, torch.arange(4, device=device))], torch.ones(16, device=device)] for _ in "oe"
    )
    for _ in range(2):
        torch.testing.assert_close(
            (torch.compile(step, backend="fusion")(*ours), ours), (step(*eager), eager)
        )
    assert left.count("aten._foreach_add.Scalar") == 1


@pytest.mark.parametrize(("depth", "is_pointwise"), [(1, True), (2, False)])
def test_an_outer_product_is_pointwise(depth, is_pointwise, left, device):
    a, b = torch.randn(depth, 8, 2, device=device).permute(2, 1, 0), torch.randn(2, depth, 3, device=device)
    torch.testing.assert_close(torch.compile(torch.bmm, backend="fusion")(a, b), a @ b, check_stride=True)
    assert ("aten.bmm.default" not in left) == is_pointwise


@pytest.mark.parametrize(
    ("shape", "arguments", "is_sorted"),
    [
        ((3, 60), (8,), True),
        ((60, 3), (8, 0, False), True),
        ((3, 513), (8,), False),
        ((257, 60), (8,), False),
    ],
)
def test_topk_of_a_few_short_rows_is_a_sort(shape, arguments, is_sorted, left, device):
    x = torch.randn(shape, device=device)
    x[0, 1], x[1, 1], x[2, 1] = torch.nan, torch.inf, -torch.inf
    actual = torch.compile(lambda x: x.topk(*arguments), backend="fusion")(x)
    torch.testing.assert_close(tuple(actual), tuple(x.topk(*arguments)), equal_nan=True, check_stride=True)
    assert ("aten.topk.default" not in left) == is_sorted


@pytest.mark.gpu
def test_ties_go_to_eagers_candidates():
    x = torch.randint(6, (64, 100), device="cuda").float()
    x[0] = torch.nan
    actual = torch.compile(lambda x: x.topk(20), backend="fusion")(x)
    assert torch.equal(actual.indices.sort().values, x.topk(20).indices.sort().values)
