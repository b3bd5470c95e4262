"""A function as an FX graph that can be changed at random, one call at a time."""

import collections
import copy

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from fusion_backend._torch.dynamo import target_name
from tests.support.properties.changes import EDITS, RESPELLINGS, RESULT, WRITES

ATTEMPTS = 200


class Program:
    """`module(*inputs)` returns a tuple. `history` lists the changes, for a failing test to print."""

    def __init__(self, function, *args):
        def capture(module, inputs):
            graph = fx.Graph()
            graph.output(graph.graph_copy(module.graph, {}))
            self.module, self.inputs = fx.GraphModule(module, graph), _copies(inputs)
            return module

        torch.compile(function, backend=capture, dynamic=False, fullgraph=True)(*_copies(args))
        for node in self.module.graph.nodes:
            node.meta, node.type = {}, None
            if node.op == "call_method" and node.target in ("view", "view_as"):  # Changes move strides.
                node.target = node.target.replace("view", "reshape")
        self.module.recompile()
        self.history = []

    def __str__(self):
        return "\n".join([*self.history, self.module.code])

    def arguments(self):
        return _copies(self.inputs)

    def change(self, how, rng, but=()):
        """Applies `how(graph, node, values, rng)` at a random call where it applies and the program still runs."""
        run = fx.Interpreter(self.module, garbage_collect_values=False)
        run.run(*self.arguments())
        values = {node.name: value for node, value in run.env.items()}
        calls = [n.name for n in self.module.graph.nodes if n.op.startswith("call") and n.users]
        for _ in range(ATTEMPTS):
            graph, name = copy.deepcopy(self.module.graph), rng.choice(calls)
            [node] = (node for node in graph.nodes if node.name == name)
            if not isinstance(values[name], torch.Tensor) or not (what := how(graph, node, values, rng)):
                continue
            module = fx.GraphModule(self.module, graph)
            if what not in but and _result(_run_and_differentiate, module, self.arguments()) is not None:
                self.module = module
                self.history.append(f"{name}: {what}")
                return True
        return False


def _copies(tensors):
    return tree_map_only(
        torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), list(tensors)
    )


def _run_and_differentiate(module, arguments):
    results = fx.Interpreter(module).run(*arguments)
    if live := [result.sum() for result in results if result.requires_grad]:
        sum(live).backward()
    return results


def _result(compute, /, *args, **kwargs):
    try:
        return compute(*args, **kwargs)
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None


def _is_like(a, b):
    return isinstance(a, torch.Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype)


def _is_close(a, b):
    tolerance = 0.02 if a.dtype.itemsize == 2 else 1e-4
    return torch.allclose(a.double(), b.double(), tolerance, tolerance, equal_nan=True)


def _after(graph, node, function):
    with graph.inserting_after(node):
        new = graph.call_function(function, (node,))
    node.replace_all_uses_with(new, lambda user: user is not new)


def _from_table(table, keeps_values):
    def how(graph, node, values, rng):
        own, old = table[target_name(node)], values[node.name]
        takes_result = not own or rng.random() < 0.25
        function = rng.choice(table[RESULT] if takes_result else own)
        given = ((node,), {}) if takes_result else (node.args, node.kwargs)
        args, kwargs = fx.node.map_arg(given, lambda arg: values[arg.name])
        new = _result(function, *args, **kwargs)
        if not _is_like(new, old) or _is_close(new, old) != keeps_values:
            return None
        if takes_result:
            _after(graph, node, function)
        else:
            node.op, node.target = "call_function", function
        return function.__name__

    return how


respell = _from_table(RESPELLINGS, keeps_values=True)
respell_with_einops = _from_table(
    collections.defaultdict(
        list,
        {
            name: [f for f in own if "einops" in f.__code__.co_names or "einops" in f.__name__]
            for name, own in RESPELLINGS.items()
        },
    ),
    keeps_values=True,
)
edit_a_call = _from_table(EDITS, keeps_values=False)


def _earlier(graph, node, values):
    nodes = list(graph.nodes)
    return [n for n in nodes[: nodes.index(node)] if isinstance(values[n.name], torch.Tensor)]


def edit_a_constant(graph, node, values, rng):
    places = [at for at, arg in enumerate(node.args) if type(arg) in (int, float)]
    if not places or not values[node.name].is_floating_point():
        return None
    at = rng.choice(places)
    old = node.args[at]
    node.update_arg(at, rng.choice([old * 2 + 0.125, 1.0, 0.5] if type(old) is float else [old + 1, old - 1]))
    return node.args[at] != old and f"{node.args[at]} for {old}"


def edit_an_operand(graph, node, values, rng):
    operands = [arg for arg in node.all_input_nodes if isinstance(values[arg.name], torch.Tensor)]
    if not operands:
        return None
    old = rng.choice(operands)
    others = [n for n in _earlier(graph, node, values) if _is_like(values[n.name], values[old.name])]
    if (new := rng.choice(others)) is old:
        return None
    node.replace_input_with(old, new)
    return f"{new} for {old}"


def write_in_place(graph, node, values, rng):
    """Mostly to what the call reads or has just read, where it can do most harm."""
    earlier = _earlier(graph, node, values)
    if not earlier:
        return None
    target = rng.choice(rng.choice([earlier, earlier[-4:], [n for n in earlier if n.op == "placeholder"]]))
    tensor, write = values[target.name], rng.choice(WRITES)
    if tensor.dtype == torch.bool or 0 in tensor.stride():
        return None
    with graph.inserting_before(node):
        graph.call_function(write, (target,))
    return f"{write.__name__} to {target} before it"


def return_it_too(graph, node, values, rng):
    [output] = graph.find_nodes(op="output")
    output.args = ((*output.args[0], node),)
    return "returned"


def stop_its_gradient(graph, node, values, rng):
    if not values[node.name].requires_grad:
        return None
    _after(graph, node, torch.detach)
    return "detached"


EDIT_KINDS = [edit_a_call, edit_a_call, edit_a_constant, edit_an_operand, write_in_place, return_it_too]
