"""`testing.assert_batch_invariant` itself."""

import math

import pytest
import torch

from fusion_backend.testing import assert_batch_invariant


def test_it_names_the_first_batch_position_and_element_that_differ():
    def drifts(x):
        y = x.clone()
        y[7:, 2] = y[7:, 2].nextafter(torch.tensor(math.inf))
        return {"same": x, "logits": y}

    message = r"position 7 of a batch of 8, result\['logits'\] differs in 1 of 5 elements, first at \[2\]"
    with pytest.raises(AssertionError, match=message):
        assert_batch_invariant(drifts, torch.randn(1, 5))


def test_it_sees_a_neighbour_and_the_sign_of_zero():
    with pytest.raises(AssertionError, match="position 0 of a batch of 2"):
        assert_batch_invariant(lambda x: x.amax(0).expand_as(x), torch.arange(5.0)[None])
    with pytest.raises(AssertionError, match=r"-0\.0, but 0\.0 alone"):
        assert_batch_invariant(lambda x: x * (0.0 if len(x) == 1 else -0.0), torch.ones(1, 2))


def test_it_leaves_shared_arguments_alone_and_accepts_nans():
    x, scale = torch.full((3, 3), math.nan), torch.randn(3, 3)
    assert_batch_invariant(lambda x, scale: x[:, None] * scale, x, scale, batched=[0])
    with pytest.raises(ValueError, match="not along dimension 0"):
        assert_batch_invariant(torch.sum, x)
    with pytest.raises(ValueError, match="no argument is a tensor"):
        assert_batch_invariant(abs, 1.0)
