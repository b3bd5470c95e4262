"""An op's key tells it from every other op, and is enough to make it again in a new process."""

import base64
import collections
import dataclasses
import enum
import json
import shutil
import zlib
from pathlib import Path

import numpy as np
import pytest
import sympy
import torch
import torch.nn.functional as F

import fusion_backend
from fusion_backend import ops
from fusion_backend.codegen import op as template_op
from fusion_backend.codegen.op import TemplateOp, lookup
from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.testing import interpret
from tests.support.attention.caches import TOLERANCE, decode_inputs, quantised
from tests.support.contractions import long_sum, long_sum_inputs
from tests.support.mhc.spellings import mhc_inputs
from tests.support.running import compiled, gradients, in_new_process


@dataclasses.dataclass(frozen=True)
class Holder(TemplateOp, name="test_holder"):
    shown: object
    hidden: object = dataclasses.field(default=None, repr=False, compare=False)
    inputs = outputs = ()

    def plan(self, planner):
        raise NotImplementedError


class Side(enum.Enum):
    LEFT, RIGHT = 1, 2


Pair = collections.namedtuple("Pair", ["first", "second"])
SIZE = ix.size_symbol("size")
TABLE, SLOTS = Buffer("table", (9,), torch.float32), Buffer("slots", (SIZE,), torch.int32)


def _rounds(count):
    term = TABLE[0]
    for _ in range(count):
        term = term / (term + 1e-6)
    return term


STORABLE = [
    *(None, False, 0, 0.0, -0.0, 1, True, 1.0, 2**70, float("nan"), float("inf"), "", "0", "word"),
    *((), [], (1,), ((1,),), (1, 2), Pair(1, 2), {1: 2}, frozenset({1, "a"}), Side.LEFT, Side.RIGHT),
    *(torch.float16, torch.bfloat16, sympy.Integer(1), sympy.Rational(1, 2), SIZE, sympy.Symbol("size")),
    *(ix.Axis("i", 5), ix.Axis("i", 3), ix.Axis("i", SIZE), ix.Axis("i", 2 * SIZE + 1), ix.Axis("j", 5)),
    *(ix.floordiv(ix.Axis("i", 8), 2), ix.floordiv(ix.Axis("i", 6), 2), ix.least(SIZE, 4), ix.greatest(SIZE, 4)),
    *(TABLE[ix.Axis("i", 5)], TABLE[ix.Axis("i", 3)], tm.index(ix.Axis("i", 5)), tm.index(ix.Axis("i", 3))),
    *(tm.const(1, torch.float32), tm.const(1, torch.float16), _rounds(2000), _rounds(2001)),
    *(TABLE[tm.Lookup(SLOTS[ix.Axis("i", SIZE)], size)] for size in (9, 8)),
    *(Holder(Holder(1)), Holder(Holder(1, hidden=2))),
]  # fmt: skip
HASHED = [
    "two words",
    Path("a"),
    Path("b"),
    np.full(3, 1.0),
    np.full(3, 1.0 + 1e-12),
    sympy.ceiling(SIZE / 2),
]


def test_unequal_fields_give_unequal_keys():
    values = STORABLE + HASHED
    assert len({Holder(value).key for value in values}) == len(values)
    assert [Holder(value).key for value in values] == [Holder(value).key for value in values]


def test_classes_of_one_name_give_unequal_keys():
    def make(width):
        @dataclasses.dataclass(frozen=True)
        class Local(Holder):
            inputs = (Buffer("x", (width,), torch.float32),)

        return Local(None)

    narrow, wide = make(1), make(2)
    assert [lookup(key).inputs for key in (narrow.key, wide.key)] == [narrow.inputs, wide.inputs]


def test_an_op_is_made_again_from_its_key(monkeypatch):
    keys = [Holder(value).key for value in STORABLE]
    monkeypatch.setattr(template_op, "_BY_KEY", {})
    for key, value in zip(keys, STORABLE, strict=True):
        again = lookup(key)
        assert (again.key, type(again.shown)) == (key, type(value))
        assert again.shown == value or value != value


def _forged(*rows):
    head = Holder(None).key.rpartition(".")[0]
    return f"{head}.{base64.urlsafe_b64encode(zlib.compress(json.dumps(rows).encode())).decode()}"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Holder(Path("a")).key, "PosixPath that a key cannot store"),
        (lambda: Holder(TABLE).key.replace(".", ".0", 1), "another version .* that version's Buffer"),
        (lambda: Holder(ix.least(SIZE, 4)).key.replace(".", ".0", 1), "that version's Least"),
        (lambda: Holder(1).key.replace(".", "0.", 1), "does not know its format, 'fusion20'"),
        (lambda: "fusion1.0.0", "damaged"),
        (lambda: Holder(1).key[:-12], "damaged"),
        (lambda: _forged(["word", "print('text')"]), "damaged"),
        (lambda: _forged(["dataclass", "absent.module:Op:0"]), "needs the class absent.module.Op"),
        (lambda: _forged(["dataclass", f"{__name__}:Holder:0"]), "source of .*Holder has changed"),
        (lambda: _forged(["enum", "pathlib:Path:", 0]), "damaged"),
        (lambda: _forged(["constant", "1"]), "not that of an op"),
    ],
)
def test_a_key_that_cannot_be_read_says_why(make, words, monkeypatch):
    key = make()
    monkeypatch.setattr(template_op, "_BY_KEY", {})
    with pytest.raises(ValueError, match=words):
        lookup(key)


def test_one_function_compiled_for_five_queries_and_then_for_three(calls):
    def attend(q, k, v, s, n):
        return F.scaled_dot_product_attention(q[:, :, :n], k * s, v * s)

    (k, s), (v, _) = quantised((1, 2, 16, 16)), quantised((1, 2, 16, 16))
    inputs, function = (torch.randn(1, 2, 8, 16), k, v, s[..., None]), compiled(attend, dynamic=False)
    for n in (5, 3):
        torch.testing.assert_close(function(*inputs, n), attend(*inputs, n), **TOLERANCE)
    assert calls.count("attention") == 2


def test_every_file_of_the_package_is_in_the_key(tmp_path, monkeypatch):
    from fusion_backend.codegen import keys

    package = tmp_path / "fusion_backend"
    shutil.copytree(
        Path(fusion_backend.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    here = keys.package_digest()
    monkeypatch.setattr(keys, "_PACKAGE", package)
    monkeypatch.setattr(keys, "package_digest", keys.package_digest.__wrapped__)
    assert keys.package_digest() == here  # The links of a checkout are followed.
    seen = {Holder(1).key}
    for name in ("ir/algebra.py", "patterns/einsum/cost.py", "arguments.py", "codegen/products/tiles.json"):
        (package / name).write_text((package / name).read_text() + "\n")
        seen.add(Holder(1).key)
    assert len(seen) == 5


class EachOp(torch.nn.Module):
    def forward(self, a, b, streams, cache):
        post, comb, mixed = ops.mhc_pre_big_fuse(*streams, sinkhorn_repeat=2)
        product = ops.einsum("bmk,bnk->mn", a, b)
        rows = ops.mean_dim(ops.log_softmax(ops.matmul_persistent(product, b[0])), 0)
        return rows, ops.mhc_post(mixed, streams[0], post, comb), ops.attention(*cache)


def train_and_export(folder, is_first):
    """The second process finds the first one's caches and its exported program."""
    torch.manual_seed(0)
    a, b = long_sum_inputs(dtype=torch.float32)
    inputs = a, b, mhc_inputs(2, n=2, hidden=8), decode_inputs((5,), 8, size=16)
    if is_first:
        with interpret():
            torch.export.save(torch.export.export(EachOp(), inputs), f"{folder}/ops.pt2")
    program = torch.export.load(f"{folder}/ops.pt2")
    assert str(program.graph).count("torch.ops.fusion2.") == 7
    with interpret():
        exported = program.module()(*inputs)
    trained = gradients(compiled(lambda a, b: long_sum(a, b) + 1), a.requires_grad_(), b.requires_grad_())
    hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
    return hits, [tensor.tolist() for tensor in (*exported, *trained)]


def test_a_new_process_finds_the_ops_of_cached_and_exported_graphs(tmp_path):
    cold, warm = (in_new_process(train_and_export, str(tmp_path), first, cache=tmp_path) for first in (1, 0))
    assert (cold[0], warm[0]) == (0, 1)
    assert warm[1] == cold[1]
