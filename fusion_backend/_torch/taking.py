"""Lets this backend take a Python function whole, before Dynamo traces into it."""

from __future__ import annotations

import itertools
import types
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo import exc, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._dynamo.variables.builder import wrap_fx_proxy

from fusion_backend._torch import breaks, fx_nodes, patching

Variable = Any  # Dynamo's stand-in for a Python value
Hook = Callable[["Tracer", Variable, Sequence[Variable], Mapping[str, Variable]], Variable | None]

_NOTE = "fusion_note"
# Dynamo merges guards that one function makes, so a model's layers check a condition once between them.
_guard_makers = weakref.WeakValueDictionary[Callable[[], bool], Callable[[Any, Any], None]]()


class NotConstant(Exception):
    """The value is made while the graph runs, or holds a tensor."""


def intercept(hook_for: Callable[[types.FunctionType], Hook | None]) -> None:
    """From now on, a compile for this backend asks a function's hook for its result, and traces it if that is None."""
    call = variables.UserFunctionVariable.call_function

    def on_call(self: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if type(self) is variables.UserFunctionVariable and (hook := hook_for(self.fn)):
            options = breaks.our_options(tx.output.compiler_fn)
            if options is not None and (result := hook(Tracer(tx, options), self, args, kwargs)) is not None:
                return result
        return call(self, tx, args, kwargs)

    patching.replace(variables.UserFunctionVariable, "call_function", on_call)


def note_on(node: fx.Node) -> tuple[str, str] | None:
    """What `Tracer.note` was given, if it made this node."""
    return node.meta.get(_NOTE)


class Tracer:
    """Dynamo, at one call of a function."""

    def __init__(self, tx: Any, options: Mapping[str, Any]) -> None:
        self._tx, self.options = tx, options
        self._tensors: dict[int, Variable] = {}  # by the `id` of the fake tensor

    def value(self, variable: Variable) -> Any:
        """With fake tensors for tensors. Dynamo guards all else, and so compiles again for another number."""
        variable = variable.realize()
        if isinstance(variable, variables.TensorVariable):
            fake = fx_nodes.example(variable.as_proxy().node)
            self._tensors[id(fake)] = variable
            return fake
        if isinstance(variable, variables.SymNodeVariable):
            return variable.evaluate_expr(self._tx.output)
        if type(variable) in (variables.TupleVariable, variables.ListVariable):
            return variable.python_type()(map(self.value, variable.items))
        if type(variable) is variables.ConstDictVariable:
            variable.install_dict_keys_match_guard()
            return {name: self.value(item) for name, item in variable.keys_as_python_constant().items()}
        if type(variable) is variables.UserMethodVariable:
            return types.MethodType(variable.fn, self.value(variable.obj))
        if type(variable) is variables.UserFunctionVariable and variable.source:
            # Dynamo guards only the code, which all the closures of one `def` share.
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
        try:
            return variable.guard_as_python_constant()
        except (exc.Unsupported, NotImplementedError) as error:
            if isinstance(error, exc.Unsupported):
                error.remove_from_stats()
            raise NotConstant(variable.python_type_name()) from None

    def is_changed(self, holder: Any, name: str) -> bool:
        """Whether the code traced so far assigns to this attribute or global, or changes this container.

        Dynamo makes such changes only after the graph has run.
        """
        effects = self._tx.output.side_effects
        if isinstance(holder, dict) and any(name in names for names in effects.store_attr_mutations.values()):
            return True
        if (variable := effects.id_to_variable.get(id(holder))) is None:
            return False
        stored = effects.store_attr_mutations.get(variable)
        return effects.is_modified(variable) if stored is None else name in stored

    def guard(self, holds: Callable[[], bool], description: str) -> None:
        """Dynamo compiles again once `holds` is false."""

        def add(builder: Any, guard: Any) -> None:
            builder.guard_manager.root.add_lambda_guard(lambda scope: holds(), [description], None)

        install_guard(GlobalStateSource().make_guard(_guard_makers.setdefault(holds, add)))

    def note(self, subject: str, text: str, source: str) -> None:
        """Leaves `text` in the graph, on an empty tensor that seems to be made at `source`."""
        proxy = self._tx.output.create_proxy("call_function", torch.empty, (0,), {"device": "cpu"})
        wrap_fx_proxy(self._tx, proxy)
        proxy.node.meta[_NOTE] = subject, text
        _move(proxy.node, source)

    def inline(self, graph: fx.Graph, fakes: Sequence[torch.Tensor], source: str) -> Variable:
        """Traces `graph`, as if it were at `source`, on tensors that `value` has returned."""
        code, ours = graph.python_code("self"), self._tx.output.graph
        scope, before = dict(code.globals), len(ours.nodes)
        exec(code.src, scope)
        arguments = [self.constant(None), *(self._tensors[id(fake)] for fake in fakes)]
        result = variables.UserFunctionVariable(scope["forward"]).call_function(self._tx, arguments, {})
        for node in itertools.islice(reversed(ours.nodes), len(ours.nodes) - before):
            if node.op != "placeholder":
                _move(node, source)
        return result

    def constant(self, value: Any) -> Variable:
        return variables.ConstantVariable.create(value)

    def listed(self, *items: Variable) -> Variable:
        return variables.TupleVariable(list(items))


def _move(node: fx.Node, source: str) -> None:
    file, _, line = source.rpartition(":")
    node.meta["stack_trace"] = (
        f'{node.meta.get("stack_trace") or ""}  File "{file}", line {line}, in <function>\n'
    )
