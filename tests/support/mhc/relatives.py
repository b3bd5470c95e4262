"""mHC's relatives, as public models write them. Each gives a function, its inputs and the patterns that it has."""

import itertools

import torch
import torch.nn.functional as F
from einops import einsum, pack, rearrange, reduce, repeat, unpack

from tests.support.mhc.spellings import gates, mhc_inputs, multiply_and_sum, product_then_norm, sinkhorn

STEPS = ["mhc_pre", "mhc_post"]
PERMUTATIONS = torch.eye(4)[torch.tensor([*itertools.permutations(range(4))])]


def sublayer(x):
    return torch.sin(x)


def post_step(y, x, post, comb):
    return (post[..., None] * y[..., None, :] + comb.mT @ x.float()).to(x.dtype)


def random(*shape, scale=1.0, dtype=torch.float32):
    return (torch.randn(shape) * scale).to(dtype)


def with_einops(x, w, scale, base):
    flat = rearrange(x, "... n h -> ... (n h)").float()
    m = einsum(flat, w, "... k, m k -> ... m") * reduce(flat**2, "... k -> ... 1", "mean").add(1e-6).rsqrt()
    pre, post, comb = unpack(m + base, [[4], [4], [4, 4]], "b t *")
    y = sublayer(einsum(pre.sigmoid() * scale[0], x.float(), "b t n, b t n h -> b t h"))
    spread = repeat(y, "b t h -> b t n h", n=4) * rearrange(post.sigmoid(), "b t n -> b t n 1")
    return (spread + einsum(sinkhorn(comb), x.float(), "b t i j, b t i h -> b t j h")).to(x.dtype)


def per_stream(x, w, gain, base):
    """One product gives the mix and the carried streams."""
    m = torch.tanh(F.rms_norm(x.float(), gain.shape, gain, 1e-6) @ w) + base
    both = torch.einsum("...ij,...ih->...jh", m[..., :-1].to(x.dtype), x)
    return both[..., 1:, :] + m[..., -1:].to(x.dtype) * sublayer(both[..., 0, :])[..., None, :]


def in_the_batch(x, *parameters):
    """The residual is `[batch * n, tokens, H]`."""
    x = rearrange(x, "(b n) t h -> b t n h", n=4)
    m = torch.tanh(F.normalize(x.float(), dim=-1) * parameters[1] @ parameters[0]) + parameters[2]
    both = einsum(m[..., :-1], x.float(), "b t i j, b t i h -> b t j h")
    spread = einsum(sublayer(both[:, :, 0]), m[..., -1], "b t h, b t n -> b n t h")
    return (rearrange(spread, "b n t h -> (b n) t h") + rearrange(both[:, :, 1:], "b t n h -> (b n) t h")).to(
        x.dtype
    )


def per_stream_inputs(*tokens, n=4, hidden=32, dtype=torch.bfloat16):
    return [
        random(*tokens, n, hidden, dtype=dtype),
        random(hidden, n + 2, scale=0.2),
        1 + random(hidden, scale=0.1),
        random(n, n + 2),
    ]


def blended_permutations(x, w):
    m = product_then_norm(x, w)
    comb = torch.einsum("...p,pij->...ij", m[..., 8:].softmax(-1), PERMUTATIONS.to(m))
    weights, _ = pack([m[..., :4].sigmoid(), comb], "b t i *")
    both = torch.einsum("...ij,...ih->...jh", weights, x.float())
    return (both[..., 1:, :] + 2 * m[..., 4:8, None].sigmoid() * sublayer(both[..., :1, :])).to(x.dtype)


def static(x, weights, post):
    both = torch.einsum("ij,...ih->...jh", weights.to(x.dtype), x)
    return both[..., 1:, :] + post.to(x.dtype)[:, None] * sublayer(both[..., 0, :])[..., None, :]


def static_apart(x, weights, post):
    return post_step(sublayer(multiply_and_sum(weights[:, 0], x)), x, post, weights[:, 1:])


def with_bias(x, w, scale, base, bias, dropout=0.0):
    pre, post, comb = gates(product_then_norm(x, w), scale, base, 4)
    y, post = sublayer(multiply_and_sum(pre, x)), post[..., None].to(x.dtype)
    spread = F.dropout(post * y[..., None, :] + post * bias.to(x.dtype), dropout)
    return sinkhorn(comb).to(x.dtype).mT @ x + spread


def all_gates(m, scale, base):
    pre, post, comb = gates(m, scale, base, 4)
    return pre, post, sinkhorn(comb)


@torch.library.custom_op(
    "relatives::gates",
    mutates_args=(),
    schema="(Tensor m, Tensor scale, Tensor base) -> (Tensor, Tensor, Tensor)",
)
def gates_op(m, scale, base):
    return all_gates(m, scale, base)


gates_op.register_fake(all_gates)
gates_op.register_autograd(
    lambda ctx, *grads: torch.func.vjp(all_gates, *ctx.saved_tensors)[1](grads),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def with_gates_from(compute):
    def layer(x, w, scale, base):
        pre, post, comb = compute(product_then_norm(x, w), scale, base)
        return post_step(sublayer(multiply_and_sum(pre, x)), x, post, comb)

    return layer


def shifted(x, w, scale, base, earlier):
    """The mix takes the gates of the sublayer before."""
    pre, post, comb = all_gates(product_then_norm(x, w), scale, base)
    return post_step(sublayer(multiply_and_sum(earlier, x)), x, post, comb), pre


def attention_residual(blocks, query, gain):
    """`blocks` is `[n, batch, tokens, H]`."""
    keys = F.rms_norm(blocks, gain.shape, gain.to(blocks.dtype), 1e-6)
    weights = torch.einsum("h,nbth->nbt", query.to(blocks.dtype), keys).softmax(0)
    return torch.einsum("nbt,nbth->bth", weights, blocks)


def attention_residual_inputs(*tokens, n=5, hidden=32, dtype=torch.bfloat16):
    return [random(n, *tokens, hidden, dtype=dtype), random(hidden, scale=0.3), 1 + random(hidden, scale=0.1)]


def _folded(*tokens, **sizes):
    x, *parameters = per_stream_inputs(*tokens, **sizes)
    return [rearrange(x, "b t n h -> (b n) t h").contiguous(), *parameters]


def _residual_and(*others):
    return lambda *tokens, hidden=32, **sizes: [
        mhc_inputs(*tokens, hidden=hidden, **sizes)[0],
        *(make(hidden) for make in others),
    ]


def _mhc_and(make):
    return lambda *tokens, hidden=32, **sizes: [
        *mhc_inputs(*tokens, hidden=hidden, **sizes),
        make(tokens, hidden),
    ]


_STATIC = _residual_and(lambda _: random(4, 5), lambda _: random(4))
RELATIVES = {
    "einops": (with_einops, mhc_inputs, STEPS),
    "per stream": (per_stream, per_stream_inputs, STEPS),
    "streams in the batch": (in_the_batch, _folded, STEPS),
    "permutations": (
        blended_permutations,
        _residual_and(lambda h: random(32, 4 * h, scale=0.1)),
        STEPS,
    ),
    "static": (static, _STATIC, STEPS),
    "static, mixed apart": (static_apart, _STATIC, ["mhc_post"]),
    "bias": (with_bias, _mhc_and(lambda _, hidden: random(hidden)), STEPS),
    "custom op": (with_gates_from(gates_op), mhc_inputs, STEPS),
    "graph break": (with_gates_from(torch.compiler.disable(all_gates)), mhc_inputs, STEPS),
    "shifted": (shifted, _mhc_and(lambda tokens, _: torch.rand(*tokens, 4)), STEPS),
    "attention residual": (attention_residual, attention_residual_inputs, ["mhc_pre"]),
}
