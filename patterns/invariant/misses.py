"""Which calls give each sample the same bits in any batch. Whatever is not known to do so is a miss."""

from __future__ import annotations

import functools
from typing import Any

import torch

from fusion_backend._torch import pytree
from fusion_backend._torch.aten_calls import AtenCall
from fusion_backend.arguments import FLOATS
from fusion_backend.lowerings.invariant.substitutes import SUBSTITUTES, needs_substitute, sums_integers

# Besides pointwise ops and views: those that make, move, pick, compare or count, and untagged pointwise ones.
_EXACT = frozenset(
    """
    arange empty empty_like empty_permuted empty_strided eye fill full full_like linspace new_empty
    new_empty_strided new_full new_ones new_zeros ones ones_like scalar_tensor zero zeros zeros_like
    _local_scalar_dense _to_copy _unsafe_view cat clone constant_pad_nd copy diag_embed flip lift_fresh_copy
    reflection_pad1d reflection_pad2d repeat repeat_interleave replication_pad1d replication_pad2d resize roll
    stack tril triu unsafe_split unsafe_split_with_sizes im2col pixel_shuffle pixel_unshuffle
    _unsafe_index embedding gather index index_copy index_fill index_put _index_put_impl index_select
    masked_fill masked_scatter masked_select scatter select_scatter slice_scatter take
    all amax amin aminmax any argmax argmin bucketize count_nonzero cummax cummin equal isin max min nonzero
    histc nonzero_static _unique2 unique_consecutive unique_dim
    searchsorted max_pool2d_with_indices _assert_async _assert_tensor_metadata
    celu complex elu floor_divide gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu
    log_sigmoid_forward mish polar _prelu_kernel rsub softplus softshrink threshold mse_loss nll_loss_forward
    nll_loss2d_forward binary_cross_entropy binary_cross_entropy_with_logits huber_loss smooth_l1_loss
    soft_margin_loss reflection_pad3d replication_pad3d block_diag channel_shuffle diagonal_scatter logspace
    """.split()  # noqa: SIM905
)
_OUTSIDE = "Run it for one sample at a time, or outside the compiled code"


def objection(call: AtenCall) -> str | None:
    """Why a sample's bits from `call` may depend on its batch, even with the substitutes."""
    name, given = call.name, call.arguments
    tensors = [t for t in pytree.tree_leaves([given, call.result]) if isinstance(t, torch.Tensor)]
    if "." in name:
        return f"{name} is a custom op, whose order of summation is unknown. Write it in plain PyTorch."
    if _has_tag(name, torch.Tag.nondeterministic_seeded) and not _draws_nothing(call):
        return f"{name} draws random numbers by position in the batch. Call eval(), or pass the noise in."
    if needs_substitute(name, given):
        odd = [t.dtype for t in tensors if _rounds(t) and t.dtype not in FLOATS]
        if odd and name not in ("sort", "topk"):
            return f"{name} has no invariant kernel for {odd[0]}. Use bfloat16, float16 or float32."
        return None
    if not any(map(_rounds, tensors)) or _is_exact(call):
        return None
    summed = tensors if name.removesuffix("_") in SUBSTITUTES else tensors[:1]
    if any(isinstance(size, int) and size == 0 for t in summed for size in t.shape):
        return None
    return f"{name} has no invariant kernel, so its order of summation may follow the batch. {_OUTSIDE}."


def _draws_nothing(call: AtenCall) -> bool:
    return call.arguments.get("dropout_p") == 0 or call.arguments.get("train") is False


def _is_exact(call: AtenCall) -> bool:
    name, given = call.name.removesuffix("_"), call.arguments
    if name in ("scatter_reduce", "index_reduce"):
        return given["reduce"] in ("amax", "amin")
    if name in ("cumsum", "cumprod", "prod"):  # Each element takes the result's type first.
        return not any(map(_rounds, pytree.tree_leaves(call.result)))
    if any(given.get(key) for key in ("accumulate", "reduce", "reduction")):
        return False
    views = any(op.is_view for op in _overloads(name)) or _has_tag(call.name, torch.Tag.inplace_view)
    return name in _EXACT or views or sums_integers(name, given) or _has_tag(name, torch.Tag.pointwise)


def _rounds(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def _has_tag(name: str, tag: torch.Tag) -> bool:
    return any(tag in op.tags for op in _overloads(name))


@functools.cache
def _overloads(name: str) -> list[Any]:
    packet = getattr(torch.ops.aten, name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []
