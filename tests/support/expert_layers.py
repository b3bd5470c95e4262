"""Layers of experts as the op takes them, each beside the same function in plain PyTorch."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from fusion_backend.codegen.plan import Buffer
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Axis
from fusion_backend.lowerings.experts.layer import ExpertLayer, Matmul
from fusion_backend.lowerings.experts.op import Experts
from fusion_backend.testing import assert_accurate
from tests.support.running import gradients

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


@dataclass(frozen=True)
class ExpertBlock:
    """`form` is "halves", "apart" (two weights), "ungated", or "gpt_oss" (alternate columns, clamps and biases).

    `weights` is "plain", "transposed", "int8", "int4", "float8" (in blocks of 32 × 32) or "mxfp4".
    """

    experts: int = 5
    choices: int = 2
    width: int = 64
    inner: int = 32
    form: str = "halves"
    weights: str = "plain"
    dtype: torch.dtype = torch.bfloat16

    @property
    def shapes(self):
        columns = self.inner * (2 if self.form in ("halves", "gpt_oss") else 1)
        gate = {"gate": (columns, self.width)} if self.form == "apart" else {}
        return gate | {"up": (columns, self.width), "down": (self.width, self.inner)}

    def inputs(self, tokens, device="cpu", trains=False):
        """By name, in the order of the op's buffers."""

        def normal(*shape, scale=1.0):
            return (torch.randn(shape, device=device, dtype=self.dtype) * scale).requires_grad_(trains)

        weights, ids = torch.rand(tokens, self.experts, device=device).topk(self.choices)
        found = {"x": normal(tokens, self.width), "ids": ids}
        found["routing"] = weights.softmax(-1).to(self.dtype).requires_grad_(trains)
        for name, (rows, depth) in self.shapes.items():
            if self.weights in ("plain", "transposed"):
                shape = (rows, depth) if self.weights == "plain" else (depth, rows)
                found[name] = normal(self.experts, *shape, scale=depth**-0.5)
            else:
                found[name], found[f"{name}_scale"] = self._quantised(rows, depth, device)
            if self.form == "gpt_oss":
                found[f"{name}_bias"] = normal(self.experts, rows)
        if self.weights == "mxfp4":
            found["table"] = torch.tensor(FP4, device=device, dtype=self.dtype)
        return found

    def _quantised(self, rows, depth, device):
        def integers(low, high, *shape, dtype=torch.uint8):
            return torch.randint(low, high, (self.experts, *shape), device=device, dtype=dtype)

        def scales(size, *shape):
            return (torch.rand(self.experts, *shape, device=device) + 0.5) * depth**-0.5 / size

        if self.weights == "int8":
            return integers(-127, 128, rows, depth, dtype=torch.int8), scales(64, rows)
        if self.weights == "int4":
            return integers(0, 256, rows, depth // 2), scales(4, rows, depth // 32).to(self.dtype)
        if self.weights == "float8":
            codes = torch.randn(self.experts, rows, depth, device=device, dtype=torch.float16)
            return codes.to(torch.float8_e4m3fn), scales(1, rows // 32, depth // 32)
        exponent = 126 - depth.bit_length() // 2
        return integers(0, 256, rows, depth // 32, 16), integers(
            exponent - 1, exponent + 1, rows, depth // 32
        )

    def _weight_term(self, given, name, e, row, k):
        stored, scale = given[name], given.get(f"{name}_scale")
        if scale is None:
            return stored[e, row, k] if self.weights == "plain" else stored[e, k, row]

        def nibble(byte):
            shift = tm.cast(tm.index(4 * ix.mod(k, 2)), torch.uint8)
            return tm.apply("bitwise_and", tm.apply("shift_right", byte, shift), 15)

        group = ix.floordiv(k, 32)
        if self.weights == "int8":
            value = tm.cast(stored[e, row, k], torch.float32) * scale[e, row]
        elif self.weights == "float8":
            value = tm.cast(stored[e, row, k], torch.float32) * scale[e, ix.floordiv(row, 32), group]
        elif self.weights == "int4":
            value = (tm.cast(nibble(stored[e, row, ix.floordiv(k, 2)]), self.dtype) - 8.0) * scale[
                e, row, group
            ]
        else:
            code = tm.cast(nibble(stored[e, row, group, ix.floordiv(ix.mod(k, 32), 2)]), torch.int64)
            exponent = tm.cast(scale[e, row, group], torch.float32) - 127.0
            value = given["table"][tm.Lookup(code, 16)] * tm.apply("exp2", exponent)
        return tm.cast(value, self.dtype)

    def _weight(self, given, name, expert):
        stored, scale = given[name][expert], given.get(f"{name}_scale")
        if scale is None:
            return stored if self.weights == "plain" else stored.mT
        scale = scale[expert]
        if self.weights == "int8":
            return stored.float() * scale[:, None]
        if self.weights == "float8":
            return stored.float() * scale.repeat_interleave(32, 0).repeat_interleave(32, 1)
        codes = torch.stack([stored & 15, stored >> 4], -1).flatten(1)
        if self.weights == "int4":
            return (codes.to(scale.dtype) - 8) * scale.repeat_interleave(32, 1)
        return given["table"][codes.long()] * (scale.float() - 127).exp2().repeat_interleave(32, 1)

    def op(self, inputs, symbolic=False, **fields):
        tokens = ix.size_symbol("tokens") if symbolic else len(inputs["x"])
        given = {
            name: Buffer(f"{name}_ptr", (tokens, *t.shape[1:]) if at < 3 else t.shape, t.dtype)
            for at, (name, t) in enumerate(inputs.items())
        }
        t, j, e = Axis("t", tokens), Axis("j", self.choices), Axis("e", self.experts)
        k, i, n = Axis("d", self.width), Axis("i", self.inner), Axis("n", self.width)
        c = Axis("c", self.shapes["up"][0])
        ups = [Matmul(name, self._weight_term(given, name, e, c, k), c, k) for name in [*self.shapes][:-1]]
        down = Matmul("down", self._weight_term(given, "down", e, n, i), n, i)

        def total(matmul, column):
            value, bias = tm.cast(matmul.at(column), self.dtype), given.get(f"{matmul.name}_bias")
            return value + bias[e, column] if bias else value

        if self.form == "gpt_oss":
            gate = tm.apply("minimum", total(ups[0], 2 * i), 2.0, detail=1.0)
            value = tm.apply("maximum", total(ups[0], 2 * i + 1), -2.0, detail=1.0)
            hidden = (value + 1.0) * (gate * tm.apply("sigmoid", gate * 1.702))
        else:
            gate = total(ups[0], i)
            hidden = gate * tm.apply("sigmoid", gate)
            if self.form != "ungated":
                hidden *= total(ups[-1], i + self.inner * (self.form == "halves"))
        x = given["x"][(t, j, k) if inputs["x"].dim() == 3 else (t, k)]
        result = total(down, n) * given["routing"][t, j]
        layer = ExpertLayer(
            t, j, e, given["ids"][t, j], x, tuple(ups), hidden, down, result, self.dtype, self.dtype
        )
        trains = any(tensor.requires_grad for tensor in inputs.values())
        assert layer.objection(trains) is None
        return Experts(tuple(given.values()), layer, **({"trains": trains} | fields))

    def plain(self, given):
        x, ids = given["x"], given["ids"]
        rows = (x if x.dim() == 3 else x[:, None]).expand(*ids.shape, -1)
        out = torch.zeros_like(rows)
        for expert in range(self.experts):

            def linear(name, rows, expert=expert):
                total = rows @ self._weight(given, name, expert).to(rows.dtype).mT
                return total + given[f"{name}_bias"][expert] if self.form == "gpt_oss" else total

            own = ids == expert
            up = linear("up", rows[own])
            if self.form == "gpt_oss":
                gate = up[:, ::2].clamp(max=2)
                hidden = (up[:, 1::2].clamp(min=-2) + 1) * (gate * torch.sigmoid(gate * 1.702))
            elif self.form == "ungated":
                hidden = F.silu(up)
            else:
                gate, value = up.chunk(2, -1) if self.form == "halves" else (linear("gate", rows[own]), up)
                hidden = F.silu(gate) * value
            out = out.index_put((own,), linear("down", hidden) * given["routing"][own][:, None])
        return out.sum(1)


def function_of(op):
    return lambda *tensors: op(*tensors)[0]


def assert_right(block, inputs, function=None, **options):
    """The op's result and gradients are as accurate as eager's. Returns them."""

    def results(function, *tensors):
        trains = any(tensor.requires_grad for tensor in tensors)
        return gradients(function, *tensors) if trains else [function(*tensors)]

    def plain(*tensors):
        return block.plain(dict(zip(inputs, tensors, strict=True)))

    tensors = inputs.values()
    wide = [t.detach().double().requires_grad_(t.requires_grad) if t.dtype in FLOATS else t for t in tensors]
    found = results(function or function_of(block.op(inputs, **options)), *tensors)
    assert_accurate(found, results(plain, *tensors), results(plain, *wide), rtol=1e-5, atol=1e-5)
    return found
