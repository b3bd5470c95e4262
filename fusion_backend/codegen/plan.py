"""A plan: the kernels of one op, with their grids and arguments.

Sizes in a plan may be symbols, so that one plan serves every token count. The Inductor lowering,
the eager op and the snapshots all use the same plan.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import keyword
import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2
import sympy
import torch

from fusion_backend.codegen import formatting, printer
from fusion_backend.codegen.device import Device
from fusion_backend.codegen.grid import Grid
from fusion_backend.ir import index as ix
from fusion_backend.ir import term as tm
from fusion_backend.ir.index import Expr

Strides = tuple[Expr, ...]

# A template may import macros from these folders, as "float32.jinja" or "family/file.jinja".
_MACROS = Path(__file__).parent, Path(__file__).parents[1] / "lowerings"
_OVERLAP = re.compile(
    r'^ *tl\.(extra\.cuda\.gdc_\w+\(\)|inline_asm_elementwise\("prefetch\.).*\n', re.MULTILINE
)
_LOOP = re.compile(r" in (?:tl\.)?range\((.*?)(?:, disable_licm=True)?\):")
_FLOAT32_CALL = re.compile(r"\b(cut_float32|fast_dot|rough_dot|safe_dot|mended|all_finite)\(")


@dataclass(frozen=True)
class Buffer:
    """A tensor that kernels take. Indexing it gives the term that reads an element."""

    name: str
    shape: tuple[Expr, ...]
    dtype: torch.dtype

    def __post_init__(self) -> None:
        check_name(self.name)
        object.__setattr__(self, "shape", tuple(map(sympy.sympify, self.shape)))

    def __getitem__(self, indices: Any) -> tm.Term:
        return tm.read(self, indices if isinstance(indices, tuple) else (indices,))


@dataclass(frozen=True)
class Reinterpreted(Buffer):
    """The bytes of the buffer of this name, as another dtype."""

    strides: Strides


@dataclass(frozen=True)
class Descriptor:
    """A view of a buffer that a kernel loads and stores in blocks, which TMA moves.

    The last stride is 1. The other strides and the buffer's address are multiples of 16 bytes.
    Past the view's shape, loads give zeros and stores do nothing.
    """

    buffer: Buffer
    shape: tuple[Expr, ...]
    strides: Strides
    block: tuple[int, ...]


@dataclass(frozen=True)
class Kernel:
    """A generated kernel. `source` is a Python module that defines `name`."""

    name: str
    source: str
    num_warps: int = 4
    num_stages: int = 1

    @property
    def starts_early(self) -> bool:
        """Whether it may start while the kernel before it still runs: programmatic dependent launch.

        Every program must then call `gdc_wait` before it touches what that kernel may touch, and before it ends.
        """
        return "gdc_wait()" in self.source

    @functools.cached_property
    def asserts(self) -> bool:
        """Whether it has a device-side assert, which Triton compiles only when it is told to."""
        return "device_assert(" in self.source

    @functools.cached_property
    def serial(self) -> Kernel:
        """This kernel without the lines that let it overlap its neighbours, and without its prefetches."""
        return dataclasses.replace(self, source=_OVERLAP.sub("", self.source))

    @functools.cached_property
    def analysable(self) -> Kernel:
        """A stand-in with no impure assembly, for which Inductor would take every argument to be written."""
        return dataclasses.replace(self, source=self.serial.source.replace("is_pure=False", "is_pure=True"))


@dataclass(frozen=True)
class Launch:
    """A kernel call. A grid of no programs launches nothing."""

    kernel: Kernel
    grid: tuple[Expr, ...]
    arguments: tuple[tuple[str, Buffer | Descriptor | Expr], ...]

    @property
    def descriptors(self) -> dict[str, Descriptor]:
        return {name: argument for name, argument in self.arguments if isinstance(argument, Descriptor)}


def check_name(name: str) -> None:
    """Names become source code, so only plain identifiers pass."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()) or keyword.iskeyword(name):
        raise ValueError(
            f"{name!r} cannot name part of a kernel: use an ASCII identifier that is not a keyword"
        )


class Planner:
    """Collects the launches of one op, for one device and one layout of its inputs."""

    def __init__(
        self,
        buffers: Sequence[Buffer],
        strides: Mapping[str, Strides],
        device: Device,
        aligned: frozenset[Buffer] = frozenset(),
    ) -> None:
        self.device = device
        self.aligned = aligned  # the inputs whose contiguous runs all begin at multiples of 16 bytes
        self.launches: list[Launch] = []
        self.index_checks = ""  # Every template gets this statement: see `sweep.py`.
        self._functions: dict[str, str] = {}  # the source of those that kernels may call
        self._buffers = {buffer.name: buffer for buffer in buffers}
        self._strides = strides
        self._scalars: dict[Expr, Expr] = {}
        for buffer in buffers:
            if buffer.dtype == torch.float8_e4m3fn and device.capability < 89:
                raise RuntimeError(
                    f"sm_{device.capability} cannot read float8_e4m3fn; store `{buffer.name}` in another dtype"
                )
            self.declare(*buffer.shape, *self.strides(buffer))
        self._of_layouts = frozenset(self._scalars)

    def declare(self, *sizes: Expr) -> None:
        """Lets kernels name the symbols in `sizes`."""
        for size in sizes:
            for symbol in sorted(sympy.sympify(size).free_symbols, key=str):
                self._scalars.setdefault(symbol, symbol)

    @property
    def unbounded(self) -> set[Expr]:
        """The caller's integers that are no buffer's size or stride. Each may be any int64."""
        return {symbol for symbol, value in self._scalars.items() if symbol == value} - self._of_layouts

    def strides(self, buffer: Buffer) -> Strides:
        """An input's strides are the caller's. Outputs and workspaces are contiguous."""
        if isinstance(buffer, Reinterpreted):
            return buffer.strides
        return self._strides.get(buffer.name) or ix.dense_strides(buffer.shape)

    def reinterpreted(self, buffer: Buffer, dtype: torch.dtype) -> Buffer | None:
        """As `Tensor.view(dtype)` for a dtype that is no narrower; None unless the layout allows that."""
        count, strides = dtype.itemsize // buffer.dtype.itemsize, self.strides(buffer)
        if buffer not in self.aligned or strides[-1:] != (1,):
            return None
        *outer, last = (ix.exact_quotient(n, count) for n in (*strides[:-1], buffer.shape[-1]))
        if last is None or None in outer:
            return None
        return Reinterpreted(buffer.name, (*buffer.shape[:-1], last), dtype, (*outer, strides[-1]))

    def scalar(self, name: str, value: Expr) -> Expr:
        """`value` if it is static; else a kernel argument `name` that the host computes per call."""
        if ix.is_static(value):
            return sympy.sympify(value)
        check_name(name)
        symbol = ix.size_symbol(name)
        self._scalars[symbol] = self._on_host(value)
        return symbol

    def workspace(self, name: str, shape: Sequence[Expr], dtype: torch.dtype) -> Buffer:
        """Uninitialised memory that lives for one call."""
        self._buffers[name] = Buffer(name, tuple(shape), dtype)
        return self._buffers[name]

    def define(self, name: str, parameters: Sequence[str], body: str) -> None:
        """A Triton function. It is added to the module of each kernel that calls it."""
        self._functions[name] = _function(name, parameters, [], formatting.tidied(body))

    def arguments(
        self, body: str, descriptors: Mapping[str, Descriptor] | None = None
    ) -> list[tuple[str, Buffer | Descriptor | Expr]]:
        """The descriptors, buffers and scalars that the code `body` mentions, by name."""
        words = set(re.findall(r"(?<![.\w])[A-Za-z_]\w*(?!\w*=[^=])", re.sub(r"#.*", "", body)))
        memory: dict[str, Buffer | Descriptor] = {**(descriptors or {}), **self._buffers}
        arguments = [(word, self._sized(argument)) for word, argument in memory.items() if word in words]
        return arguments + [
            (symbol.name, value) for symbol, value in self._scalars.items() if symbol.name in words
        ]

    def launch(
        self,
        template: Path,
        grid: Grid | Sequence[Expr],
        *,
        num_warps: int = 4,
        num_stages: int = 1,
        varying: Sequence[Expr] = (),
        descriptors: Mapping[str, Descriptor] | None = None,
        **context: Any,
    ) -> None:
        """Renders `template`, the body of a kernel, and appends its launch.

        The kernel is named after the file, unless `context` has a `name`. Its parameters are the
        buffers, descriptors and scalars that the body mentions. Its first line is a comment that says what it computes.
        The template gets a `Grid` as `grid`, to decode its program's number with.
        Triton compiles again when a scalar becomes 1 or a multiple of 16, unless it is in `varying`.
        Lines that call `tl.extra.cuda.gdc_wait` or `gdc_launch_dependents` are dropped for GPUs before sm_90.
        """
        name = context.get("name", template.name.split(".")[0])
        check_name(name)
        if isinstance(grid, Grid):
            context["grid"], grid = grid, [grid.size]
        rendered = _templates(template.parent).get_template(template.name)
        body = formatting.tidied(rendered.render({"index_checks": self.index_checks} | context).strip())
        arguments = self.arguments(body, descriptors)
        if not any(isinstance(argument, Buffer | Descriptor) for _, argument in arguments):
            # Such as a check of positions against a size. Inductor launches no kernel without a tensor.
            arguments = [*self.arguments(next(iter(self._buffers))), *arguments]
        changing = [word for word, _ in arguments if word in map(str, varying)]
        source = _module(name, [word for word, _ in arguments], changing, body, self._called(body))
        kernel = Kernel(name, source, num_warps, num_stages)
        kernel = kernel if self.device.capability >= 90 else kernel.serial
        self.launches.append(Launch(kernel, tuple(map(self._on_host, grid)), tuple(arguments)))

    def _called(self, body: str) -> list[str]:
        """The source of the functions that `body` calls, directly or not."""
        sources = [body]
        for caller in sources:
            sources += [s for name, s in self._functions.items() if f"{name}(" in caller and s not in sources]
        return sources[1:]

    def _sized(self, argument: Buffer | Descriptor) -> Any:
        """`argument` with sizes that the host can work out."""
        shape = tuple(map(self._on_host, argument.shape))
        if isinstance(argument, Buffer):
            return Buffer(argument.name, shape, argument.dtype)
        strides = tuple(map(self._on_host, argument.strides))
        return Descriptor(self._sized(argument.buffer), shape, strides, argument.block)

    def _on_host(self, expr: Expr) -> Expr:
        return sympy.sympify(expr).xreplace(self._scalars)


@functools.cache
def _templates(folder: Path) -> jinja2.Environment:
    def show(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return printer.TRITON_TYPES[value]
        return printer.expression(value) if isinstance(value, sympy.Expr) else value

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([folder, *_MACROS]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=show,
    )
    environment.filters["unpipelined"] = functools.partial(
        _LOOP.sub, r" in tl.range(\1, num_stages=1, disable_licm=True):"
    )
    return environment


def _module(
    name: str, parameters: Sequence[str], varying: Sequence[str], body: str, functions: Sequence[str]
) -> str:
    summary, _, body = body.partition("\n") if body.startswith("#") else ("", "", body)
    code = "\n\n".join([_function(name, parameters, varying, body), *functions])
    imports = ["import triton", "import triton.language as tl"]
    if "libdevice." in code:
        imports.append("from triton.language.extra import libdevice")
    if called := sorted(set(_FLOAT32_CALL.findall(body))):
        imports.append(f"from fusion_backend.codegen.float32 import {', '.join(called)}")
    head = "\n".join([summary, *imports]).lstrip()
    return f"{head}\n\n\n{code}"


def _function(name: str, parameters: Sequence[str], varying: Sequence[str], body: str) -> str:
    jit = f"@triton.jit(do_not_specialize={json.dumps(varying)})" if varying else "@triton.jit"
    return f"{jit}\ndef {name}({', '.join(parameters)}):\n{textwrap.indent(body, '    ')}\n"
