"""mHC as plain functions, for `fusion_backend.ops`."""

from __future__ import annotations

import torch

from fusion_backend import arguments, sharding
from fusion_backend.codegen import shortcut
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.mhc.operands import MOST_STREAMS, Gate, Operands
from fusion_backend.lowerings.mhc.post import MhcPost
from fusion_backend.lowerings.mhc.pre import MhcPre

_TOKENS = ix.size_symbol("tokens")


def mhc_pre_big_fuse(
    residual: torch.Tensor,
    fn: torch.Tensor,
    mhc_scale: torch.Tensor,
    mhc_base: torch.Tensor,
    rms_eps: float = 1e-6,
    mhc_pre_eps: float = 1e-6,
    mhc_sinkhorn_eps: float = 1e-6,
    mhc_post_mult_value: float = 1.0,
    sinkhorn_repeat: int = 20,
    n_splits: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The pre step of mHC on `residual[..., n, H]`.

    `fn` is `[n (n + 2), n H]`, `mhc_scale` `[3]` and `mhc_base` `[n (n + 2)]`. Returns float32
    `post[..., n, 1]` and `comb[..., n, n]`, and `layer_input[..., H]` in the residual's dtype.
    `n_splits` is a hint for how many parts the `n H` sum is split into.
    """
    constants = (rms_eps, mhc_pre_eps, mhc_sinkhorn_eps, mhc_post_mult_value, sinkhorn_repeat, n_splits)
    return shortcut.call(_pre, residual, fn, mhc_scale, mhc_base, *constants)


def _pre(
    residual: torch.Tensor, fn: torch.Tensor, mhc_scale: torch.Tensor, mhc_base: torch.Tensor, rms_eps: float,
    mhc_pre_eps: float, mhc_sinkhorn_eps: float, mhc_post_mult_value: float, sinkhorn_repeat: int, n_splits: int | None,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:  # fmt: skip
    arguments.check_floats(residual=residual, fn=fn, mhc_scale=mhc_scale, mhc_base=mhc_base)
    lead, n, hidden = _streams(residual)
    arguments.check_shape("fn", fn, (n * (n + 2), n * hidden))
    arguments.check_shape("mhc_scale", mhc_scale, (3,))
    arguments.check_shape("mhc_base", mhc_base, (n * (n + 2),))
    constants = (
        arguments.number("rms_eps", rms_eps),
        arguments.number("mhc_pre_eps", mhc_pre_eps),
        arguments.number("mhc_sinkhorn_eps", mhc_sinkhorn_eps),
        arguments.number("mhc_post_mult_value", mhc_post_mult_value),
        arguments.count("sinkhorn_repeat", sinkhorn_repeat),
    )
    splits = None if n_splits is None else arguments.count("n_splits", n_splits)
    if sharding.is_sharded(residual, fn, mhc_scale, mhc_base):
        tokens = list(range(len(lead)))
        shared = {"fn": (fn, ()), "mhc_scale": (mhc_scale, ()), "mhc_base": (mhc_base, ())}
        return sharding.on_shards(
            lambda *parts: mhc_pre_big_fuse(*parts, *constants, splits),  # type: ignore[call-arg]
            {"residual": (residual, tokens), **shared},
            [tokens] * 3,
        )
    if not arguments.runs_kernels(residual):
        return pre_reference(residual, fn, mhc_scale, mhc_base, *constants)
    if arguments.is_exported():
        return torch.ops.fusion2.mhc_pre_big_fuse.default(
            residual, fn, mhc_scale, mhc_base, *constants, splits
        )
    dtypes = (residual.dtype, fn.dtype, mhc_scale.dtype, mhc_base.dtype)
    tensors = (residual.reshape(-1, n, hidden), fn, mhc_scale, mhc_base)
    trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    post, comb, mixed = pre_step(n, hidden, dtypes, trains, splits, *constants)(*tensors)[:3]
    return post.view(*lead, n, 1), comb.view(*lead, n, n), mixed.view(*lead, hidden)


def mhc_post(
    layer_output: torch.Tensor, residual: torch.Tensor, post_mix: torch.Tensor, comb_mix: torch.Tensor
) -> torch.Tensor:
    """The post step of mHC: `out[j] = post_mix[j] * layer_output + sum_i comb_mix[i, j] * residual[i]`.

    `residual` is `[..., n, H]`, `layer_output` `[..., H]`, `post_mix` `[..., n, 1]` or `[..., n]` and
    `comb_mix` `[..., n, n]`. The sums are float32, and the result has the residual's dtype.
    """
    return shortcut.call(_post, layer_output, residual, post_mix, comb_mix)


def _post(
    layer_output: torch.Tensor, residual: torch.Tensor, post_mix: torch.Tensor, comb_mix: torch.Tensor
) -> torch.Tensor:
    arguments.check_floats(residual=residual, layer_output=layer_output, post_mix=post_mix, comb_mix=comb_mix)
    lead, n, hidden = _streams(residual)
    arguments.check_shape("layer_output", layer_output, (*lead, hidden))
    arguments.check_shape(
        "post_mix", post_mix, (*lead, n) if post_mix.dim() < residual.dim() else (*lead, n, 1)
    )
    arguments.check_shape("comb_mix", comb_mix, (*lead, n, n))
    if sharding.is_sharded(layer_output, residual, post_mix, comb_mix):
        tokens = list(range(len(lead)))
        streams = [*tokens, None, "column"]
        wide: dict[str, tuple[torch.Tensor, sharding.Labels]]
        wide = {"residual": (residual, streams), "layer_output": (layer_output, [*tokens, "column"])}
        return sharding.on_shards(
            lambda x, y, post, comb: mhc_post(y, x, post, comb),
            {**wide, "post_mix": (post_mix, tokens), "comb_mix": (comb_mix, tokens)},
            [streams],
            evenly=["column"],
        )[0]
    if not arguments.runs_kernels(residual):
        return post_reference(layer_output, residual, post_mix.reshape(*lead, n, 1), comb_mix)
    if arguments.is_exported():
        return torch.ops.fusion2.mhc_post.default(layer_output, residual, post_mix, comb_mix)
    op = post_step(n, hidden, residual.dtype, layer_output.dtype, post_mix.dtype, comb_mix.dtype)
    tensors = residual.reshape(-1, n, hidden), layer_output.reshape(-1, hidden), post_mix.reshape(-1, n)
    return op(*tensors, comb_mix.reshape(-1, n, n))[0].view(residual.shape)


def _streams(residual: torch.Tensor) -> tuple[torch.Size, int, int]:
    if residual.dim() < 2 or not 2 <= residual.shape[-2] <= MOST_STREAMS or residual.shape[-1] < 1:
        raise ValueError(
            f"residual must be [..., n, H] with 2 to {MOST_STREAMS} streams, not {list(residual.shape)}"
        )
    return residual.shape[:-2], arguments.static(residual.shape[-2]), arguments.static(residual.shape[-1])


def post_reference(
    y: torch.Tensor, residual: torch.Tensor, post: torch.Tensor, comb: torch.Tensor
) -> torch.Tensor:
    """The post step in plain PyTorch, in float32 or wider."""
    wide = torch.promote_types(residual.dtype, torch.float32)
    carried = (comb.to(wide).unsqueeze(-1) * residual.to(wide).unsqueeze(-2)).sum(-3)
    return (post.to(wide) * y.to(wide).unsqueeze(-2) + carried).to(residual.dtype)


def pre_reference(
    residual: torch.Tensor, fn: torch.Tensor, scale: torch.Tensor, base: torch.Tensor,
    rms_eps: float, pre_eps: float, eps: float, post_mult: float, repeat: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:  # fmt: skip
    """The pre step in plain PyTorch, in float32 or wider."""
    streams = residual.to(torch.promote_types(residual.dtype, torch.float32))
    pre, post, comb = gates_reference(streams, fn, scale, base, rms_eps, pre_eps, eps, post_mult, repeat)
    return post.unsqueeze(-1), comb, (pre.unsqueeze(-1) * streams).sum(-2).to(residual.dtype)


def gates_reference(
    residual: torch.Tensor, fn: torch.Tensor, scale: torch.Tensor, base: torch.Tensor,
    rms_eps: float, pre_eps: float, eps: float, post_mult: float, repeat: int,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:  # fmt: skip
    """The pre step's `pre`, `post` and `comb`."""
    n, wide = residual.shape[-2], torch.promote_types(residual.dtype, torch.float32)
    with torch.autocast(residual.device.type, enabled=False):
        flat, scale, base = residual.to(wide).flatten(-2), scale.to(wide), base.to(wide)
        m = flat @ fn.to(wide).T * torch.rsqrt(flat.square().mean(-1, keepdim=True) + rms_eps)
        pre = torch.sigmoid(m[..., :n] * scale[0] + base[:n]) + pre_eps
        post = torch.sigmoid(m[..., n : 2 * n] * scale[1] + base[n : 2 * n]) * post_mult
        comb = (m[..., 2 * n :] * scale[2] + base[2 * n :]).unflatten(-1, (n, n)).softmax(-1) + eps
        comb = comb / (comb.sum(-2, keepdim=True) + eps)
        for _ in range(repeat - 1):
            comb = comb / (comb.sum(-1, keepdim=True) + eps)
            comb = comb / (comb.sum(-2, keepdim=True) + eps)
        return pre, post, comb


@arguments.op_factory
def pre_step(
    n: int, hidden: int, dtypes: tuple[torch.dtype, ...], trains: bool, splits: int | None,
    rms_eps: float, pre_eps: float, eps: float, post_mult: float, repeat: int,
) -> MhcPre:  # fmt: skip
    operands = Operands(
        Buffer("residual", (_TOKENS, n, hidden), dtypes[0]),
        Buffer("weight", (n * (n + 2), n * hidden), dtypes[1]),
    )
    scale, base = Buffer("scale", (3,), dtypes[2]), Buffer("base", (n * (n + 2),), dtypes[3])
    i, j = operands.stream, Axis("r1", n)
    norm = tm.apply("rsqrt", operands.squares / (n * hidden) + rms_eps)

    def logit(group: int, row: ix.Expr) -> tm.Term:
        return operands.product(row) * norm * scale[group] + base[row]

    pre = tm.apply("sigmoid", logit(0, i)) + pre_eps
    post = tm.apply("sigmoid", logit(1, n + i)) * post_mult
    comb = tm.softmax(logit(2, 2 * n + i * n + j), j) + eps
    for axis in [i, *[j, i] * (repeat - 1)]:
        comb = comb / (tm.reduce("sum", [axis], comb) + eps)
    gates = (Gate((i,), post, torch.float32), Gate((i, j), comb, torch.float32))
    return MhcPre(operands, (scale, base), gates, pre, dtypes[0], trains, splits)


@arguments.op_factory
def post_step(
    n: int, hidden: int, streams: torch.dtype, layer: torch.dtype, post: torch.dtype, comb: torch.dtype
) -> MhcPost:
    return MhcPost((_TOKENS, n, hidden), streams, layer, post, comb, streams)
