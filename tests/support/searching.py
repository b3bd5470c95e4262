import torch

from fusion_backend._torch import fx_nodes
from fusion_backend._torch.modes import Modes
from fusion_backend.matching.graph import Graph
from fusion_backend.matching.trace import Trace
from fusion_backend.options import Options


def graph_of(function, *args):
    """What a search would be given. Nothing is compiled."""
    graphs = []

    def backend(gm, inputs):
        graphs.append(Graph(Trace(fx_nodes.copied(gm).graph, Modes.current()), Options(interpret=True)))
        return gm.forward

    torch.compile(function, backend=backend, dynamic=False, fullgraph=True)(*args)
    return graphs[0]
