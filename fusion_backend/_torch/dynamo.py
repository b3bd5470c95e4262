"""Reads Dynamo's graphs, and manages its caches."""

from __future__ import annotations

import contextlib
import functools
import logging
import operator
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import fx
from torch._decomp import decomposition_table
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.nn import attention
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._sympy.functions import FloorDiv

from fusion_backend._torch import eager

leaves = pytree.tree_leaves
set_grad_enabled = torch._C._set_grad_enabled
without_modes = _disable_current_modes

PURE_CUSTOM_OPS: set[str] = set()  # A user vouches for one by calling it in a pattern.

# Higher-order ops whose bodies are ordinary code, and whether gradients flow in there.
_BODIES = {
    "tag_activation_checkpoint": True,
    "invoke_subgraph": True,
    "cond": True,
    "while_loop": True,
    "wrap": True,
    "autograd_function_apply": False,
}
_SWITCHES = {
    "_set_grad_enabled", "_enter_inference_mode", "_exit_inference_mode", "_enter_dual_level", "_exit_dual_level",
    "_enter_autocast", "_exit_autocast", "set_autocast_enabled", "set_autocast_dtype",
}  # fmt: skip
_SHAPE_QUERIES = {
    "size",
    "numel",
    "dim",
    "stride",
    "sym_size",
    "sym_numel",
    "sym_stride",
    "shape",
    "storage_offset",
}


@dataclass(frozen=True)
class Modes:
    """The switches that change what a node computes."""

    grad: bool
    autocast: tuple[tuple[str, torch.dtype | None], ...]
    tangents: bool = False  # forward-mode differentiation is under way
    limits_sdpa: bool = False  # one of SDPA's kernels is switched off, as by `sdpa_kernel`

    @staticmethod
    def current() -> Modes:
        kinds = ("cpu", "cuda")
        autocast = tuple(
            (k, torch.get_autocast_dtype(k) if torch.is_autocast_enabled(k) else None) for k in kinds
        )
        limits_sdpa = _limits_sdpa(backend.name for backend in attention._cur_sdpa_kernel_backends())
        return Modes(torch.is_grad_enabled(), autocast, eager.in_forward_mode(), limits_sdpa)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for kind, dtype in self.autocast:
                stack.enter_context(eager.autocast_state(kind, dtype))
            yield


def _limits_sdpa(enabled: Iterable[str]) -> bool:
    return not {"CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "MATH"}.issubset(enabled)


def modes_by_node(graph: fx.Graph, modes: Modes) -> dict[fx.Node, Modes]:
    """The modes in force just before each node."""
    found: dict[fx.Node, Modes] = {}
    undo: dict[Any, contextlib.ExitStack] = {}
    levels = int(modes.tangents)
    # Autocast has defaults and refusals of its own, so its switches are really thrown.
    with modes.entered(), contextlib.ExitStack() as open_blocks:
        for node in graph.nodes:
            found[node] = modes
            args: Any = node.args
            if (
                node.target is attention._sdpa_kernel
            ):  # Each of the kernels that it enables is a node with a name.
                modes = replace(modes, limits_sdpa=_limits_sdpa(backend.args[0] for backend in args[0]))
            if (name := target_name(node)) not in _SWITCHES:
                continue
            if name == "_enter_autocast":
                undo[node] = open_blocks.enter_context(contextlib.ExitStack())
                undo[node].enter_context(torch.autocast(*args))
            elif name == "_exit_autocast":
                undo[args[0]].close()
            elif name in ("set_autocast_enabled", "set_autocast_dtype"):
                call_node(node, args, node.kwargs)
            elif name in ("_enter_dual_level", "_exit_dual_level"):
                levels += 1 if name == "_enter_dual_level" else -1
            elif name == "_set_grad_enabled":
                set_grad_enabled(bool(args[0]))
            else:
                set_grad_enabled(not args[0] if name == "_enter_inference_mode" else found[args[0]].grad)
            modes = replace(Modes.current(), tangents=levels > 0, limits_sdpa=modes.limits_sdpa)
    return found


def target_name(node: fx.Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    target = getattr(node.target, "overloadpacket", node.target)
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def bodies(node: fx.Node) -> list[tuple[fx.GraphModule, bool]]:
    """The subgraphs that `node` runs, each with whether gradients flow in it."""
    if not isinstance(node.target, torch._ops.HigherOrderOperator) or node.target.name() not in _BODIES:
        return []
    attributes = [
        operator.attrgetter(str(a.target))(node.graph.owning_module)
        for a in node.all_input_nodes
        if a.op == "get_attr"
    ]
    return [(body, _BODIES[node.target.name()]) for body in attributes if isinstance(body, fx.GraphModule)]


def copied(module: fx.GraphModule) -> fx.GraphModule:
    """A copy with graphs of its own, that shares the tensors."""
    graph = fx.Graph()
    twins: dict[fx.Node, fx.Node] = {}
    graph.output(graph.graph_copy(module.graph, twins)).meta.update(module.graph.output_node().meta)
    copy = fx.GraphModule(module, graph)
    for name, child in list(copy.named_children()):
        if isinstance(child, fx.GraphModule):
            setattr(copy, name, copied(child))
    copy.meta.update(module.meta)
    for old, new in [(module, copy), *twins.items()]:  # Dynamo hangs notes for AOTAutograd on both.
        vars(new).update({name: note for name, note in vars(old).items() if name not in vars(new)})
    return copy


def is_failure(error: Exception) -> bool:
    """As against the exceptions by which Inductor tells Dynamo to trace again or to skip a frame."""
    return not isinstance(error, torch._dynamo.exc.RestartAnalysis | torch._dynamo.exc.SkipFrame)


def mark_as_reader(node: fx.Node) -> None:
    """Vouches that a call which cannot be replayed writes to none of its arguments."""
    node.meta["fusion_only_reads"] = True


def is_reader(node: fx.Node) -> bool:
    return node.meta.get("fusion_only_reads", False)


def uncompiled(model: Callable[..., Any]) -> Callable[..., Any]:
    """After `module.compile()`, calling the module goes round any other compiler."""
    is_compiled = isinstance(model, torch.nn.Module) and model._compiled_call_impl is not None
    return model._call_impl if is_compiled else model  # type: ignore[attr-defined]


def is_shape_query(node: fx.Node) -> bool:
    return (node.args[1] if target_name(node) == "getattr" else target_name(node)) in _SHAPE_QUERIES


def example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def is_fake(value: Any) -> bool:
    """Whether `value` stands for an ordinary dense tensor, not a subclass or a vmapped one."""
    return (
        type(value) is FakeTensor
        and value.layout == torch.strided
        and not value.is_conj()
        and not value.is_neg()
    )


def storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def call_node(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]


def is_pytorch_call(node: fx.Node) -> bool:
    """Whether the ATen calls under `node` tell all it does. A user's function may hide a custom gradient."""
    if node.op == "call_method" or isinstance(
        node.target, torch._ops.OpOverload | torch._ops.OpOverloadPacket
    ):
        return True
    if node.op != "call_function" or isinstance(node.target, torch._ops.HigherOrderOperator):
        return False
    module = getattr(node.target, "__module__", None) or ""
    return (
        isinstance(node.target, types.MethodDescriptorType | types.WrapperDescriptorType)
        or type(node.target).__name__ in ("numpy_to_tensor_wrapper", "numpy_operator_wrapper")
        or module
        in ("torch", "_operator", "builtins", "torch.functional", "torch.nn.functional", "torch._tensor")
        or module in ("torch._C._nn", "torch._C._linalg", "torch._C._special")
    )


@contextlib.contextmanager
def faking(tensors: Collection[Any], modes: Modes) -> Iterator[None]:
    """Runs PyTorch calls on fake tensors as Dynamo did."""
    fake_mode = next(t.fake_mode for t in tensors if isinstance(t, FakeTensor))
    shapes = fake_mode.shape_env
    no_new_symbols = shapes.ignore_fresh_unbacked_symbols() if shapes else contextlib.nullcontext()
    with fake_mode, enable_python_dispatcher(), modes.entered(), no_new_symbols:
        yield


@dataclass(frozen=True)
class AtenCall:
    """One ATen call, with every argument by its name in the schema and defaults filled in."""

    name: str
    arguments: dict[str, Any]
    result: Any


@dataclass(eq=False)
class Recording:
    """What a piece of PyTorch code does, in ATen calls."""

    calls: list[AtenCall] = field(default_factory=list)
    written: list[torch.Tensor] = field(default_factory=list)
    reshaped: bool = False  # it changes a tensor's sizes or strides in place
    repeatable: bool = True  # it has no randomness and calls only ATen's ops, ours and pure custom ops
    is_decomposable: bool = (
        False  # PyTorch has a decomposition for one of its calls that is not named in `whole`
    )
    result: Any = None


def record(
    code: Callable[[], Any],
    tensors: Collection[Any],
    modes: Modes,
    whole: Collection[str],
    decomposes: bool = False,
) -> Recording:
    """Runs `code` on fake tensors. Composite ops are opened, but for those named in `whole`.

    With `decomposes`, so is any other op that PyTorch has a decomposition for.
    """
    recorder = _Recorder(whole, decomposes)
    with faking(tensors, modes), torch._C._AutoDispatchBelowAutograd(), recorder:
        recorder.recording.result = code()
    return recorder.recording


class _Recorder(TorchDispatchMode):
    def __init__(self, whole: Collection[str], decomposes: bool) -> None:
        super().__init__()
        self.whole, self.decomposes = whole, decomposes
        self.recording = Recording()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        if func.namespace == "prim" or name in _SHAPE_QUERIES:
            return func(*args, **kwargs)
        if name == "detach_":  # `torch.tensor` ends with one. The user's own is never replayed.
            return args[0]
        if func.namespace == "aten" and name not in self.whole and func._can_decompose():
            with self:
                return func.decompose(*args, **kwargs)
        is_decomposable = name not in self.whole and func in decomposition_table
        if is_decomposable and self.decomposes:
            with self:
                return decomposition_table[func](*args, **kwargs)
        self.recording.is_decomposable |= is_decomposable
        schema = func._schema
        arguments = {
            a.name: args[at] if at < len(args) else kwargs.get(a.name, a.default_value)
            for at, a in enumerate(schema.arguments)
        }
        written = [
            t for a in schema.arguments if a.is_write for t in leaves(arguments[a.name]) if t is not None
        ]
        self.recording.written += written
        self.recording.reshaped |= torch.Tag.inplace_view in func.tags
        self.recording.repeatable &= (
            func.namespace in ("aten", "fusion") or str(func) in PURE_CUSTOM_OPS
        ) and (torch.Tag.nondeterministic_seeded not in func.tags or arguments.get("dropout_p") == 0)
        # A write is not repeated: it would change Dynamo's own example of the tensor.
        in_place = len(schema.returns) == 1 and schema.returns[0].alias_info is not None and written
        result = written[0] if in_place else func(*args, **kwargs)
        self.recording.calls.append(
            AtenCall(name if func.namespace == "aten" else str(func), arguments, result)
        )
        return result


@contextlib.contextmanager
def without_guards(fake: Any) -> Iterator[None]:
    """For trying something on fake tensors that the graph will not rely on. A failure is raised, but not logged."""
    shapes, thread = fake.fake_mode.shape_env, threading.get_ident()

    def is_anothers(record: logging.LogRecord) -> bool:
        return record.thread != thread

    log = logging.getLogger(FakeTensor.__module__)
    log.addFilter(is_anothers)
    try:
        with shapes.suppress_guards() if shapes else contextlib.nullcontext():
            yield
    finally:
        log.removeFilter(is_anothers)


def as_fakes(make: Callable[[], Any]) -> Any:
    """What `make` returns, with fake tensors: it needs neither memory nor the device that it names."""
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        return pytree.tree_map_only(
            torch.Tensor, lambda t: t if isinstance(t, FakeTensor) else mode.from_tensor(t), make()
        )


def distinct(fake: Any, view: Callable[[Any], Any] = lambda tensor: tensor) -> torch.Tensor:
    """Another tensor object for the same fake data, or for a view of it."""
    with faking([fake], Modes(False, ())):
        return view(fake.detach()).detach().requires_grad_(fake.requires_grad)


def vouch_for_custom_ops(recording: Recording) -> None:
    """Its custom ops count as pure from now on, but for those that write, return nothing or communicate."""
    for call in recording.calls if not recording.written else ():
        if "." in call.name and "c10d" not in call.name and any(map(is_fake, leaves(call.result))):
            PURE_CUSTOM_OPS.add(call.name)


def literal(tensor: torch.Tensor) -> Any:
    """The number in a real tensor of one element, whatever modes are on."""
    with _disable_current_modes():
        return tensor.item()


def folded(fake: Any) -> Any:
    """The number in a fake tensor of one element that was computed from literals alone; else None."""
    return None if fake.constant is None else literal(fake.constant)


@functools.cache
def clamp_gradient_at_limit(limit_is_tensor: bool) -> float:
    """The share of the gradient that `clamp` gives an input equal to its limit. It differs by version."""
    with _disable_current_modes(), torch.inference_mode(False), torch.enable_grad():
        x = torch.zeros(1, requires_grad=True, device="cpu")
        y = x.clamp(min=x.detach()) if limit_is_tensor else x.clamp(min=0)
        return torch.autograd.grad(y, x)[0].item()


def guard_value(number: Any) -> None:
    """Makes Dynamo recompile when a symbolic number takes another value."""
    torch.fx.experimental.symbolic_shapes.guard_scalar(number)


def is_declared(size: Any, ranged: bool = False) -> bool:
    """Whether the user marked a symbol of `size` as dynamic, so that fixing it is an error.

    If `ranged`, whether they gave it a range. Any guard on it is then an error.
    """
    if not isinstance(size, torch.SymInt):
        return False
    kinds = torch.fx.experimental.symbolic_shapes
    return any(
        kinds.free_symbols(tracked.fake.shape[dim]) & kinds.free_symbols(size)
        for tracked in size.node.shape_env.tracked_fakes or ()
        for dim, mark in enumerate(getattr(tracked.symbolic_context, "constraint_sizes", None) or ())
        if mark and not mark.warn_only and (not ranged or isinstance(mark, kinds.StrictMinMaxConstraint))
    )


def is_at_most(size: Any, limit: int) -> bool:
    """Guards the answer. For a size with a declared range, it is whether all of that range is."""
    if is_declared(size, ranged=True):
        return torch.fx.experimental.symbolic_shapes.statically_known_true(size <= limit)
    return bool(size <= limit)


def symbol_as_size(symbol: Any, beside: torch.SymInt) -> tuple[Any, int | None]:
    """A symbol of the same graph as `beside`, as a SymInt, and its value when traced."""
    shapes = beside.node.shape_env
    value = shapes.backed_var_to_val.get(symbol)
    value = None if value is None else int(value)
    return shapes.create_symintnode(symbol, hint=value), value


def unfolded(size: Any) -> tuple[Any, int] | None:
    """For a size `s // n` that a reshape has split off `s`: `s` as a SymInt, and `n`."""
    expr = eager.as_expr(size)
    if not (isinstance(expr, FloorDiv) and expr.args[0].is_Symbol and expr.args[1].is_Integer):
        return None
    (symbol, n), exact = expr.args, {remainder.args for remainder in size.node.shape_env.divisible}
    whole, value = symbol_as_size(symbol, size)
    return (whole, int(n)) if exact & {(symbol, n), (symbol, expr)} and value and value % n == 0 else None


def forget_compiled_code() -> None:
    torch._dynamo.reset_code_caches()


_usual_limits: list[int] = []  # one for each `scratch_compiles` that is open


@contextlib.contextmanager
def scratch_compiles() -> Iterator[None]:
    """Compiles made inside neither hit the recompile limit nor count towards it afterwards."""
    compiled: list[types.CodeType] = []
    thread, frames = threading.get_ident(), torch._dynamo.convert_frame

    def note(code: types.CodeType, new_code: types.CodeType) -> None:
        if threading.get_ident() == thread:
            compiled.append(code)

    with frames.compile_lock:  # A compile in another thread walks the hooks.
        hook = frames.register_bytecode_hook(note)
        # In 2.11 the setting is the whole process's, so another thread may have raised it already.
        config = torch._dynamo.config
        is_raised = _usual_limits and config.recompile_limit == config.accumulated_recompile_limit
        _usual_limits.append(usual := _usual_limits[0] if is_raised else config.recompile_limit)
        config.recompile_limit = config.accumulated_recompile_limit
    try:
        yield
    finally:
        with frames.compile_lock:
            _usual_limits.remove(usual)
            config.recompile_limit = usual
            hook.remove()
            for code in compiled:
                torch._dynamo.eval_frame.reset_code(code)
