"""`_grouped_mm` outside a fused block, and gradients that add at indices."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx

from fusion_backend._torch import ordering
from fusion_backend.lowerings.experts.grouped_mm import grouped_product, grouped_sums
from fusion_backend.testing import (
    assert_accurate,
    assert_snapshot,
    compile_kernels,
    interpret,
    record_launches,
    through_inductor,
)
from tests.support.running import INTERPRET, gradients

pytestmark = pytest.mark.filterwarnings("error:.*not batch invariant")
OPTIONS = INTERPRET | {"fusion.batch_invariant": True}


def invariant(function, **kwargs):
    return torch.compile(function, backend="fusion", options=OPTIONS, fullgraph=True, **kwargs)


def one_by_one(x, weight, ends):
    spans = list(itertools.pairwise([0, *ends.tolist()]))
    products = [x[begin:end] @ own for (begin, end), own in zip(spans, weight, strict=True)]
    return F.pad(torch.cat(products), (0, 0, 0, len(x) - spans[-1][1]))


def inputs(counts, depth=48, columns=40, dtype=torch.bfloat16, beyond=0, device="cpu"):
    x, weight = torch.randn(sum(counts) + beyond, depth), torch.randn(len(counts), columns, depth).mT
    ends = torch.tensor(counts, device=device).cumsum(0, dtype=torch.int32)
    return x.to(device, dtype).requires_grad_(), weight.to(device, dtype).requires_grad_(), ends


@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ([3, 0, 17, 1], {"beyond": 5}),
        ([0, 130, 70], {"depth": 72, "columns": 136}),
        ([200], {"dtype": torch.float16}),
        ([0, 0, 1], {"dtype": torch.float32}),
        ([64, 64, 0, 0], {"depth": 64, "columns": 128}),
        ([0, 0], {"beyond": 3, "depth": 5, "columns": 3}),
        ([2, 3], {"depth": 1, "columns": 1}),
    ],
)
def test_each_group_meets_its_own_weight_forward_and_backward(counts, options, device):
    x, weight, ends = given = inputs(counts, device=device, **options)
    with interpret():
        found = gradients(grouped_product, *given)
    assert_accurate(
        found, gradients(one_by_one, *given), gradients(one_by_one, x.double(), weight.double(), ends)
    )


def test_nothing_outside_a_group_reaches_its_results(device):
    x, weight, ends = (t.detach() for t in inputs([5, 20, 3], beyond=2, device=device))
    x[5:25], x[28:], weight[1] = torch.nan, torch.nan, torch.nan
    with interpret():
        out, sums = grouped_product(x, weight, ends), grouped_sums(x, x, ends)
    assert out.isnan().any(1).tolist() == [False] * 5 + [True] * 20 + [False] * 5
    assert sums.isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_a_row_has_the_same_bits_whoever_shares_its_expert(device):
    x, weight, _ = inputs([1, 1], depth=256, device=device)
    results = []
    for before, after in [(0, 0), (3, 1), (40, 9), (300, 130)]:
        rows = torch.cat([torch.randn(before + after, 256).to(x), x[:1]])
        ends = torch.tensor([before, len(rows)], dtype=torch.int32, device=device)
        with interpret():
            results.append(grouped_product(rows, weight, ends)[-1])
    assert all(torch.equal(results[0], other) for other in results[1:])


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize(
    "shapes", [((24, 16), (3, 16, 8)), ((8, 24), (24, 16)), ((3, 8, 16), (16, 24)), ((3, 8, 16), (3, 16, 24))]
)
def test_every_form_of_grouped_mm_is_taken(shapes):
    a, b = (torch.randn(shape).bfloat16() for shape in shapes)
    ends = torch.tensor([8, 8, 24], dtype=torch.int32) if a.dim() + b.dim() < 6 else None
    with record_launches() as launched:
        found = invariant(lambda a, b, ends: F.grouped_mm(a, b, offs=ends), dynamic=a.dim() == 2)(a, b, ends)
    assert launched
    torch.testing.assert_close(found, F.grouped_mm(a, b, offs=ends))


@pytest.mark.parametrize("rows", [8, 4096, 65536])
@pytest.mark.quick(1)
def test_the_kernels_compile_for_hopper_without_spills(rows):
    x, ends = torch.empty(rows, 2048, dtype=torch.bfloat16), torch.empty(128, dtype=torch.int32)
    weight = torch.empty(128, 1536, 2048, dtype=torch.bfloat16)

    def both():
        grouped_sums(out := grouped_product(x, weight.mT, ends), x, ends)
        grouped_product(out, weight, ends)

    assert not any(binary.spilled_bytes for binary in compile_kernels(both))


def test_snapshot():
    with interpret(), record_launches(run=False) as launched:
        grouped_product(*inputs([100, 156], depth=256, columns=256))
    assert_snapshot([launched[0].kernel], "grouped")


def picking(table, x, ids):
    picked = x.index_select(-1, ids[0]), x.gather(1, ids % 4), x[ids // 2, 1:]
    return F.embedding(ids, table, padding_idx=1), *picked, x.bfloat16().index_select(0, ids[1] // 2)


def picking_inputs(count=9, device="cpu"):
    table, x = (torch.randn(shape, device=device, requires_grad=True) for shape in [(6, 3), (4, 6)])
    return table, x, torch.randint(6, (3, count), device=device)


def test_additions_at_indices_keep_their_values_when_they_are_ordered():
    def function(x, ids, values):
        added = (
            x.index_add(-1, ids[0], values),
            x.scatter_add(1, ids, values),
            x.index_put((ids // 2,), x[0], True),
        )
        return *added, torch.full((6, 9), 0.0).index_add(0, ids[:, 0], values[1:])

    given = *(t.detach() for t in picking_inputs()[1:]), torch.randn(4, 9)
    module = make_fx(function, tracing_mode="fake")(*given)
    ordering.order_additions(module)
    assert module.code.count("add_in_order.default(") == 4
    torch.testing.assert_close(module(*given), function(*given))


@pytest.mark.slow
def test_inductor_adds_no_gradient_with_atomics():
    given = picking_inputs()
    with through_inductor() as modules:
        found = gradients(invariant(picking), *given)
    torch.testing.assert_close(found, gradients(picking, *given), atol=2e-2, rtol=1e-2)
    assert modules[-1].count("add_in_order.default(") == 5
    assert "atomic_add" not in modules[-1]


@pytest.mark.gpu
def test_gradients_that_add_at_indices_repeat():
    fast, given = invariant(picking), picking_inputs(100_000, "cuda")
    seeds = [torch.randn_like(result) for result in fast(*given)]
    first, *others = (torch.autograd.grad(fast(*given), given[:2], seeds) for _ in range(5))
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)
