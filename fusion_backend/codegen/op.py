"""Template ops: PyTorch custom ops whose kernels come from a plan."""

from __future__ import annotations

import abc
import contextlib
import contextvars
import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import sympy
import torch

from fusion_backend._torch import asserts, eager
from fusion_backend.codegen import keys, runtime
from fusion_backend.codegen.device import Device, describe, is_previewing
from fusion_backend.codegen.layout import Layouts, abstract, bind, is_aligned
from fusion_backend.codegen.plan import Buffer, Launch, Planner, check_name
from fusion_backend.ir.evaluate import compute
from fusion_backend.ir.index import Expr
from fusion_backend.scoped import setting

PlanObserver = Callable[["TemplateOp", Sequence[Launch]], None]
plan_observer: contextvars.ContextVar[PlanObserver | None]
plan_observer = contextvars.ContextVar("plan_observer", default=None)
# Sees the prepared call, the inputs and the outputs of each op that has run eagerly.
run_observer: contextvars.ContextVar[Callable[..., None] | None]
run_observer = contextvars.ContextVar("run_observer", default=None)

CUSTOM_OPS: dict[str, Any] = {}
# The custom ops of exported programs, each with the function that it calls.
WRAPPED: dict[Any, Callable[..., Any]] = {}
# By format: from the key of an earlier release's built-in op to an op that does its work, or else to None.
MIGRATIONS: dict[str, Callable[[str], TemplateOp | None]] = {}
_BY_KEY: dict[str, TemplateOp] = {}


class TemplateOp(abc.ABC):
    """One computation, with everything fixed but its tensors' data, strides and symbolic sizes.

    Subclass it as a frozen dataclass, with `name="..."` among the class arguments. That defines the
    custom op `fusion::<name>`, its Inductor lowering and its gradient. An instance is called with its
    input tensors and returns a list of new tensors. `keys.py` says which types of field can be exported;
    any other needs a stable `repr`.
    """

    name: ClassVar[str]
    # Whether the PyTorch op that it stands for saves its result too, so that no caller may overwrite that.
    saves_as_eager_does: ClassVar[bool] = False
    has_plan: ClassVar[bool] = True  # If not, `run` calls other ops.

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is not None:
            check_name(name)
            cls.name = name
            define(name)

    @property
    @abc.abstractmethod
    def inputs(self) -> Sequence[Buffer]:
        """Each symbol in these shapes is, by itself, the size of some dimension, or is in `sizes`."""

    @property
    @abc.abstractmethod
    def outputs(self) -> Sequence[Buffer]:
        """Contiguous tensors, which the kernels write in full."""

    @property
    def sizes(self) -> Sequence[Expr]:
        """Symbols that the caller passes as `sizes`, because no input's shape gives them."""
        return ()

    @property
    def updated(self) -> Sequence[Buffer]:
        """The last of the `inputs`, if the kernels write to those. A graph calls such an op as `UPDATING`."""
        return ()

    @abc.abstractmethod
    def plan(self, planner: Planner) -> None:
        """Adds the op's launches to `planner`. Depends on nothing but `self` and `planner`."""

    def reference(self, *tensors: torch.Tensor) -> Sequence[torch.Tensor]:
        """The same function in plain PyTorch. The default `backward` differentiates it."""
        raise NotImplementedError(f"{self.name} has no gradient: give it a `reference` or a `backward`")

    def backward(
        self, tensors: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], grads: Sequence[torch.Tensor],
        needed: Sequence[bool],
    ) -> Sequence[torch.Tensor | None]:  # fmt: skip
        """The gradient of each input that `needed` marks. Autocast is off."""
        return recomputed_gradients(self.reference, tensors, grads, needed)

    def saved(self, outputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """The outputs that `backward` receives."""
        return ()

    def as_batch_invariant(self) -> TemplateOp | None:
        """This op with an order of summation that ignores the batch: `self`, if it has one. None if it cannot."""
        return None

    def accumulating(self, output: int) -> TemplateOp | None:
        """This op with one more input, which it adds to that output as it writes it. None if it cannot."""
        return None

    def overwriting(self, output: int, tensors: Sequence[torch.Tensor]) -> tuple[TemplateOp, int] | None:
        """A variant that writes that output over one of `tensors`, and that tensor's number. None if it cannot."""
        return None

    @functools.cached_property
    def key(self) -> str:
        """Stands for this op in a graph, and so in every cache that PyTorch keys by the graph.

        It holds the fields, and hashes our source and the source and templates beside a subclass from elsewhere.
        """
        key = keys.encode(self)
        _BY_KEY.setdefault(key, self)
        return key

    def __call__(self, *tensors: Any, sizes: Sequence[Any] = ()) -> Any:
        if eager.is_plain_call(tensors):
            return self.run(tensors, sizes)
        return CUSTOM_OPS[self.name](list(tensors), list(sizes), self.key)

    def launches(
        self, layouts: Layouts, device: Device, aligned: frozenset[Buffer] = frozenset()
    ) -> tuple[Launch, ...]:
        """The plan for inputs laid out as `layouts`."""
        return _launches(self.key, layouts, device, aligned)

    def run(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int] = ()) -> list[torch.Tensor]:
        """Launches the kernels now: on a GPU, or in the interpreter for CPU tensors."""
        if is_previewing():
            return [output.contiguous() for output in self.reference(*tensors)]
        device, geometry = tensors[0].device, tuple([(t.shape, t.stride()) for t in tensors])
        starts = tuple([t.data_ptr() % 16 for t in tensors])
        prepared = _prepared(self.key, geometry, starts, tuple(sizes), device, describe(device))
        outputs = prepared(tensors)
        if observer := run_observer.get():
            observer(prepared, tensors, outputs)
        return outputs

    def run_fake(self, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> list[torch.Tensor]:
        """Allocates the outputs for fake tensors."""
        if (observer := plan_observer.get()) is not None:
            # Sizes that the op takes as static stay symbols in these tensors until the match is guarded.
            pairs = (
                pair
                for b, t in zip(self.inputs, tensors, strict=True)
                for pair in zip(t.shape, b.shape, strict=False)
            )
            fixed = {eager.as_expr(theirs): ours for theirs, ours in pairs if ours.is_Integer}
            fixed = {size: value for size, value in fixed.items() if size.is_Symbol}
            geometry: list[Any] = [
                [[eager.as_expr(n).xreplace(fixed) for n in own] for own in (t.shape, t.stride())]
                for t in tensors
            ]
            starts = [eager.hint(t.storage_offset() * t.element_size()) for t in tensors]
            observer(self, specialise(self, geometry, sizes, describe(tensors[0].device), starts)[0])
        symbols = dict(zip(self.sizes, sizes, strict=True))
        for buffer, tensor in zip(self.inputs, tensors, strict=True):
            symbols |= {
                s: n for s, n in zip(buffer.shape, tensor.shape, strict=True) if isinstance(s, sympy.Symbol)
            }
        return [
            tensors[0].new_empty([compute(size, symbols.__getitem__) for size in out.shape], dtype=out.dtype)
            for out in self.outputs
        ]


def recomputed_gradients(
    function: Callable[..., Sequence[torch.Tensor]],
    tensors: Sequence[torch.Tensor],
    grads: Sequence[torch.Tensor],
    needed: Sequence[bool],
) -> list[torch.Tensor | None]:
    """Runs `function` again and differentiates it. Under `create_graph` the result is differentiable too."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        leaves = [
            t.view_as(t) if again and need and t.requires_grad else t.detach().requires_grad_(need)
            for t, need in zip(tensors, needed, strict=True)
        ]
        pairs = [(y, g) for y, g in zip(function(*leaves), grads, strict=True) if y.requires_grad]
        if not pairs:
            return [None] * len(tensors)
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        results, seeds = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(results, wanted, seeds, create_graph=again, allow_unused=True))
    return [next(found) if need else None for need in needed]


def observing_plans(observer: PlanObserver) -> contextlib.AbstractContextManager[None]:
    """Inside, an op that is called on fake tensors makes its plan and shows it to `observer`."""
    return setting(plan_observer, observer)


def lookup(key: str) -> TemplateOp:
    """The op that a graph names. The graph may come from another process, through a cache or an export."""
    if key not in _BY_KEY:
        try:
            _BY_KEY[key] = _read(key)
        except ValueError as error:
            raise ValueError(f"the graph has a fusion op that cannot be loaded: {error}.") from error
    return _BY_KEY[key]


def _read(key: str) -> TemplateOp:
    migrate = MIGRATIONS.get(key.partition(".")[0])
    op: object = migrate and migrate(key)
    if op is None:
        renewed = keys.renewed(key)
        op = _BY_KEY.get(renewed) or keys.decode(renewed)
    if not isinstance(op, TemplateOp):
        raise ValueError("its key is not that of an op")
    return op


def wrapped_function(target: Any, args: Sequence[Any]) -> Callable[..., Any] | None:
    """For a call in an exported program: the function of the same arguments that calls today's template ops."""
    is_old = target in CUSTOM_OPS.values() and args[2].partition(".")[0] in MIGRATIONS
    if is_old and not (op := lookup(args[2])).has_plan:
        return lambda tensors, sizes, key: op.run(tensors, sizes)
    return WRAPPED.get(target)


@functools.lru_cache(maxsize=1024)
def _launches(key: str, layouts: Layouts, device: Device, aligned: frozenset[Buffer]) -> tuple[Launch, ...]:
    op = lookup(key)
    strides = {buffer.name: layout for buffer, layout in zip(op.inputs, layouts, strict=True)}
    planner = Planner([*op.inputs, *op.outputs], strides, device, aligned)
    planner.declare(*op.sizes)
    op.plan(planner)
    return tuple(planner.launches)


def specialise(
    op: TemplateOp,
    geometry: Sequence[tuple[Sequence[Any], Sequence[Any]]],
    sizes: Sequence[Any],
    device: Device,
    starts: Sequence[Any] = (),
) -> tuple[tuple[Launch, ...], dict[Expr, Any]]:
    """The plan for inputs of these (shape, strides), and the values of its symbols.

    `starts` has each input's distance in bytes from a multiple of 16, or None where that is unknown.
    """
    layouts = tuple(abstract(buffer, *pair) for buffer, pair in zip(op.inputs, geometry, strict=True))
    symbols = bind(op.inputs, layouts, geometry) | dict(zip(op.sizes, sizes, strict=True))
    inputs = zip(op.inputs, starts, geometry, layouts, strict=False)
    aligned = frozenset(b for b, start, (_, strides), ours in inputs if is_aligned(b, start, strides, ours))
    return op.launches(layouts, device, aligned), symbols


@functools.lru_cache(maxsize=4096)
def _prepared(
    key: str,
    geometry: Any,
    starts: tuple[int, ...],
    sizes: tuple[int, ...],
    device: torch.device,
    gpu: Device,
) -> runtime.PreparedCall:
    op = lookup(key)
    return runtime.PreparedCall(op.inputs, op.outputs, *specialise(op, geometry, sizes, gpu, starts), device)


def define(name: str) -> None:
    """Defines the custom op `fusion::<name>`, unless it exists."""
    if name not in CUSTOM_OPS:
        CUSTOM_OPS[name] = _defined(name)


def _defined(name: str) -> Any:
    def run(tensors: list[torch.Tensor], sizes: list[int], key: str) -> list[torch.Tensor]:
        return lookup(key).run(tensors, sizes)

    def fake(tensors: list[torch.Tensor], sizes: list[int], key: str) -> list[torch.Tensor]:
        return lookup(key).run_fake(tensors, sizes)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: list[torch.Tensor]) -> None:
        tensors, ctx.sizes, ctx.key = inputs
        op = lookup(ctx.key)
        ctx.save_for_backward(*tensors, *op.saved(output))
        if eager.is_fake(tensors[0]) and type(op).backward is not TemplateOp.backward:
            # A cached backward graph is not traced again. Its ops are made now, so that they are planned and listed.
            with eager.without_autocast(tensors[0].device):
                op.backward(tensors, op.saved(output), output, [t.requires_grad for t in tensors])

    def backward(ctx: Any, grads: list[torch.Tensor]) -> tuple[Any, ...]:
        needed, saved = ctx.needs_input_grad[0], ctx.saved_tensors
        with eager.without_autocast(saved[0].device):
            found = lookup(ctx.key).backward(saved[: len(needed)], saved[len(needed) :], grads, needed)
        return list(found), None if ctx.sizes else [], None

    schema = "(Tensor[] tensors, SymInt[] sizes, str key) -> Tensor[]"
    op = torch.library.custom_op(f"fusion::{name}", run, mutates_args=(), schema=schema)
    op.register_fake(fake)
    op.register_autograd(backward, setup_context=setup_context)
    return getattr(torch.ops.fusion, name).default


@torch.library.custom_op("fusion::_sole_result", mutates_args=())
def _sole_result(tensors: list[torch.Tensor], sizes: list[int], key: str) -> torch.Tensor:
    """Any op that has one output. Inductor's C++ wrapper takes a list of one tensor for the tensor."""
    return lookup(key)(*tensors, sizes=sizes)[0]


_sole_result.register_fake(lambda tensors, sizes, key: lookup(key)(*tensors, sizes=sizes)[0])
SOLE_RESULT = torch.ops.fusion._sole_result.default


@torch.library.custom_op("fusion::_unchecked", mutates_args=())
def _unchecked(tensors: list[torch.Tensor], sizes: list[int], key: str) -> list[torch.Tensor]:
    """Any op, without its asserts. The options that a graph was compiled with no longer hold when it runs."""
    with asserts.disabled():
        return lookup(key)(*tensors, sizes=sizes)


_unchecked.register_fake(lambda tensors, sizes, key: lookup(key)(*tensors, sizes=sizes))
UNCHECKED = torch.ops.fusion._unchecked.default


@torch.library.custom_op("fusion::_updating", mutates_args=["targets"])
def _updating(tensors: list[torch.Tensor], sizes: list[int], key: str, targets: list[torch.Tensor]) -> None:
    """Any op that has `updated` inputs. `targets` has those, then room for the outputs: it can return no list."""
    count = len((op := lookup(key)).updated)
    for target, result in zip(targets[count:], op.run([*tensors, *targets[:count]], sizes), strict=True):
        target.copy_(result)


@_updating.register_fake
def _(tensors: list[torch.Tensor], sizes: list[int], key: str, targets: list[torch.Tensor]) -> None:
    op = lookup(key)
    op.run_fake([*tensors, *targets[: len(op.updated)]], sizes)


UPDATING = torch.ops.fusion._updating.default
