"""Blocks of each family whose sizes, constants and spellings are drawn. Each treats the samples of a batch apart."""

import contextlib
import random
from dataclasses import dataclass, field

import pytest
import torch
import torch.nn.functional as F

import fusion_backend
from tests.support import convolutions, moe
from tests.support.attention.caches import quantised
from tests.support.mhc import spellings as mhc
from tests.support.patterns import registered

SLOW_SEEDS = 12


class Draw:
    """Makes a block's choices, and repeats them until one is changed. A failing test prints it."""

    def __init__(self, *seed, dtype=torch.float32, batch=3, scales=(0.5, 3.0)):
        self.rng, self.dtype, self.batch, self.scales = random.Random(str(seed)), dtype, batch, scales
        self.chosen, self._options = {}, {}
        torch.manual_seed(self.rng.getrandbits(32))

    def __repr__(self):
        return f"{self.dtype}, {self.chosen}"

    def __call__(self, name, *options):
        self._options[name] = options
        if name not in self.chosen:
            self.chosen[name] = self.rng.choice(options)
        return self.chosen[name]

    def change(self, name):
        self.chosen[name] = self.rng.choice([o for o in self._options[name] if o != self.chosen[name]])

    def scale(self, name):
        return self(name, *self.scales)

    def shared(self, *shapes):
        return [torch.randn(shape).to(self.dtype) for shape in shapes]

    def samples(self, *shapes):
        return self.shared(*((self.batch, *shape) for shape in shapes))


@dataclass
class Block:
    function: object
    samples: list  # its first arguments, whose dimension 0 is the batch
    shared: list = field(default_factory=list)
    fuses: bool = True  # at ordinary magnitudes
    options: dict = field(default_factory=dict)
    registration: object = contextlib.nullcontext

    @property
    def inputs(self):
        return [*self.samples, *self.shared]


def per_head(draw):
    heads, depth, width, used = draw("heads", 2, 3), draw("depth", 8, 16), 6, draw("used", 3, 5)
    left, right, after = map(draw.scale, ("left", "right", "after"))

    def function(x, w):
        return (torch.einsum("bhr,hdr->bhd", x * left, w[:, :used] / right) * after).flatten(1)

    return Block(function, draw.samples((heads, depth)), draw.shared((heads, width, depth)))


def summed_products(draw):
    count, rows, scale = draw("count", 2, 4), draw("rows", 3, 4), draw.scale("scale")
    spelling = SUMMED_PRODUCTS[draw("spelling", *SUMMED_PRODUCTS)]
    return Block(lambda a, b: spelling(a, b, scale), draw.samples((count, rows, 16), (count, 5, 16)))


SUMMED_PRODUCTS = {
    "before": lambda a, b, s: ((a * s) @ b.mT).sum(1),
    "between": lambda a, b, s: (a @ b.mT * s).sum(1),
    "after": lambda a, b, s: (a @ b.mT).mean(1) * s,
}


def gated_vector(draw):
    """With 2 to 8 samples it has the form of a post step."""
    width, depth, scale = draw("width", 8, 12), draw("depth", None, 2, 4), draw.scale("scale")

    def function(h, gate, v, w):
        return ((h[:, :depth] @ w if depth else h) + gate[:, None] * v) * scale

    return Block(function, draw.samples((width,), ()), draw.shared(width, (depth or 1, width)), fuses=False)


def post_step(draw):
    n, width, scale = draw("streams", 2, 4), draw("width", 8, 12), draw.scale("scale")
    is_late = draw("scaled last", False, True)

    def function(y, x, post, comb):
        post, y = post[..., None], y[..., None, :]
        return (post * y * scale if is_late else post * scale * y) + comb @ x

    return Block(function, draw.samples((width,), (n, width), (n,), (n, n)))


def pre_step(draw):
    n, width, rounds = draw("streams", 2, 4), draw("width", 8, 12), draw("rounds", 1, 2)
    eps, used, shift = draw("eps", 1e-6, 0.25), draw("used", 1, 2), draw("shift", 0.0, 0.3)
    x, w, scale, base = mhc.mhc_inputs(draw.batch, n=n, hidden=width, dtype=draw.dtype)

    def function(x, bias):
        logits = F.linear(F.rms_norm(x.flatten(1).float(), (n * width,), eps=eps), w)
        pre, post, comb = mhc.gates(logits + bias * shift if shift else logits, scale, base, n)
        return post[:, :used] * 1, mhc.sinkhorn(comb, rounds), mhc.multiply_and_sum(pre, x)

    return Block(function, [x, *draw.samples((len(w),))])


def attention(draw):
    queries, tokens, scale = draw("queries", 3, 5), draw("tokens", 12, 16), draw("scale", 0.25, 0.5)
    (k, ks), (v, vs) = (quantised((draw.batch, 2, 16, 16)) for _ in "kv")

    def function(q, k, v, ks, vs):
        k, v = ((c * s[..., None]).to(q.dtype)[:, :, :tokens] for c, s in ((k, ks), (v, vs)))
        return F.scaled_dot_product_attention(q[:, :, :queries], k, v, scale=scale)

    return Block(function, [*draw.samples((2, 6, 16)), k, v, ks, vs])


def _recurrent_step(draw):
    """The function of one token, and the shapes of its arguments. Keys and gates are modest at any magnitude."""
    heads, keys, values = draw("heads", 1, 3), draw("keys", 4, 8), draw("values", 4, 6)
    decays = keys if draw("a decay for each channel", False, True) else 1
    is_delta, scale = draw("delta rule", False, True), draw("scale", 0.25, 3.0)

    def step(q, k, v, g, state):
        q, k, v, g = (x.float() for x in (q, k, v, g))
        k, state = k.cos()[..., None] / 3, state.float() * (g.sin() - 1).exp()[..., None]
        state = state + k * (v - (state * k).sum(-2) if is_delta else v)[..., None, :]
        return (state * (q * scale)[..., None]).sum(-2), state

    return step, [(heads, size) for size in (keys, keys, values, decays)], (heads, keys, values)


def recurrent_step(draw):
    step, shapes, state = _recurrent_step(draw)
    return Block(step, draw.samples(*shapes, state))


def recurrence(draw):
    (step, shapes, state), tokens = _recurrent_step(draw), draw("tokens", 7, 18)

    @fusion_backend.recurrence
    def function(q, k, v, g, state):
        results = []
        for t in range(q.shape[1]):
            result, state = step(q[:, t], k[:, t], v[:, t], g[:, t], state)
            results.append(result)
        return torch.stack(results, 1), state

    return Block(function, draw.samples(*((tokens, *shape) for shape in shapes), state))


def short_convolution(draw):
    tokens, channels, taps = draw("tokens", 3, 11), draw("channels", 16, 24), draw("taps", 2, 4)
    activation, scale = draw("activation", F.silu, F.relu), draw.scale("scale")

    def function(x, w, b):
        return (activation(convolutions.padded(x, w, b)[..., : x.shape[1]]) * scale).mT.contiguous()

    return Block(function, draw.samples((tokens, channels)), draw.shared((channels, 1, taps), (channels,)))


def experts(draw):
    count, chosen, inner = draw("experts", 3, 4), draw("chosen", 1, 2), draw("inner", 4, 8)
    activation, scale = draw("activation", F.silu, F.relu), draw.scale("scale")

    def function(x, weights, ids, up, down):
        return moe.by_bmm(x, up, down, weights, ids, lambda both: activation(both) * scale)

    samples = *draw.samples((8,), (chosen,)), torch.randint(count, (draw.batch, chosen))
    return Block(function, [*samples], draw.shared((count, inner, 8), (count, 8, inner)))


REDUCTIONS = {
    "addmm": lambda x, w, s: torch.addmm(w[0], x, w, alpha=s, beta=1 / s),
    "linear": lambda x, w, s: F.linear(x * s, w, w[0]),
    "mean": lambda x, w, s: (x[:, None] * w).mean(-1) * s,
    "log_softmax": lambda x, w, s: (x * s).log_softmax(-1) * w[0],
    "rms_norm": lambda x, w, s: F.rms_norm(x * s, w.shape[1:], w[0], 1e-6),
}


def invariant_reduction(draw):
    name, width, scale = draw("op", *REDUCTIONS), draw("width", 8, 20), draw.scale("scale")
    return Block(
        lambda x, w: REDUCTIONS[name](x, w, scale),
        draw.samples((width,)),
        draw.shared((width, width)),
        fuses=False,
        options={"fusion.batch_invariant": True},
    )


SCALED_PRODUCTS = {
    "first": lambda a, b, s: (a * s * b).sum(-1),
    "second": lambda a, b, s: (a * (b * s)).sum(-1),
    "last": lambda a, b, s: (a * b).sum(-1) * s,
    "upcast": lambda a, b, s: ((a.float() * b).sum(-1) * s).to(a.dtype),
}


def users_pattern(draw):
    pattern, code = (SCALED_PRODUCTS[draw(name, *SCALED_PRODUCTS)] for name in ("pattern", "code"))
    width, scale = draw("width", 4, 6), draw.scale("scale")
    return Block(
        lambda a, b: code(a, b, scale),
        draw.samples((width,), (width,)),
        fuses=pattern is code,
        registration=lambda: registered(lambda a, b: pattern(a, b, scale)),
    )


BLOCKS = [
    *(per_head, summed_products, gated_vector, post_step, pre_step),
    *(attention, invariant_reduction, users_pattern),
    *(recurrent_step, recurrence, short_convolution, experts),
]
FEWER_SEEDS = {recurrence: 2, recurrent_step: 4, short_convolution: 4, experts: 3}


def with_seeds(blocks, quick, seeds=SLOW_SEEDS):
    """`quick` says how many seeds of a block run without `-m slow`."""
    cases = [
        pytest.param(block, seed, marks=[pytest.mark.slow] * (seed >= quick.get(block, 0)))
        for seed in range(seeds)
        for block in blocks
        if seed < FEWER_SEEDS.get(block, seeds)
    ]
    return pytest.mark.parametrize(("block", "seed"), cases)
