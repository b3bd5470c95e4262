"""On a GPU an index out of range is a device-side assert. That ends the process, so each test starts its own."""

import pytest
import torch

import fusion_backend
from tests.support.indices import USES, Take
from tests.support.running import INTERPRET, in_new_process

pytestmark = pytest.mark.gpu


def error_of(function, *args):
    try:
        function(*args)
        torch.cuda.synchronize()
    except RuntimeError as error:
        return str(error)
    return None


def misused(name, options):
    """The error of a call with an index just past the end, after a good call."""
    use = USES[name]
    options |= INTERPRET  # Small blocks fuse only so, and a small head only under batch invariance.
    options |= {"fusion.batch_invariant": use.pattern == "linear_log_softmax"}
    good, bad = use.inputs(use.size - 1, "cuda"), use.inputs(use.size, "cuda")
    report = fusion_backend.explain(use.function, options=options)(*good)
    assert any(kernel.asserts for kernel in report.kernels), report
    torch.testing.assert_close(report.output, use.function(*good), rtol=1e-3, atol=1e-3)
    return error_of(torch.compile(use.function, backend="fusion", options=options), *bad)


def misused_template():
    table, at = torch.randn(12, device="cuda"), torch.tensor([1, 12, 3, 4, 5], device="cuda")
    assert torch.equal(Take()(table, at)[0], table[at - 1])
    with torch._inductor.config.patch(assert_indirect_indexing=False):
        unchecked = error_of(Take(), table, at + 10**9)
    return unchecked, error_of(Take(), table, at + 1)


@pytest.mark.parametrize(
    "name",
    ["bias_by_distance", "page", "position_to_copy_to", "expert", "label_under_where", "parameter_of_a_hole"],
)
def test_a_kernel_asserts(name, tmp_path):
    assert "device-side assert" in in_new_process(misused, name, {}, cache=tmp_path)


def test_inductors_setting_turns_the_assert_off(tmp_path):
    assert in_new_process(misused, "page", {"assert_indirect_indexing": False}, cache=tmp_path) is None


def test_a_users_template_asserts_outside_a_compiled_graph(tmp_path):
    unchecked, checked = in_new_process(misused_template, cache=tmp_path)
    assert unchecked is None
    assert "device-side assert" in checked
