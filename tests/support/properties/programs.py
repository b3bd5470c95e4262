"""A function as an FX graph that can be changed at random, one call at a time."""

import collections
import copy

import torch
from torch import fx
from torch.utils._pytree import tree_map_only

from fusion_backend._torch.fx_nodes import target_name
from tests.support.properties.changes import CASTS, EDITS, RESPELLINGS, RESULT, STATISTICS, WRITES

ATTEMPTS = 200


class Program:
    """`module(*inputs)` returns a tuple. `history` lists the changes, for a failing test to print."""

    def __init__(self, function, *args):
        copies = _copies(args)

        def capture(module, inputs):
            self._places = [next((at for at, c in enumerate(copies) if c is t), None) for t in inputs]
            graph = fx.Graph()
            graph.output(graph.graph_copy(module.graph, {}))
            self.module, self.inputs = fx.GraphModule(module, graph), _copies(inputs)
            return module

        torch.compile(function, backend=capture, dynamic=False, fullgraph=True)(*copies)
        for node in self.module.graph.nodes:
            node.meta, node.type = {}, None
            if node.op == "call_method" and node.target in ("view", "view_as"):  # Changes move strides.
                node.target = node.target.replace("view", "reshape")
        self.module.recompile()
        self.original, self.history = self.module.graph, []

    def __str__(self):
        return "\n".join([*self.history, self.module.code])

    def store_inputs_in(self, dtype):
        """The float32 inputs become `dtype`, and the program upcasts them first."""
        graph = self.module.graph
        inputs = list(graph.find_nodes(op="placeholder"))
        for at, (node, tensor) in enumerate(zip(inputs, self.inputs, strict=True)):
            if tensor.dtype == torch.float32 and tensor.to(dtype).isfinite().all():
                self.inputs[at] = tensor.detach().to(dtype).requires_grad_(tensor.requires_grad)
                _after(graph, node, upcast, place=inputs[-1])
        self.module.recompile()
        self.history.append(f"inputs in {dtype}")

    def cast_results_to(self, dtype):
        graph = self.module.graph
        [output] = graph.find_nodes(op="output")
        with graph.inserting_before(output):
            output.args = (tuple(graph.call_method("to", (node, dtype)) for node in output.args[0]),)
        self.module.recompile()
        self.history.append(f"results in {dtype}")

    def arguments(self):
        return _copies(self.inputs)

    def in_its_order(self, args):
        """The module's arguments for other `args` of the function."""
        return [own if at is None else args[at] for at, own in zip(self._places, self.inputs, strict=True)]

    def values(self):
        """What each node computes, by its name, which changes keep."""
        run = fx.Interpreter(self.module, garbage_collect_values=False)
        run.run(*self.arguments())
        return {node.name: value for node, value in run.env.items()}

    def change(self, how, rng, but=()):
        """Applies `how(graph, node, values, rng)` at a random call where it applies and the program still runs."""
        values = self.values()
        calls = [n.name for n in self.module.graph.nodes if n.op.startswith("call") and n.users]
        for _ in range(ATTEMPTS):
            graph, name = copy.deepcopy(self.module.graph), rng.choice(calls)
            [node] = (node for node in graph.nodes if node.name == name)
            if not isinstance(values[name], torch.Tensor) or not (what := how(graph, node, values, rng)):
                continue
            module = fx.GraphModule(self.module, graph)
            if what in but or _result(_run_and_differentiate, module, self.arguments()) is None:
                continue
            if not _returns_uninitialised_memory(module, self.inputs):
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


def _returns_uninitialised_memory(module, inputs):
    """Whether the results depend on what `empty_like` and its like hold. Then even eager has no right answer."""
    empty = {node for node in module.graph.nodes if "empty" in target_name(node)}

    def results(filling):
        class Filling(fx.Interpreter):
            def run_node(self, node):
                value = super().run_node(node)
                return value.fill_(filling) if node in empty else value

        return Filling(module).run(*_copies(inputs))

    return bool(empty) and not all(map(_is_close, results(0), results(1)))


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


def upcast(x):
    return x.float()


def _after(graph, node, function, place=None):
    with graph.inserting_after(place or node):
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


def return_a_statistic_of_it(graph, node, values, rng):
    statistic = rng.choice(STATISTICS)
    if not values[node.name].is_floating_point():
        return None
    with graph.inserting_before(rng.choice([node.next, *graph.find_nodes(op="output")])):
        return_it_too(graph, graph.call_function(statistic, (node,)), values, rng)
    return f"{statistic.__name__} returned"


def cast_it_and_back(graph, node, values, rng):
    tensor, cast = values[node.name], rng.choice(CASTS)
    if not tensor.is_floating_point() or not tensor.abs().max() < 1e4:  # A mask's fill would overflow.
        return None
    _after(graph, node, cast)
    return cast.__name__


def stop_its_gradient_to_one_user(graph, node, values, rng):
    if not values[node.name].requires_grad or len(node.users) < 2:
        return None
    user = rng.choice(list(node.users))
    with graph.inserting_before(user):
        user.replace_input_with(node, graph.call_function(torch.detach, (node,)))
    return f"detached for {user}"


def stop_its_gradient(graph, node, values, rng):
    if not values[node.name].requires_grad:
        return None
    _after(graph, node, torch.detach)
    return "detached"


EDIT_KINDS = [edit_a_call, edit_a_call, edit_a_constant, edit_an_operand, write_in_place, return_it_too]
TRAINING_KINDS = [
    *(stop_its_gradient, stop_its_gradient_to_one_user),
    *(cast_it_and_back, return_it_too, return_a_statistic_of_it),
]
