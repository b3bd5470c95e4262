"""Post then pre for many tokens: the new residual goes from registers to the tensor cores as it is written.

If the mix needs nothing from this product, as with the gates of the sublayer before, the kernel writes that too.
The new residual is then never read.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fusion_backend.codegen.device import Device
from fusion_backend.codegen.grid import Grid
from fusion_backend.codegen.plan import Buffer, Descriptor, Planner
from fusion_backend.codegen.products.blocks import Matrices
from fusion_backend.codegen.tile import Tile, block_for
from fusion_backend.ir import index as ix
from fusion_backend.ir.index import Axis, Expr
from fusion_backend.ir.term import Term
from fusion_backend.lowerings.mhc import tiles
from fusion_backend.lowerings.mhc.operands import TEMPLATES, Operands
from fusion_backend.lowerings.mhc.post import MhcPost, load_as_floats
from fusion_backend.lowerings.mhc.weight import multiply

_MOST_STREAMS, _MOST_ROWS = 4, 32  # With more, a program's registers overflow.


@dataclass(frozen=True)
class PostProduct:
    operands: Operands
    post: MhcPost
    mix_weights: Sequence[Term]  # each stream's, if the kernel writes the mix
    mixed: Buffer

    def table(self, device: Device) -> list[tiles.ProductTile]:
        """Empty if the kernel does not suit these operands."""
        post, rows = self.post, [row.on(device) for row in tiles.LONG_POST_PRODUCT]
        _, streams, hidden = post.shape
        is_bfloat16 = {post.streams_dtype, post.layer_dtype, post.dtype} == {torch.bfloat16}
        fits = streams <= _MOST_STREAMS and self.operands.row_block <= _MOST_ROWS
        if not (is_bfloat16 and fits) or any(hidden % tile.depth for tile in rows):
            return []
        if device.shared_memory < tiles.ROOMY:
            return [dataclasses.replace(tile, tokens=64, num_warps=8, num_stages=2) for tile in rows]
        return rows

    def plan(
        self, planner: Planner, tile: tiles.ProductTile, active: Expr, partials: Buffer, pieces: Buffer | None
    ) -> None:
        operands, n = self.operands, range(self.post.shape[1])
        token, column, slots = operands.token, operands.column, block_for(len(n))
        split, row = Axis("split", partials.shape[0]), Axis("row", operands.weight.shape[0])
        k = Axis("k", operands.weight.shape[1])
        wide = Tile(planner, {token: tile.tokens, column: tile.depth})
        right = Tile(planner, {k: slots * tile.depth, row: operands.row_block})
        right.ragged.update([k] * (slots > len(n)))
        result = Tile(planner, {token: tile.tokens, row: operands.row_block})
        product, squares = (partials[(split, *place)] for place in operands.places(token, row))
        loads, descriptors = self._loads(planner, tile, wide)
        mix = " + ".join(f"pre{j} * wide{j}" for j in n)
        planner.launch(
            TEMPLATES / "mhc_post_product.py.jinja",
            Grid(block=ix.ceildiv(token.size, tile.tokens), split=split.size).when(active),
            num_warps=tile.num_warps,
            num_stages=tile.num_stages,
            descriptors=descriptors,
            tile=tile,
            hidden=column.size,
            splits=split.size,
            rows=operands.row_block,
            slots=slots,
            post=self.post.code(token, column, wide, wide),
            loads=loads,
            stores=[wide.write(operands.element(token, j, column), f"new{j}") for j in n],
            joined=_joined([f"new{j}" if j in n else "tl.zeros_like(new0)" for j in range(slots)]),
            multiply=multiply(operands, tile, pieces, right, row, k),
            mix_weights=wide.assign(**{f"pre{j}": weight for j, weight in enumerate(self.mix_weights)}),
            store_mixed=wide.write(self.mixed[token, column], mix) if self.mix_weights else "",
            store_product=result.write(product, "product"),
            store_squares=result.write(squares, "tl.sum(squares, 1, keep_dims=True)"),
        )

    def _loads(
        self, planner: Planner, tile: tiles.ProductTile, wide: Tile
    ) -> tuple[list[str], dict[str, Descriptor]]:
        """The statements that load a step's inputs, and the descriptors that they name.

        A step takes little of each row. TMA is quicker, since it fetches the rest of the cache line for the next split.
        """
        token, column, size = self.operands.token, self.operands.column, (tile.tokens, tile.depth)
        old, stream = self.post.inputs[0], self.operands.stream
        corner = [Axis("first_token", token.size), Axis("start", column.size)]
        loads, descriptors = [], {}
        for name, element in self.post.wide(token, column).items():
            is_stream, has_tma = element.tensor == old, planner.device.capability >= 90
            whole = old[token, stream, column] if is_stream else element
            matrices = Matrices.of(planner, whole, [token], [column])
            if matrices and has_tma and element.tensor in planner.aligned:
                blocks, at = f"{element.tensor.name}_blocks", {stream: element.indices[1]}
                descriptors[blocks] = matrices.descriptor(size)
                loads.append(f"{name} = {matrices.load(blocks, size, corner, at)}.to(tl.float32)")
            else:
                loads.append(load_as_floats(wide, {name: element}))
        return loads, descriptors


def _joined(blocks: Sequence[str]) -> str:
    """Code that stacks a power of two of blocks, in order, along new last dimensions."""
    return f"tl.join({_joined(blocks[::2])}, {_joined(blocks[1::2])})" if blocks[1:] else blocks[0]
