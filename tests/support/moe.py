"""Mixtures of experts as people spell them. Each function takes `(x, up, down, weights, ids)`."""

import functools

import torch
import torch.nn.functional as F

grouped_mm = torch._grouped_mm


def inputs(
    tokens=5, experts=4, chosen=2, width=16, inner=8, dtype=torch.bfloat16, device="cpu", trains=False
):
    weights, ids = torch.rand(tokens, experts).topk(chosen)
    floats = torch.randn(tokens, width), torch.randn(experts, 2 * inner, width) / width**0.5
    floats += torch.randn(experts, width, inner) / inner**0.5, weights.softmax(-1)
    return [*(tensor.to(device, dtype).requires_grad_(trains) for tensor in floats), ids.to(device)]


def swiglu(both):
    gate, value = both.chunk(2, -1)
    return F.silu(gate) * value


def numbers(count, like, start=0):
    return torch.arange(start, start + count, device=like.device)


# Each takes the sorted ids, the ids as they were given, and the number of experts.
ENDS = {
    "searchsorted": lambda keys, ids, count: torch.searchsorted(keys, numbers(count, ids, 1)).int(),
    "searchsorted from the right": lambda keys, ids, count: torch.searchsorted(
        keys, numbers(count, ids), right=True, out_int32=True
    ),
    "bucketize": lambda keys, ids, count: torch.bucketize(numbers(count + 1, ids), keys)[1:].int(),
    "histc": lambda keys, ids, count: torch.histc(keys.float(), count, 0, count - 1).cumsum(
        0, dtype=torch.int32
    ),
    "histc up to the count": lambda keys, ids, count: ids.float().histc(count, 0, count).cumsum(0).int(),
    "one_hot": lambda keys, ids, count: F.one_hot(ids, count).sum((0, 1)).cumsum(0).int(),
    "equal ids": lambda keys, ids, count: (keys == numbers(count, ids)[:, None]).sum(1).cumsum(0).int(),
    "smaller ids": lambda keys, ids, count: (ids.reshape(-1, 1) <= numbers(count, ids)).sum(0).int(),
    "added ones": lambda keys, ids, count: (
        ids.new_zeros(count).scatter_add_(0, ids.flatten(), torch.ones_like(ids.flatten())).cumsum(0).int()
    ),
}


def by_assignment(rows, order):
    unsorted = torch.empty_like(rows)
    unsorted[order] = rows
    return unsorted


def summed(unsort):
    return lambda rows, order, x: unsort(rows, order).view(len(x), -1, rows.shape[1]).sum(1)


def token_of(order, x):
    return order // (len(order) // len(x))


# Each takes the pairs' results in the order of the sort, that order, and the tokens.
SUMS = {
    "index_copy": summed(lambda rows, order: torch.empty_like(rows).index_copy(0, order, rows)),
    "assignment": summed(by_assignment),
    "argsort": summed(lambda rows, order: rows[order.argsort()]),
    "inverse": summed(
        lambda rows, order: rows.index_select(0, by_assignment(numbers(len(order), order), order))
    ),
    "scatter": summed(
        lambda rows, order: torch.zeros_like(rows).scatter(0, order[:, None].expand_as(rows), rows)
    ),
    "index_add": lambda rows, order, x: torch.zeros_like(x).index_add_(0, token_of(order, x), rows),
    "scatter_add onto the tokens": lambda rows, order, x: x.scatter_add(
        0, token_of(order, x)[:, None].expand_as(rows), rows
    ),
    "index_add onto a shared expert": lambda rows, order, x: x.cos().index_add_(0, token_of(order, x), rows),
    "accumulate": lambda rows, order, x: x.new_zeros(x.shape).index_put((token_of(order, x),), rows, True),
}


def by_sorting(
    x, up, down, weights, ids, ends=ENDS["searchsorted"], total=SUMS["index_copy"], activation=swiglu
):
    keys, order = ids.flatten().sort()
    offsets = ends(keys, ids, len(up))
    hidden = activation(grouped_mm(x[order // ids.shape[1]], up.mT, offsets))
    return total(grouped_mm(hidden, down.mT, offsets) * weights.flatten()[order, None], order, x)


def weighted_first(x, up, down, weights, ids):
    """With the gate and the value apart, and the sum in float32."""
    order = ids.view(-1).argsort(stable=True)
    offsets = ENDS["histc up to the count"](None, ids, len(up))
    tokens = (order // ids.shape[1]).reshape(-1, 1).expand(-1, x.shape[1])
    rows = (x.gather(0, tokens).float() * weights.view(-1)[order].reshape(-1, 1)).to(x.dtype)
    gate, value = (F.grouped_mm(rows, half.transpose(1, 2), offs=offsets) for half in up.chunk(2, 1))
    out = F.grouped_mm(F.silu(gate) * value, down.transpose(1, 2), offs=offsets)
    return torch.zeros_like(x, dtype=torch.float32).scatter_add(0, tokens, out.float()).to(x.dtype)


def weighted_by_a_product(x, up, down, weights, ids):
    """With a division towards zero, and the routing weights in float32."""
    order = torch.argsort(ids.view(-1), stable=True)
    tokens, offsets = order.div(ids.shape[1], rounding_mode="trunc"), ENDS["one_hot"](None, ids, len(up))
    out = grouped_mm(swiglu(grouped_mm(x.index_select(0, tokens), up.mT, offsets)), down.mT, offsets)
    rows = by_assignment(out, order).reshape(*ids.shape, -1).float()
    return torch.bmm(weights[:, None].float(), rows).to(x.dtype).squeeze(1)


def choice_by_choice(x, up, down, weights, ids):
    """The pairs are numbered choice first, and the routing weights go in between the products."""
    keys, order = ids.T.reshape(-1).int().sort(stable=True)
    tokens, offsets = numbers(len(x), x).repeat(ids.shape[1])[order], ENDS["histc"](keys, ids, len(up))
    hidden = swiglu(grouped_mm(x[tokens], up.mT, offsets)) * weights[tokens, order // len(x), None]
    return torch.zeros_like(x).index_add(0, tokens, grouped_mm(hidden, down.mT, offsets))


def masked(x, up, down, weights, ids):
    """Ids past the last expert add nothing. The columns alternate, and there are biases and clamps."""
    keys, order = ids.flatten().sort()
    offsets, is_past = ENDS["histc"](keys, ids, len(up)), (keys >= len(up))[:, None]
    expert = keys.clamp(max=len(up) - 1)
    rows = x[order // ids.shape[1]].masked_fill(is_past, 0)
    both = (grouped_mm(rows, up.mT, offsets) + up[expert, :, 0]).masked_fill(is_past, 0)
    gate, value = both[:, ::2].clamp(max=7), both[:, 1::2].clamp(-7, 7)
    out = grouped_mm((value + 1) * gate * torch.sigmoid(1.702 * gate), down.mT, offsets) + down[expert, :, 0]
    return SUMS["inverse"](torch.where(~is_past, out, 0) * weights.flatten()[order, None], order, x)


def by_bmm(x, up, down, weights, ids, activation=swiglu):
    rows, picks = x.repeat_interleave(ids.shape[1], 0), ids.flatten()
    hidden = activation(torch.bmm(up[picks], rows[..., None])[..., 0])
    out = torch.bmm(hidden[:, None], down[picks].mT)[:, 0] * weights.reshape(-1, 1)
    return out.view(*ids.shape, -1).sum(1)


def by_einsum(x, up, down, weights, ids):
    gate, value = (torch.einsum("tk,tjik->tji", x, half[ids]) for half in up.chunk(2, 1))
    return torch.einsum("tjn,tj->tn", torch.einsum("tji,tjni->tjn", F.gelu(gate) * value, down[ids]), weights)


def summed_by_the_product(x, up, down, weights, ids):
    hidden = swiglu(torch.einsum("tk,tjik->tji", x, up[ids])) * weights[..., None]
    return torch.einsum("tji,tjni->tn", hidden, down[ids])


def by_multiplying(x, up, down, weights, ids):
    """With no gate, and a mean over the choices."""
    hidden = (up[:, : down.shape[2]][ids] * x[:, None, None]).sum(-1).relu().square()
    return ((down[ids] * hidden[:, :, None]).sum(-1) * weights[..., None]).mean(1)


def with_batches(x, up, down, weights, ids):
    x, weights, ids = (torch.stack([tensor, tensor.flip(0)]) for tensor in (x, weights, ids))
    hidden = swiglu((up[ids] @ x[:, :, None, :, None]).squeeze(-1))
    return (weights[..., None, :] @ (down[ids] @ hidden[..., None]).squeeze(-1)).squeeze(-2)


def normalised_before_the_sum(x, up, down, weights, ids):
    out = torch.einsum("tji,tjni->tjn", swiglu(torch.einsum("tk,tjik->tji", x, up[ids])), down[ids])
    return (F.rms_norm(out, out.shape[-1:], eps=0.1) * weights[..., None]).sum(1)


SORTED = {
    **{f"ends by {name}": functools.partial(by_sorting, ends=ends) for name, ends in ENDS.items()},
    **{
        f"sum by {name}": functools.partial(by_sorting, total=total) for name, total in list(SUMS.items())[1:]
    },
    **{
        function.__name__: function
        for function in (weighted_first, weighted_by_a_product, choice_by_choice, masked)
    },
}
GATHERED = {
    function.__name__: function
    for function in (
        by_bmm,
        by_einsum,
        summed_by_the_product,
        by_multiplying,
        with_batches,
        normalised_before_the_sum,
    )
}
SPELLINGS = SORTED | GATHERED
