"""Users' patterns that fill their result slice by slice."""

import pytest
import torch

import fusion_backend
from fusion_backend.testing import assert_fuses
from tests.support.patterns import registered, two
from tests.support.running import INTERPRET, assert_gradients, compiled

pytestmark = pytest.mark.usefixtures("calls")


def turned(x, angle):
    (a, b), angle = x.chunk(2, -1), angle[..., : x.shape[-1] // 2]
    return a * angle.cos() - b * angle.sin(), b * angle.cos() + a * angle.sin()


def halves(x, angle):
    out, half = torch.empty_like(x), x.shape[-1] // 2
    out[..., :half], out[..., half:] = turned(x, angle)
    return out


def second_half_first(x, angle):
    out, half = x.new_zeros(x.shape), x.shape[-1] // 2
    first, second = turned(x, angle)
    out[..., -half:] = second
    out[..., :-half] = first
    return out


def through_earlier_views(x, angle):
    out, half = torch.empty_like(x), x.shape[-1] // 2
    whole, first, second = out[...], out[..., :half], out[..., half:]
    for view, part in zip((first, second), turned(x, angle), strict=True):
        view.copy_(part)
    return whole


def interleaved(x, angle):
    out = torch.empty_like(x)
    out[..., 0::2], out[..., 1::2] = turned(x, angle)
    return out


def items(x, angle):
    out = x.new_empty(2, *x.shape[:-1], x.shape[-1] // 2)
    for at, part in enumerate(turned(x, angle)):
        out[at] = part
    return out


def joined(x, angle):
    return torch.cat(turned(x, angle), -1)


SPELLINGS = {
    "as registered": (halves, halves),
    "in another order": (halves, second_half_first),
    "as a cat": (halves, joined),
    "registered as a cat": (joined, halves),
    "registered with views": (through_earlier_views, halves),
    "interleaved": (interleaved, interleaved),
    "interleaved by a stack": (interleaved, lambda *args: torch.stack(turned(*args), -1).flatten(-2)),
    "items": (items, items),
    "items by a stack": (items, lambda *args: torch.stack(turned(*args))),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_filled_result_matches_at_other_sizes(name):
    pattern, model = SPELLINGS[name]
    with registered(pattern):
        assert_fuses(model, *two(2, 3, 12), patterns=["mine"], rtol=1e-5, atol=1e-6)


def test_a_filled_result_trains():
    with registered(halves):
        assert_gradients(second_half_first, *(t.requires_grad_() for t in two(3, 6)), patterns=["mine"])


def test_one_graph_fills_any_number_of_rows():
    with registered(halves) as calls:
        model = compiled(joined, dynamic=True)
        model(*two(3, 6))
        with torch.compiler.set_stance("fail_on_recompile"):
            inputs = two(5, 6)
            torch.testing.assert_close(model(*inputs), joined(*inputs))
    assert calls


def test_each_piece_must_keep_the_range_of_the_model():
    def pattern(x, y):
        return torch.cat([x.sin(), (x * x) * y], -1)

    def model(x, y):
        return torch.cat([x.sin(), x * (x * y)], -1)

    with registered(pattern):
        [miss] = fusion_backend.explain(model, options=INTERPRET)(*(t.half() for t in two())).misses
    assert "may overflow" in miss.reason


def uneven(x, y):
    out = torch.empty_like(x)
    out[..., :3], out[..., 3:] = x[..., :3].sin(), y[..., 3:].cos()
    return out


def partly(make):
    def fill(x, y):
        out = make(x)
        out[..., :3] = (x * y)[..., :3].sin()
        return out

    return fill


LOOKALIKES = {
    "halves swapped": (halves, lambda *args: torch.cat(turned(*args)[::-1], -1)),
    "interleaved": (halves, interleaved),
    "not interleaved": (interleaved, joined),
    "another border": (uneven, lambda x, y: torch.cat([x[..., :4].sin(), y[..., 4:].cos()], -1)),
    "zeros where the pattern sets nothing": (partly(torch.empty_like), partly(torch.zeros_like)),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_other_pieces_do_not_match(name):
    pattern, model = LOOKALIKES[name]
    with registered(pattern):
        assert not fusion_backend.explain(model, options=INTERPRET)(*two()).matches


def test_a_write_that_cannot_be_followed_is_refused():
    def through_chunks(x, y):
        out = torch.zeros_like(x)
        out.chunk(2, -1)[0].copy_(y[..., :4])
        return out + x

    with (
        pytest.raises(ValueError, match="must return tensors that PyTorch ops compute"),
        registered(through_chunks),
    ):
        pass
