"""Scaled dot-product attention, spelt out as product, softmax, product."""

from __future__ import annotations

import math

import torch

from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr
from fusion_backend.ir.term import Term, apply, reduce, where
from fusion_backend.matching.lifting.array import Array, Call, Element, Indices, NoRule, fresh, rule


@rule("scaled_dot_product_attention")
def _attention(call: Call) -> Element:
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    if call.dropout_p != 0 or (call.scale is None and not ix.is_static(query.shape[-1])):
        raise NoRule
    scale = 1 / math.sqrt(query.shape[-1]) if call.scale is None else call.scale

    def cached(array: Array, at: Indices, token: Expr, column: Expr) -> Term:
        lead = list(at[:-2])
        if call.enable_gqa:
            group = ix.exact_quotient(query.shape[-3], array.shape[-3])
            lead[-1] = ix.floordiv(lead[-1], group or ix.Quotient(query.shape[-3], array.shape[-3]))
        return array([*lead, token, column])

    def score(at: Indices, token: Expr) -> Term:
        [depth] = fresh(query.shape[-1:], [*at[:-1], token])
        term = reduce("sum", [depth], query([*at[:-1], depth]) * cached(key, at, token, depth))
        term = term * call.operand(scale, at)
        if call.is_causal:
            term = where(apply("le", tm.index(token), tm.index(at[-2])), term, -math.inf)
        if mask is None:
            return term
        entry = mask([*at[:-1], token])
        return where(entry, term, -math.inf) if mask.dtype == torch.bool else term + entry

    def element(at: Indices) -> Term:
        [token] = fresh(key.shape[-2:-1], at)
        logit = score(at, token)
        # Unlike a softmax, it gives zeros for a row that is masked throughout.
        row_max = reduce("peak", [token], logit)
        weight = apply("exp", logit - where(apply("eq", row_max, -math.inf), 0.0, row_max))
        total = reduce("sum", [token], weight)
        mixed = reduce("sum", [token], weight * cached(value, at, token, at[-1]))
        return mixed / where(apply("eq", total, 0.0), 1.0, total)

    return element
