"""The post step, `X'[j] = post[j] · y + Σ_i comb[i, j] · X[i]`, and its gradient."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.op import TemplateOp, recomputed_gradients
from fusion_backend.codegen.plan import Buffer, Planner
from fusion_backend.codegen.tile import Tile
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import streams, tiles
from fusion_backend.lowerings.mhc.operands import TEMPLATES, row_tile


@dataclass(frozen=True)
class PostCode:
    before: str  # loads a token's coefficients
    loads: str  # loads its streams and the layer's output at `column`
    values: tuple[str, ...]  # the new streams
    stores: str  # writes them


@dataclass(frozen=True)
class MhcPost(TemplateOp, name="mhc_post"):
    """Takes `streams[tokens, n, H]`, `layer[tokens, H]`, `post[tokens, n]` and `comb[tokens, n, n]`.

    Without a `comb_dtype` there is no `comb`, and each stream carries over to itself. With a `bias_dtype` it also
    takes `bias[H]`, which is spread as the layer's output is.
    """

    shape: tuple[Expr, int, int]
    streams_dtype: torch.dtype
    layer_dtype: torch.dtype
    post_dtype: torch.dtype
    comb_dtype: torch.dtype | None
    dtype: torch.dtype
    bias_dtype: torch.dtype | None = None
    around: tuple[Expr, Expr] | None = None  # The streams and the result are then `[outer, n, inner, H]`.

    @property
    def residual_shape(self) -> tuple[Expr, ...]:
        return (self.around[0], self.shape[1], self.around[1], self.shape[2]) if self.around else self.shape

    @property
    def inputs(self) -> Sequence[Buffer]:
        tokens, n, hidden = self.shape
        return (
            Buffer("streams", self.residual_shape, self.streams_dtype),
            Buffer("layer", (tokens, hidden), self.layer_dtype),
            Buffer("post", (tokens, n), self.post_dtype),
            *([Buffer("comb", (tokens, n, n), self.comb_dtype)] if self.comb_dtype else []),
            *([Buffer("bias", (hidden,), self.bias_dtype)] if self.bias_dtype else []),
        )

    @property
    def outputs(self) -> Sequence[Buffer]:
        return (Buffer("residual", self.residual_shape, self.dtype),)

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return Axis("token", self.shape[0]), Axis("column", self.shape[2])

    def coefficients(self, token: Axis) -> tuple[dict[str, Term], dict[str, Term]]:
        """A token's `post` and `comb`, element by element, under the names that kernels give them."""
        n, post, comb = range(self.shape[1]), self.inputs[2], self.inputs[3 : 3 + bool(self.comb_dtype)]
        return {f"post{j}": post[token, j] for j in n}, {
            f"comb{i}{j}": c[token, i, j] for c in comb for i in n for j in n
        }

    def wide(self, token: Axis, column: Axis) -> dict[str, Term]:
        old, layer, *_ = self.inputs
        spread = {"y": layer[token, column]} | ({"b": self.inputs[-1][column]} if self.bias_dtype else {})
        return spread | {f"x{i}": streams.element(old, token, i, column) for i in range(self.shape[1])}

    def code(self, token: Axis, column: Axis, tile: Tile, tokens: Tile, once: bool = True) -> PostCode:
        """`tile` is over the wide data and `tokens` over the coefficients."""
        n, [out], (post, comb) = range(self.shape[1]), self.outputs, self.coefficients(token)
        carried = [" + ".join(f"comb{i}{j} * x{i}" for i in n) if comb else f"x{j}" for j in n]
        values = tuple(f"post{j} * y + " + f"post{j} * b + " * bool(self.bias_dtype) + carried[j] for j in n)
        return PostCode(
            load_as_floats(tokens, post | comb),
            load_as_floats(tile, self.wide(token, column), once),
            values,
            "\n".join(tile.write(streams.element(out, token, j, column), values[j]) for j in n),
        )

    def as_batch_invariant(self) -> MhcPost:
        return self

    def plan(self, planner: Planner, active: Expr = 1) -> None:
        config = tiles.POST.on(planner.device)
        tile, width = row_tile(planner, self.outputs[0], config)
        grid = Grid(token=self.shape[0], block=ix.ceildiv(self.shape[2], width))
        planner.launch(
            TEMPLATES / "mhc_post.py.jinja",
            grid.when(active),
            num_warps=config.num_warps,
            width=width,
            code=self.code(*self.axes, tile, tile),
        )

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        old, layer, post, *rest = (tensor.float() for tensor in (streams.by_token(tensors[0]), *tensors[1:]))
        new = post[..., None] * layer[:, None] + (
            (rest[0][..., None] * old[:, :, None]).sum(1) if self.comb_dtype else old
        )
        new = new + post[..., None] * rest[-1] if self.bias_dtype else new
        return [streams.shaped_like(tensors[0], new.to(self.dtype))]

    def backward(
        self,
        tensors: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:
        # Without `comb` the streams' gradient is the result's, as it stands.
        wanted = (needed[0] and self.comb_dtype is not None, *needed[1:])
        of_bias = bool(self.bias_dtype) and needed[-1]
        if of_bias:  # It is the sum of the layer's.
            wanted = (wanted[0], True, *wanted[2:-1], False)
        found = iter(_gradient_op(self, wanted)(*tensors, grads[0]) if any(wanted) else ())
        results = [next(found) if want else None for want in wanted]
        if of_bias and (of_layer := results[1]) is not None:
            results[-1] = of_layer.sum(0, dtype=torch.float32).to(self.bias_dtype)
            results[1] = of_layer if needed[1] else None
        return results if wanted[0] or not needed[0] else [grads[0].to(self.streams_dtype), *results[1:]]


@dataclass(frozen=True)
class MhcPostBackward(TemplateOp, name="mhc_post_backward"):
    """Takes the post step's inputs and its result's gradient. Returns the `wanted` gradients."""

    forward: MhcPost
    wanted: tuple[bool, ...]

    @property
    def inputs(self) -> Sequence[Buffer]:
        return (*self.forward.inputs, Buffer("grad", self.forward.residual_shape, self.forward.dtype))

    @property
    def outputs(self) -> Sequence[Buffer]:
        pairs = zip(self.forward.inputs, self.wanted, strict=True)
        return [Buffer(f"{buffer.name}_grad", buffer.shape, buffer.dtype) for buffer, want in pairs if want]

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        found = recomputed_gradients(self.forward.reference, tensors[:-1], tensors[-1:], self.wanted)
        return [gradient for gradient in found if gradient is not None]

    def plan(self, planner: Planner) -> None:
        forward, n = self.forward, range(self.forward.shape[1])
        (token, column), outputs = forward.axes, {buffer.name: buffer for buffer in self.outputs}
        config = tiles.POST_GRADIENT.on(planner.device)
        tile, width = row_tile(planner, self.inputs[-1], config)
        post, comb = forward.coefficients(token)
        coefficients: dict[str, Term] = {}
        wide = {f"g{j}": streams.element(self.inputs[-1], token, j, column) for j in n}
        stores: dict[Term, str] = {}
        dots: dict[Term, tuple[str, str]] = {}
        if out := outputs.get("streams_grad"):
            coefficients |= comb
            stores |= {
                streams.element(out, token, i, column): " + ".join(f"comb{i}{j} * g{j}" for j in n) for i in n
            }
        if out := outputs.get("layer_grad"):
            coefficients |= post
            stores[out[token, column]] = " + ".join(f"post{j} * g{j}" for j in n)
        if out := outputs.get("post_grad"):
            dots |= {out[token, j]: ("y", f"g{j}") for j in n}
        if out := outputs.get("comb_grad"):
            dots |= {out[token, i, j]: (f"x{i}", f"g{j}") for i in n for j in n}
        wide |= {
            name: read
            for name, read in forward.wide(token, column).items()
            if any(name in pair for pair in dots.values())
        }
        loads = load_as_floats(tile, wide)
        if forward.bias_dtype and "y" in wide:
            loads += f"\ny += {tile.load(forward.inputs[-1][column])}.to(tl.float32)"
        plan_row_gradient(
            planner, tile, width, token, column, name="mhc_post_backward", num_warps=config.num_warps,
            summary="mHC post, backward: one program per token.",
            before=load_as_floats(tile, coefficients), loads=loads, stores=stores, dots=dots,
        )  # fmt: skip


_gradient_op = functools.cache(MhcPostBackward)


def load_as_floats(tile: Tile, reads: dict[str, Term], once: bool = False) -> str:
    widen = {name: "" if read.dtype == torch.float32 else ".to(tl.float32)" for name, read in reads.items()}
    return "\n".join(f"{name} = {tile.load(read, once)}{widen[name]}" for name, read in reads.items())


def stored_dots(planner: Planner, dots: Mapping[Term, tuple[str, str]]) -> list[tuple[Any, ...]]:
    """The argument of `with_dots` in `columns.jinja`."""
    return [(a, b, Tile(planner, {}).write(element, f"tl.sum({a}_{b})")) for element, (a, b) in dots.items()]


def plan_row_gradient(
    planner: Planner, tile: Tile, width: int, token: Axis, column: Axis, *,
    stores: dict[Term, str], dots: dict[Term, tuple[str, str]], **context: Any,
) -> None:  # fmt: skip
    """One program per token: writes `stores` along the row, and sums each product in `dots` over it."""
    planner.launch(
        TEMPLATES / "mhc_row_gradient.py.jinja",
        [token.size],
        hidden=column.size,
        width=width,
        stores=[tile.write(element, code) for element, code in stores.items()],
        dots=stored_dots(planner, dots),
        **context,
    )
