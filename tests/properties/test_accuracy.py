"""The random tests' comparison forgives eager's luck, and nothing else."""

import pytest
import torch

from tests.support.properties.accuracy import assert_as_accurate_as_eager


def ones():
    return torch.ones(64, requires_grad=True)


def rounded_sum(x):
    """Exact at ones, and off by about 0.01 near them."""
    return x.bfloat16().float().sum()


def test_an_error_like_eagers_usual_one_passes_where_eager_is_exact():
    assert_as_accurate_as_eager(lambda x: rounded_sum(x) + 0.01, rounded_sum, ones())


def test_a_less_accurate_number_fails():
    with pytest.raises(AssertionError, match="is off by"):
        assert_as_accurate_as_eager(lambda x: rounded_sum(x) + 0.1, rounded_sum, ones())


def test_a_large_tensor_is_judged_at_the_given_inputs_alone():
    with pytest.raises(AssertionError, match="is off by"):
        assert_as_accurate_as_eager(lambda x: x + 1e-3, lambda x: x.bfloat16().float(), ones())
