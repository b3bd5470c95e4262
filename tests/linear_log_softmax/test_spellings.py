"""Each way to write a head fuses, and has float64's values and gradients."""

import pytest

from fusion_backend.testing import assert_fuses
from tests.support.heads import NAME, SPELLINGS, assert_trains, head_inputs, in_slabs

pytestmark = pytest.mark.usefixtures("calls")


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(6)
def test_inference_stores_no_logits(name):
    report = assert_fuses(SPELLINGS[name], *head_inputs(), patterns=[NAME], rtol=1e-5, atol=1e-6)
    first = (
        "logit_summaries" if name == "addmm" else "linear_logit_summaries"
    )  # Its `alpha` stays with cuBLAS.
    assert [kernel.name for kernel in report.kernels] == [first, "logit_statistics"]
    assert not report.misses


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(2)
def test_training_on_kept_logits(name):
    assert_trains(SPELLINGS[name], *head_inputs(trains=True))


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.quick(2)
def test_training_in_slabs(name):
    with in_slabs():
        assert_trains(SPELLINGS[name], *head_inputs(trains=True))
