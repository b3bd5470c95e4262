"""Causal convolutions as people write them. `x` is `[batch, tokens, channels]` and `w` `[channels, 1, taps]`."""

import torch
import torch.nn.functional as F


def inputs(batch=2, tokens=21, channels=24, taps=4, dtype=torch.float32, device="cpu", trains=False):
    shapes = [(batch, tokens, channels), (channels, 1, taps), (channels,)]
    return [torch.randn(shape, device=device).to(dtype).requires_grad_(trains) for shape in shapes]


def conv(x, w, b, padding=0, **options):
    return F.conv1d(x, w, b, padding=padding, groups=w.shape[0], **options)


def padded(x, w, b):
    """All of the result, with the tokens that read the zeros on the right."""
    return conv(x.mT, w, b, w.shape[2] - 1)


def prefill(x, w, b):
    return F.silu(padded(x, w, b)[:, :, : x.shape[1]]).to(x.dtype).transpose(1, 2)


def channels_last(x, w, b):
    return prefill(x, w, b).contiguous()


def step(x, w, b, state):
    joined = torch.cat([state, x.mT], dim=-1).to(w.dtype)
    state.copy_(joined[:, :, -state.shape[2] :])
    return F.silu(conv(joined, w.squeeze(1).unsqueeze(1), b)[:, :, -x.shape[1] :]).to(x.dtype).mT


def next_chunk(x, w, b, state):
    joined = torch.cat([state, x.mT], dim=-1)
    state.copy_(joined[..., -state.shape[2] :])
    return prefill(joined.mT, w, b)[:, -x.shape[1] :] * 2


def _by_hand(x, w, b):
    y = padded(x, w, b)[..., : 1 - w.shape[2]]
    return y * y.sigmoid()


SPELLINGS = {
    "padding, a slice, SiLU": prefill,
    "padding, SiLU, a slice": lambda x, w, b: F.silu(padded(x, w, b).mT)[:, : x.shape[1]] + x,
    "a slice that is returned": lambda x, w, b: padded(x, w, b)[..., : x.shape[1]],
    "narrow, no bias": lambda x, w, b: padded(x, w, None).narrow(2, 0, x.shape[1]).mT.contiguous(),
    "SiLU by hand": _by_hand,
    "SiLU in place": lambda x, w, b: F.silu(conv(F.pad(x.mT, (3, 0)), w, b), inplace=True),
    "F.pad, GELU": lambda x, w, b: F.gelu(conv(F.pad(x.mT, (w.shape[2] - 1, 0)), w, b)),
    "F.pad first, ReLU": lambda x, w, b: conv(F.pad(x, (0, 0, 3, 0)).permute(0, 2, 1), w, b).relu(),
    "F.pad with ones": lambda x, w, b: conv(F.pad(x, (0, 0, 3, 0), value=1.0).mT, w, b),
    "F.pad that repeats": lambda x, w, b: F.silu(conv(F.pad(x.mT, (3, 0), mode="replicate"), w, b)),
    "zeros joined on": lambda x, w, b: conv(torch.cat([torch.zeros_like(x[:, :3]), x], 1).mT, w, b),
    "a state with gradients": lambda x, w, b: F.silu(conv(torch.cat([x[:, -3:].cos(), x], 1).mT, w, b)),
    "only earlier tokens": lambda x, w, b: conv(x.mT, w, b, 4)[..., 1 : x.shape[1]].tanh(),
    "dilated": lambda x, w, b: F.silu(conv(x.mT, w, b, 9, dilation=3)[..., :-9]),
    "a gate": lambda x, w, b: (padded(x.sin(), w, b)[..., : x.shape[1]] * x.mT).mT,
    "a part of a projection": lambda x, w, b: prefill(torch.cat([x.cos(), x], -1).chunk(2, -1)[1], w, b),
    "heads": lambda x, w, b: F.silu(padded(x, w, b)[..., : x.shape[1]].mT.unflatten(2, (2, -1))),
    "one sample": lambda x, w, b: F.silu(conv(x[0].T, w, b, 3)[:, : x.shape[1]]),
    "a batch of one": lambda x, w, b: F.silu(conv(x[:1].mT, w, b, 3)[0, :, : x.shape[1]]).T,
    "backwards": lambda x, w, b: prefill(x.flip(1), w, b),
    "a transposed copy": lambda x, w, b: conv(x.mT.contiguous(), w, b, 3)[..., :-3].sin(),
    "the last token": lambda x, w, b: F.silu(conv(x[:, -4:].mT, w, b)),
    "keywords": lambda x, w, b: torch.conv1d(weight=w, input=F.pad(x.mT, [3, 0]), groups=x.shape[2], bias=b),
}
