"""Tiles of the mHC kernels, for four bfloat16 streams. `python -m tools.tune "mhc/*"` writes `tiles.json`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fusion_backend.codegen.tuning import Tuned


@dataclass(frozen=True)
class ProductTile:
    """How the tensor cores take the product, for token counts up to `most_tokens`."""

    most_tokens: int | None
    tokens: int
    depth: int  # elements of a token's residual per dot
    num_warps: int
    num_stages: int
    programs_per_multiprocessor: int  # the sum is split until there are this many
    most_splits: int = 64
    presplit: bool = False  # whether a launch of its own cuts the weight into bfloat16 pieces
    least_splits: int = 1  # of `post_product.py`, whose splits move neighbouring columns


@dataclass(frozen=True)
class RowsTile:
    """For so few tokens that plain multiplies are quicker: a program has one token and some of the weight's rows."""

    most_tokens: int
    rows: int
    depth: int
    num_warps: int
    most_splits: int


@dataclass(frozen=True)
class RowTile:
    """For kernels in which a program has some of one token's columns."""

    elements: int  # of the residual, per step
    num_warps: int


@dataclass(frozen=True)
class FinishTile(RowTile):
    gate_tokens: int  # per program


@dataclass(frozen=True)
class GradientTile:
    tokens: int
    columns: int
    num_warps: int
    num_stages: int


_TABLE = Path(__file__).with_name("tiles.json")

PRODUCT: tuple[Tuned[Any], ...] = (
    Tuned(_TABLE, "product_4", RowsTile),
    Tuned(_TABLE, "product_16", ProductTile),
    Tuned(_TABLE, "product_512", ProductTile),
    Tuned(_TABLE, "product_2048", ProductTile),
    Tuned(_TABLE, "product", ProductTile),
)
POST_PRODUCT: tuple[Tuned[Any], ...] = (  # The product's kernel also takes the post step before it.
    Tuned(_TABLE, "post_product_4", RowsTile),
    Tuned(_TABLE, "post_product_64", ProductTile),
)
# After a post step these replace `PRODUCT`, where they can: see `post_product.py`.
LONG_POST_PRODUCT = Tuned(_TABLE, "post_product_512", ProductTile), Tuned(_TABLE, "post_product", ProductTile)
SHORT_FINISH = Tuned(_TABLE, "finish_512", FinishTile)
FINISH = Tuned(_TABLE, "finish", FinishTile)
POST = Tuned(_TABLE, "post", RowTile)
POST_GRADIENT = Tuned(_TABLE, "post_gradient", RowTile)
MIX_GRADIENT = Tuned(_TABLE, "mix_gradient", RowTile)
GRADIENT = Tuned(_TABLE, "gradient", GradientTile)
ONE_PASS, ONE_PASS_GRADIENT = Tuned(_TABLE, "one_pass", RowTile), Tuned(_TABLE, "one_pass_gradient", RowTile)

ONE_PASS_ROWS = 2  # of the weight, at most
ONE_PASS_SHARES = 792  # programs of the backward kernel: whole waves of two or three to a multiprocessor
SHORT = 512  # tokens: up to here the sum has many splits, and `SHORT_FINISH` adds them
ROOMY = 200 * 1024  # bytes of shared memory; with less, `LONG_POST_PRODUCT` takes small tiles
POST_ELEMENTS = 1024  # of each stream, that a post step inside the product's kernel has in registers
GATE_TOKENS = 8  # per program of four warps, at most
GRADIENT_SPLITS, GRADIENT_RUN = 8, 512  # the most splits of the tokens, and the fewest tokens in one
GRADIENT_WAVE = 264  # programs that fill the GPU
GRADIENT_SPLIT_COST = 0.015  # the share of the time that a split adds

# These fix the order of summation under batch invariance, for every token count.
INVARIANT_PRODUCT = ProductTile(None, 64, 64, 4, 4, 0, most_splits=16)
INVARIANT_FINISH = FinishTile(8192, 4, GATE_TOKENS)
