"""An index out of range raises where eager does, in every family."""

import pytest
import torch
from torch._inductor import config

from fusion_backend._torch.ordering import add_in_order
from fusion_backend.testing import assert_fuses, compile_kernels, record_launches, through_inductor
from tests.support import indices
from tests.support.indices import KEYS, POOL, USES, Take, attend, paged_inputs, positions, qkv
from tests.support.running import compiled

ERRORS = IndexError, RuntimeError
TOLERANCE = {"rtol": 1e-4, "atol": 1e-4}


def out_of_range():
    return pytest.raises(ERRORS, match=r"out of (bounds|range)")


def asserts(report):
    return any("device_assert" in kernel.source for kernel in report.kernels)


@pytest.mark.parametrize("name", USES)
@pytest.mark.quick(8)
def test_an_index_is_taken_or_refused_as_in_eager(name, calls):
    use = USES[name]
    fused = compiled(use.function)
    assert asserts(assert_fuses(use.function, *use.inputs(use.size - 1), patterns=[use.pattern], **TOLERANCE))
    for number in (use.size, -use.size - 1, *[-1] * (not use.wraps)):
        with out_of_range():
            use.function(*use.inputs(number))
        with out_of_range():
            fused(*use.inputs(number))
    if use.wraps:
        torch.testing.assert_close(*(f(*use.inputs(-use.size)) for f in (fused, use.function)), **TOLERANCE)


@pytest.mark.parametrize("name", ["bias_in_a_skipped_tile", "page", "expert", "label_of_a_loss"])
@pytest.mark.quick(1)
def test_under_batch_invariance_and_with_symbolic_sizes(name, calls):
    use = USES[name]
    options = {"fusion.interpret": True, "fusion.batch_invariant": True}
    fused = torch.compile(use.function, backend="fusion", options=options, dynamic=True)
    torch.testing.assert_close(*(f(*use.inputs(0)) for f in (fused, use.function)), **TOLERANCE)
    with out_of_range():
        fused(*use.inputs(use.size))


def by_distance(q, k, v, table):
    i, j = positions(q, k)
    return attend(q, k, v, table[(i - j).abs()], (j <= i) & (j > i - 8))


@pytest.mark.parametrize("queries", [40, 1])
@pytest.mark.quick(1)
def test_an_index_from_positions(queries, calls):
    inputs = qkv(queries, 40)
    assert not asserts(
        assert_fuses(by_distance, *inputs, torch.randn(40), patterns=["attention"], **TOLERANCE)
    )
    with out_of_range():
        compiled(by_distance)(*inputs, torch.randn(39))


@pytest.mark.slow
def test_an_index_from_symbolic_positions_and_a_constant_one(calls):
    fused, table = compiled(by_distance, dynamic=True), torch.randn(45)
    torch.testing.assert_close(
        fused(*(inputs := qkv(45, 45)), table), by_distance(*inputs, table), **TOLERANCE
    )
    with out_of_range():
        fused(*qkv(46, 46), table)
    with out_of_range():
        compiled(lambda q, k, v, table: attend(q, k, v, table[torch.full((45,), 45)]))(*inputs, table)


@pytest.mark.parametrize(
    "index",
    [
        lambda i, j, codes: (i - j).clamp(-15, 16) + 15,
        lambda i, j, codes: (j - i).clamp(-32, 0),
        lambda i, j, codes: (i - j) % 32,
        lambda i, j, codes: codes & 31,
        lambda i, j, codes: torch.where(j < i, codes.abs().clamp(0, 31), j // 2),
    ],
)
@pytest.mark.quick(1)
def test_an_index_that_is_sure_to_be_in_range_is_not_checked(index, calls):
    def block(q, k, v, table, codes):
        return attend(q, k, v, table[index(*positions(q, k), codes)])

    inputs = *qkv(40, 40), torch.randn(32), torch.randint(-99, 99, (40,))
    assert not asserts(assert_fuses(block, *inputs, patterns=["attention"], **TOLERANCE))


def _by_slot(q, k, v, table, used):
    j = torch.arange(KEYS)
    slots = table[:, j // indices.PAGE] * indices.PAGE + j % indices.PAGE
    return attend(q, k.flatten(0, 1)[slots], v.flatten(0, 1)[slots], live=j < used[:, None, None])


PAGED = {
    "length": (indices.page, lambda *inputs: inputs),
    "finite_mask": (lambda *inputs: indices.page(*inputs, fill=-1e9), lambda *inputs: inputs),
    "mask_as_data": (indices.page_in_a_hole, indices.with_holes),
    "slots": (_by_slot, lambda *inputs: inputs),
}


@pytest.mark.parametrize("name", PAGED)
@pytest.mark.quick(2)
def test_a_block_table_is_checked_up_to_the_live_length(name, calls):
    """The second sequence has one token in its sixth page."""
    function, prepare = PAGED[name]
    fused, (*tensors, table, used) = compiled(function), paged_inputs(0)
    expected = function(*prepare(*tensors, table, used))
    table[1, 6:], table[0, 9:] = 10**6, -(10**6)
    torch.testing.assert_close(fused(*prepare(*tensors, table, used)), expected, **TOLERANCE)
    table[1, 5] = POOL
    with out_of_range():
        fused(*prepare(*tensors, table, used))


def test_a_negative_index_of_an_ordered_scatter():
    with out_of_range():
        add_in_order(torch.zeros(4), [], [torch.tensor([1, -1])], torch.ones(2), 0, None)


def test_a_users_template():
    table, at = torch.randn(12), torch.tensor([1, 12, 3, 4, 5])
    assert torch.equal(Take()(table, at)[0], table[at - 1])
    for wrong in (at + 1, at - 1):
        with out_of_range():
            Take()(table, wrong)


def test_without_inductors_asserts_a_kernel_stays_inside_its_tensors(calls):
    """The interpreter raises on an access outside a kernel's arguments."""
    with config.patch(assert_indirect_indexing=False):
        assert torch.equal(*(compiled(indices.page)(*USES["page"].inputs(n)) for n in (10**6, POOL - 1)))
        assert Take()(torch.arange(12.0), torch.full((5,), 99))[0].tolist() == [11] * 5


@pytest.mark.slow
def test_the_setting_among_the_options():
    options = {"fusion.interpret": True, "assert_indirect_indexing": False}
    fused = torch.compile(indices.page, backend="fusion", options=options)
    assert torch.equal(*(fused(*USES["page"].inputs(n)) for n in (10**6, POOL - 1)))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["page", "bias_by_distance", "label_into_a_slice"])
def test_in_inductors_own_module(name):
    use = USES[name]
    with through_inductor():
        fused = compiled(use.function)
        torch.testing.assert_close(*(f(*use.inputs(0)) for f in (fused, use.function)), **TOLERANCE)
        with out_of_range():
            fused(*use.inputs(use.size))


@pytest.mark.parametrize("enabled", [True, False])
def test_a_compiled_kernel_has_the_assert_and_no_other(enabled):
    with config.patch(assert_indirect_indexing=enabled):
        [binary] = compile_kernels(Take(), torch.randn(12), torch.ones(5, dtype=torch.int64))
    assert binary.ttgir.count("tt.assert") == enabled


@pytest.mark.parametrize("name", ["page", "bias_by_distance", "expert"])
@pytest.mark.quick(1)
def test_no_kernel_with_a_product_asserts(name, calls):
    """An assert would cost it its asynchronous products."""
    with record_launches(run=False) as launched:
        compiled(USES[name].function)(*USES[name].inputs(0))
    [checker] = [launch.kernel for launch in launched if launch.kernel.asserts]
    assert "tl.dot" not in checker.source
