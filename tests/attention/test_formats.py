"""Attention over the formats of caches that people ship."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusion_backend.testing import assert_fuses, record_launches
from tests.support.attention.caches import TOLERANCE
from tests.support.formats import FORMATS, assert_reads_in_place, in_groups

pytestmark = pytest.mark.usefixtures("without_inductor")


def over(name, queries=1, heads=(4, 2), tokens=80, size=64, batch=2, dtype=torch.bfloat16):
    """A decode step over a cache in this format, and its inputs."""
    make, decode = FORMATS[name]

    def attend(q, keys, values, used):
        k, v = (decode(*cache).to(q.dtype) for cache in (keys, values))
        mask = torch.arange(k.shape[2], device=q.device) < used[:, None, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    q = torch.randn(batch, heads[0], queries, size).to(dtype)
    return (
        attend,
        q,
        *(make((batch, heads[1], tokens, size)) for _ in "kv"),
        torch.arange(batch) * (tokens - 9) % tokens + 7,
    )


def fuses(function, *inputs, **options):
    with record_launches() as launched:
        report = assert_fuses(function, *inputs, patterns=["quantized_attention"], **TOLERANCE, **options)
    assert not report.misses
    return launched


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_read_as_it_is_stored(name):
    function, q, keys, *rest = over(name)
    assert_reads_in_place(fuses(function, q, keys, *rest), keys[0])


def latent_cache(batch, tokens, width=512, rotary=64, dtype=torch.uint8):
    """Each row of bytes has fp8 codes, four float32 scales and a part in bfloat16."""
    parts = [
        torch.randn(batch, tokens, width).to(torch.float8_e4m3fn),
        torch.rand(batch, tokens, 4) / 2 + 0.2,
        torch.randn(batch, tokens, rotary).bfloat16(),
    ]
    return torch.cat([part.view(torch.uint8) for part in parts], -1).view(dtype)


def latents(rows, width):
    codes = rows[..., :width].view(torch.float8_e4m3fn).float()
    scales = rows[..., width : width + 16].view(torch.float32)
    return torch.cat([in_groups(codes, scales).bfloat16(), rows[..., width + 16 :].view(torch.bfloat16)], -1)


def attend_to_latents(q, keys, width, live=None):
    scores = q @ keys.mT / 24
    scores = scores.float() if live is None else scores.float().masked_fill(~live[:, None], -math.inf)
    return scores.softmax(-1).to(q.dtype) @ keys[..., :width], scores.logsumexp(-1)


def whole_latent(q, cache, _, width):
    return attend_to_latents(q, latents(cache, width), width)


def latent_chosen_after_decoding(q, cache, chosen, width):
    keys = latents(cache, width).flatten(0, 1).index_select(0, chosen.clamp(min=0).flatten())
    return attend_to_latents(q, keys.unflatten(0, chosen.shape), width, chosen >= 0)


def latent_chosen_before_decoding(q, cache, chosen, width):
    return attend_to_latents(q, latents(cache.flatten(0, 1)[chosen], width), width, chosen >= 0)


def latent_inputs(heads=4, tokens=48, width=128, rotary=32, batch=2, dtype=torch.uint8):
    chosen = torch.randint(-8, batch * tokens, (batch, tokens // 2)).clamp(min=-1)
    q = torch.randn(batch, heads, width + rotary).bfloat16()
    return q, latent_cache(batch, tokens, width, rotary, dtype), chosen, width


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (latent_chosen_before_decoding, torch.uint8),
        (whole_latent, torch.uint8),
        (latent_chosen_after_decoding, torch.float8_e4m3fn),
    ],
)
def test_a_latent_is_read_in_place_and_gives_its_logsumexp(function, dtype):
    q, cache, *rest = latent_inputs(dtype=dtype)
    assert_reads_in_place(fuses(function, q, cache, *rest), cache)


@pytest.mark.parametrize("spelling", ["assignment", "index_copy_", "integer"])
def test_the_exact_new_token_written_over_the_decoded_cache(spelling):
    _, q, keys, values, _ = over("int8")
    position, new = torch.tensor([5]), torch.randn(2, 2, 2, 1, 64).bfloat16()

    def attend(q, keys, values, new, position):
        k, v = ((codes * scale).to(q.dtype) for codes, scale in (keys, values))
        for cache, exact in zip((k, v), new, strict=True):
            if spelling == "assignment":
                cache[:, :, position] = exact
            elif spelling == "integer":
                cache[:, :, -75] = exact[:, :, 0]
            else:
                cache.index_copy_(2, position, exact)
        return F.scaled_dot_product_attention(q, k, v, torch.arange(80)[None] <= position, enable_gqa=True)

    assert_reads_in_place(fuses(attend, q, keys, values, new, position), keys[0], values[0])


def test_weights_zeroed_after_the_softmax_where_the_mask_was():
    def attend(q, keys, values, used):
        k, v = (FORMATS["two_in_a_byte"][1](*cache).repeat_interleave(2, 1) for cache in (keys, values))
        dead = torch.arange(80) >= used[:, None, None, None] - 7  # all of the first sequence
        weights = (q.float() @ k.mT / 8).masked_fill(dead, -math.inf).softmax(-1)
        return weights.masked_fill(dead, 0.0) @ v

    fuses(attend, *over("two_in_a_byte")[1:])
