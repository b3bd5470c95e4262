"""A decode step writes its state over the cache's, unless something could tell."""

import re

import pytest
import torch

from fusion_backend.lowerings.recurrence.functions import recurrence
from tests.support.recurrence.layers import by_definition, inductors_modules, layer
from tests.support.running import compiled


def plain(step, cache):
    out, state = step(cache)
    cache.copy_(state)
    return out


def transposed(step, cache):
    out, state = step(cache.mT)
    cache.copy_(state.mT)
    return out


def stored_the_other_way(step, cache):
    out, state = step(cache)
    cache.copy_(state.mT)
    return out


def first_state_is_read_later(step, cache):
    out, state = step(cache)
    out = out + cache[:, None, :, 0]
    cache.copy_(state)
    return out


def last_state_is_returned(step, cache):
    out, state = step(cache)
    cache.copy_(state)
    return out, state


def check(use, device, length=1, dtype=torch.float32):
    """Checks two steps, between which the cache moves to an odd address. Returns whether they were in place.

    On a GPU it stays aligned unless our kernel alone touches it, because Inductor's kernels need that of a parameter.
    """
    tensors, options = layer("gated_delta", length, dtype=torch.float32, batch=2, device=device)
    first = tensors.pop("state").to(dtype)
    cache, expected = torch.nn.Parameter(first.clone(), requires_grad=False), first
    function = compiled(lambda: use(lambda state: recurrence(**tensors, state=state, **options), cache))
    with inductors_modules(device) as modules:
        for _ in range(2):
            result = use(lambda state: by_definition(tensors | {"state": state}, options), expected)
            torch.testing.assert_close((function(), cache), (result, expected))
            in_place = not re.search(r"def recurrence_steps\w*\(.*last_state", modules[0])
            offset = int(in_place or device == "cpu")
            cache.data = cache.new_empty(offset + cache.numel())[offset:].view_as(cache).copy_(expected)
    assert len(modules) == 1
    return in_place


@pytest.mark.parametrize(("use", "dtype"), [(plain, torch.float32), (transposed, torch.bfloat16)])
def test_a_step_overwrites_the_cache(use, dtype, device):
    assert check(use, device, dtype=dtype)


@pytest.mark.parametrize("use", [stored_the_other_way, first_state_is_read_later, last_state_is_returned])
@pytest.mark.quick(2)
def test_no_overwriting_that_could_be_seen(use, device):
    assert not check(use, device)


@pytest.mark.slow
def test_chunks_do_not_overwrite_the_cache(device):
    assert not check(plain, device, length=9)
