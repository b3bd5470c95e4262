"""Quantised formats as people store and decode them. Each decodes to a tensor `[..., rows, width]`."""

import math

import torch
import torch.nn.functional as F

from fusion_backend.ir.codes import CODES

FORMATS = {}
E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def stored_as(make):
    """`make(shape)` gives random arguments for the decoding function."""

    def register(decode):
        FORMATS[decode.__name__] = make, decode
        return decode

    return register


def words(shape, codes_each, dtype=torch.uint8, dim=-1):
    shape = list(shape)
    shape[dim] //= codes_each
    return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1, shape).to(dtype)


def scales(shape, group=None, dtype=torch.float32):
    return (torch.rand(*shape[:-1], shape[-1] // (group or shape[-1])) / 8 + 0.05).to(dtype)


def nibbles(packed):
    return torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def in_groups(codes, scale):
    return (codes.unflatten(-1, (scale.shape[-1], -1)) * scale[..., None]).flatten(-2)


@stored_as(lambda s: (words(s, 2), scales(s, 16)))
def floats_put_together(packed, scale):
    """E2M1, by moving each field to its place in a float32. The codes 0 and 1 are subnormal."""
    codes = nibbles(packed)
    size = codes & 7
    bits = ((size >> 1) + 126).int() << 23 | (size & 1).int() << 22
    bits = torch.where(size == 1, 126 << 23, torch.where(size == 0, 0, bits)) | (codes & 8).int() << 28
    return in_groups(bits.view(torch.float32), scale)


@stored_as(lambda s: (words(s, 1, torch.int8), scales(s) / 16))
def int8(codes, scale):
    return codes * scale


@stored_as(lambda s: (torch.randn(s).to(torch.float8_e4m3fn), scales(s, 16)))
def fp8_in_groups(codes, scale):
    return in_groups(codes.float(), scale)


@stored_as(lambda s: (words(s, 2), scales(s)))
def two_in_a_byte(packed, scale):
    return (nibbles(packed).float() - 8) * scale


@stored_as(lambda s: (words(s, 2), scales(s), 7 + 9 * scales(s)))
def with_zero_points(packed, scale, zero):
    return (nibbles(packed) - zero) * scale


@stored_as(lambda s: (words(s, 2), scales(s, dtype=torch.bfloat16), -8 * scales(s, dtype=torch.bfloat16)))
def with_offsets(packed, scale, offset):
    return nibbles(packed).float() * scale + offset


@stored_as(lambda s: (words(s, 2), scales(s, 16, torch.bfloat16), -8 * scales(s, 16, torch.bfloat16)))
def in_groups_with_offsets(packed, scale, offset):
    return in_groups(nibbles(packed).float(), scale) + offset.repeat_interleave(16, -1)


@stored_as(lambda s: (words(s, 2, torch.int8), scales(s)))
def signed_by_shifts(packed, scale):
    return torch.stack([(packed << 4) >> 4, packed >> 4], -1).flatten(-2) * scale


@stored_as(lambda s: (words(s, 2), scales(s)))
def signed_by_division(packed, scale):
    codes = torch.stack([packed // 16, packed % 16], -1).flatten(-2).to(torch.int8)
    return torch.where(codes > 7, codes - 16, codes) * scale


@stored_as(lambda s: (words(s, 2), scales(s)))
def wrapping_below_zero(packed, scale):
    return (nibbles(packed) - 8) * scale / 16


@stored_as(lambda s: (words(s, 2, torch.int8), scales(s)))
def halves_joined(packed, scale):
    return (torch.cat([packed & 0x0F, (packed & 0xF0) >> 4 & 15], -1) - 8) * scale


@stored_as(lambda s: (words(s, 2), scales(s, 32, torch.float16)))
def halves_of_each_group(packed, scale):
    groups = packed.unflatten(-1, (-1, 16))
    return ((torch.cat([groups & 15, groups >> 4], -1).float() - 8) * scale[..., None]).flatten(-2)


@stored_as(lambda s: (words(s, 2), scales(s)))
def assigned_to_every_other(packed, scale):
    codes = torch.empty(*packed.shape[:-1], 2 * packed.shape[-1], dtype=torch.uint8, device=packed.device)
    codes[..., 0::2] = packed & 15
    codes[..., 1::2] = packed >> 4
    return (codes.float() - 8) * scale


@stored_as(lambda s: (words(s, 2), scales(s)))
def assigned_to_halves(packed, scale):
    half = packed.shape[-1]
    codes = scale.new_empty(*packed.shape[:-1], 2 * half)
    codes[..., :half] = packed >> 4
    codes[..., half:] = packed & 15
    return (codes - 8) * scale


def _flat_groups(shape):
    groups = (torch.Size(shape).numel() // 16, 16)
    return words(groups, 2, dim=0), scales(groups), 7 + 9 * scales(groups), tuple(shape)


@stored_as(_flat_groups)
def assigned_to_halves_of_the_whole(packed, scale, zero, shape):
    step = packed.shape[0]
    codes = torch.empty(2 * step, packed.shape[1], dtype=scale.dtype, device=packed.device)
    codes[:step] = (packed & 0b11110000) >> 4
    codes[step:] = packed & 0b00001111
    return ((codes - zero) * scale).reshape(shape)


@stored_as(lambda s: (words(s, 2), scales(s, 16, torch.float8_e4m3fn), torch.tensor(E2M1), torch.tensor(0.8)))
def nvfp4(packed, scale, table, tensor_scale):
    return in_groups(table[nibbles(packed).long()], scale.float() * tensor_scale)


@stored_as(lambda s: (words(s, 2), words(s, 32) % 4 + 123, torch.tensor(E2M1, dtype=torch.bfloat16)))
def mxfp4(packed, exponent, table):
    return in_groups(table[nibbles(packed).int()], torch.exp2(exponent.float() - 127))


@stored_as(FORMATS["mxfp4"][0])
def mxfp4_by_bit_casts(packed, exponent, _):
    codes = nibbles(packed).to(torch.int16)
    values = ((codes & 7) << 9 | (codes & 8) << 12).view(torch.float16) * 16384
    return in_groups(values, (exponent.int() << 23).view(torch.float32))


@stored_as(FORMATS["mxfp4"][0])
def mxfp4_with_e8m0_scales(packed, exponent, table):
    return in_groups(table[nibbles(packed).int()], exponent.view(torch.float8_e8m0fnu).float())


@stored_as(lambda s: (words(s, 8, torch.int32), scales(s)))
def eight_in_a_word(packed, scale):
    shifts = torch.arange(0, 32, 4, device=packed.device)
    return (((packed[..., None] >> shifts) & 15).flatten(-2) - 8) * scale


@stored_as(lambda s: (words(s, 16, torch.int32), scales(s, 16) * 3, -5 * scales(s, 16)))
def two_bits_by_index(packed, scale, offset):
    at = torch.arange(16 * packed.shape[-1], device=packed.device)
    codes = (packed[..., at // 16] >> (at % 16 * 2)).to(torch.int16) & 3
    return in_groups(codes, scale) + offset.repeat_interleave(16, -1)


@stored_as(
    lambda s: (words(s, 8, torch.int32, -2), scales((*s[:-2], 1, s[-1]), 1), torch.arange(8).int() * 4)
)
def words_along_the_rows(packed, scale, shifts):
    codes = torch.bitwise_right_shift(packed.unsqueeze(-2), shifts[:, None]).bitwise_and(15).flatten(-3, -2)
    return (codes - 8) * scale


@stored_as(lambda s: (words(s, 8, torch.int32), scales(s)))
def words_viewed_as_bytes(packed, scale):
    return (nibbles(packed.view(torch.uint8)).float() - 8) * scale


def _with_scales_in_the_row(shape):
    tail = torch.cat([scales(shape, dtype=torch.float16), -8 * scales(shape, dtype=torch.float16)], -1)
    return (torch.cat([tail.view(torch.uint8), words(shape, 2)], -1),)


@stored_as(_with_scales_in_the_row)
def scales_in_the_same_row(row):
    scale, offset = row[..., :4].view(torch.float16).float().chunk(2, -1)
    return nibbles(row[..., 4:]) * scale + offset


def assert_reads_in_place(launched, *stored):
    """The kernels get the very memory of the first tensor of each tuple, and no codes from anywhere else."""

    def memory(tensors):
        return {tensor.untyped_storage().data_ptr() for tensor in tensors if torch.is_tensor(tensor)}

    given = [tensor for launch in launched for tensor in launch.arguments if torch.is_tensor(tensor)]
    assert memory(parts[0] for parts in stored) <= memory(given)
    assert memory(tensor for tensor in given if tensor.dtype in CODES) <= memory(sum(stored, ()))


def linear_over(name, rows=4, outputs=32, width=128, dtype=torch.bfloat16, device="cpu"):
    """A linear layer with a weight in this format, and its inputs."""
    make, decode = FORMATS[name]

    def linear(x, weight):
        return F.linear(x, decode(*weight).to(x.dtype))

    with torch.device(device):
        return linear, torch.randn(rows, width).to(dtype), make((outputs, width))


def attention_over(name, queries=1, heads=(4, 2), tokens=80, size=64, batch=2, dtype=torch.bfloat16):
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
