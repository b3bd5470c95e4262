"""Blocks that use an index, for each family. Each is given one number, which it puts among its indices."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F

from fusion_backend.codegen.op import TemplateOp
from fusion_backend.codegen.plan import Buffer
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from tests.support import moe
from tests.support.heads import head_inputs
from tests.support.mhc import spellings as mhc

KEYS, PAGE, POOL, WORDS = 160, 8, 30, 1030


@dataclass(frozen=True)
class Use:
    pattern: str
    function: Callable
    make_inputs: Callable  # from the number
    size: int  # of what is indexed
    wraps: bool

    def inputs(self, number, device="cpu"):
        torch.manual_seed(0)
        return [t.detach().to(device).requires_grad_(t.requires_grad) for t in self.make_inputs(number)]


USES = {}


def use(pattern, make_inputs, size, wraps=True):
    def register(function):
        USES[function.__name__] = Use(pattern, function, make_inputs, size, wraps)
        return function

    return register


def among(number, shape, size, at, dtype=torch.int64):
    indices = torch.randint(size, shape, dtype=dtype)
    indices[at] = number
    return indices


def qkv(queries, keys=KEYS):
    return [torch.randn(1, 2, length, 16) for length in (queries, keys, keys)]


def positions(q, k):
    j = torch.arange(k.shape[-2], device=q.device)
    return torch.arange(k.shape[-2] - q.shape[-2], k.shape[-2], device=q.device)[:, None], j


def attend(q, k, v, bias=0, live=None, fill=-torch.inf):
    scores = q @ k.mT / 4 + bias
    return (scores if live is None else scores.masked_fill(~live, fill)).softmax(-1) @ v


def _buckets(number):
    return *qkv(KEYS), torch.randn(12), among(number, (KEYS, KEYS), 12, (0, -1))


@use("attention", _buckets, 12)
def bias_in_a_skipped_tile(q, k, v, table, buckets):
    i, j = positions(q, k)
    return attend(q, k, v, table[buckets], j <= i)


@use("attention", lambda n: (*qkv(40, 40), torch.randn(40), torch.tensor(n - 39)), 40)
def bias_by_distance(q, k, v, table, shift):
    i, j = positions(q, k)
    return attend(q, k, v, table[torch.where(i - j == 39, i - j + shift, (i - j).abs())], j <= i)


@use("attention", lambda n: (*qkv(1), torch.randn(12), among(n, (KEYS,), 12, -1)), 12, wraps=False)
def bias_past_the_length(q, k, v, table, buckets):
    return attend(q, k, v, table.index_select(0, buckets), positions(q, k)[1] < 20)


@use("attention", lambda n: (*qkv(1), torch.randn(1), among(n, (KEYS,), 1, 3)), 1)
def table_of_one_entry(q, k, v, table, buckets):
    return attend(q, k, v, table[buckets])


@use("attention", lambda n: (*qkv(1), torch.randn(20), among(n, (KEYS,), 12, 3)), 12)
def slice_of_a_table(q, k, v, table, buckets):
    return attend(q, k, v, table[:12][buckets])


@use("attention", lambda n: (*qkv(1), torch.arange(12) > 2, among(n, (KEYS,), 12, 3)), 12)
def mask_by_segment(q, k, v, is_visible, segments):
    return attend(q, k, v, live=is_visible[segments])


@use("attention", lambda n: (*qkv(1), torch.randn(5), among(n, (2,), 5, 1)), 5)
def sink_by_head(q, k, v, sinks, kinds):
    sink = sinks[kinds].view(1, 2, 1, 1)
    return torch.cat([q @ k.mT / 4, sink], -1).softmax(-1)[..., :-1] @ v


def paged_inputs(number, at=(1, 2)):
    """Two sequences of 70 and 41 tokens."""
    pools = torch.randn(2, POOL, PAGE, 16)
    table = among(number, (2, KEYS // PAGE), POOL, at, torch.int32)
    return torch.randn(2, 1, 16), *pools, table, torch.tensor([70, 41])


def _tokens(used):
    return torch.arange(KEYS, device=used.device), used[:, None, None]


@use("attention", paged_inputs, POOL)
def page(q, k, v, table, used, fill=-torch.inf):
    j, used = _tokens(used)
    return attend(q, k[table].flatten(1, 2), v[table].flatten(1, 2), live=j < used, fill=fill)


@use("attention", paged_inputs, POOL)
def page_before_the_window(q, k, v, table, used):
    j, used = _tokens(used)
    return attend(q, k[table].flatten(1, 2), v[table].flatten(1, 2), live=(j < used) & (j >= used - 8))


def with_holes(q, k, v, table, used):
    j, used = _tokens(used)
    return q, k, v, table, (j < used) & (j // PAGE != 2)


@use("attention", lambda n: with_holes(*paged_inputs(n)), POOL)
def page_in_a_hole(q, k, v, table, live):
    return attend(q, k[table].flatten(1, 2), v[table].flatten(1, 2), live=live)


def _chosen(number):
    return *qkv(1), among(number, (40,), KEYS, -1), torch.arange(40) < 39


@use("attention", _chosen, KEYS, wraps=False)
def chosen_token_under_a_mask(q, k, v, chosen, is_valid):
    return attend(q, k.index_select(2, chosen), v.index_select(2, chosen), live=is_valid)


def _quantised(number):
    q, k, v = qkv(1)
    codes = [(t * 30).to(torch.int8) for t in (k, v)]
    return q, *codes, torch.randn(1, 2, 1, 16), torch.tensor([number])


@use("quantized_attention", _quantised, KEYS, wraps=False)
def position_to_copy_to(q, k, v, new, position):
    return attend(q, *((t.float() / 30).index_copy(2, position, new) for t in (k, v)))


@use("quantized_attention", _quantised, KEYS)
def position_to_assign_to(q, k, v, new, position):
    k, v = k.float() / 30, v.float() / 30
    k[:, :, position], v[:, :, position] = new, new
    return attend(q, k, v)


def _coded_cache(number):
    q, k, _ = qkv(1)
    return q, among(number, k.shape, 12, (0, 1, -1, 5), torch.int8), torch.randn(12)


@use("quantized_attention", _coded_cache, 12)
def code_in_a_cache(q, codes, table):
    return attend(q, table[codes.long()], table[codes.long()], live=positions(q, codes)[1] < 20)


def _experts(number):
    codes = torch.randint(-100, 100, (4, 32, 128), dtype=torch.int8)
    return torch.randn(3, 2, 128), codes, torch.rand(4, 32, 1) / 100, among(number, (3,), 4, 1)


@use("einsum", _experts, 4)
def expert(x, codes, scales, experts):
    return x @ (codes[experts].float() * scales[experts]).mT


def _routed(number):
    return *moe.inputs(dtype=torch.float32)[:-1], among(number, (5, 2), 4, (3, 1))


@use("experts", _routed, 4)
def routed_expert(x, up, down, weights, ids):
    return moe.by_bmm(x, up, down, weights, ids)


def _coded_weight(number):
    return torch.randn(2, 128), among(number, (32, 128), 12, (-1, -1), torch.int8), torch.randn(12)


@use("einsum", _coded_weight, 12)
def code_in_a_weight(x, codes, table):
    return F.linear(x, table[codes.long()])


def _labels(number):
    x, w, _ = head_inputs((6,), words=WORDS, trains=True)
    return x, w, among(number, (6,), 30, 2)


@use("linear_log_softmax", _labels, WORDS, wraps=False)
def label_under_where(x, w, labels):
    chosen = (x @ w.T).log_softmax(-1).gather(-1, labels[:, None])[:, 0]
    return torch.where(labels >= 0, chosen, 0.0).sum()


@use("linear_log_softmax", _labels, WORDS, wraps=False)
def label_of_a_loss(x, w, labels):
    return F.cross_entropy(x @ w.T, labels)


@use("linear_log_softmax", _labels, WORDS)
def label_by_indexing(x, w, labels):
    return (x @ w.T).log_softmax(-1)[torch.arange(len(x), device=x.device), labels]


@use("linear_log_softmax", _labels, 30, wraps=False)
def label_into_a_slice(x, w, labels):
    return (x @ w.T).log_softmax(-1)[:, :30].gather(-1, labels[:, None])


@use("mhc_pre", lambda n: (*mhc.mhc_inputs(5, dtype=torch.float32), among(n, (24,), 24, 7)), 24)
def parameter_of_a_hole(x, w, scale, base, order):
    m = mhc.product_then_norm(x, w)
    pre, post, comb = mhc.gates(m + base[order], scale, base, 4)
    return post, mhc.sinkhorn(comb), mhc.multiply_and_sum(pre, x)


@dataclass(frozen=True)
class Take(TemplateOp, name="take_for_tests"):
    """A user's template: `table[indices - 1]`, whose masked lanes would be -1."""

    @property
    def inputs(self):
        return [Buffer("table", (12,), torch.float32), Buffer("indices", (5,), torch.int64)]

    @property
    def outputs(self):
        return [Buffer("out", (5,), torch.float32)]

    def plan(self, planner):
        i, (table, indices), [out] = ix.Axis("i", 5), self.inputs, self.outputs
        code = Tile(planner, {i: 8}).store({out[i]: table[tm.Lookup(indices[i] - 1, 12)]})
        planner.launch(Path(__file__).parent / "take.py.jinja", [1], code=code)
