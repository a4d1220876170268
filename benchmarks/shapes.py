"""Graphs of the shapes on which a careless optimizer takes quadratic time, or exponential space.

Each function takes a size, and gives a GraphDef and the options to optimize it with.
"""

from graphwright.protos.graph_pb2 import GraphDef

FLOAT, INT32 = 1, 3


def _add(nodes, name, op, *inputs, **types):
    node = nodes.add(name=name, op=op, input=inputs)
    for key, code in types.items():
        node.attr[key].type = code
    return node


def _feed(graph, name, *dims):
    shape = _add(graph.node, name, "Placeholder", dtype=FLOAT).attr["shape"].shape
    for size in dims:
        shape.dim.add(size=size)
    return name


def barrier(count):
    """Many checks, one NoOp that waits for them all, and as many readers that wait for it."""
    graph = GraphDef()
    for i in range(count):
        check = _add(graph.node, f"check{i}", "CheckNumerics", _feed(graph, f"x{i}", 2), T=FLOAT)
        check.attr["message"].s = b""
        _add(graph.node, f"gated{i}", "Identity", f"x{i}", "^barrier", T=FLOAT)
        _add(graph.node, f"tanh{i}", "Tanh", f"gated{i}", T=FLOAT)
    _add(graph.node, "barrier", "NoOp", *(f"^check{i}" for i in range(count)))
    axis = _add(graph.node, "axis", "Const", dtype=INT32)
    axis.attr["value"].tensor.dtype = INT32
    parts = (f"tanh{i}" for i in range(count))
    _add(graph.node, "y", "ConcatV2", *parts, "axis", T=FLOAT, Tidx=INT32).attr["N"].i = count
    return graph, {"fetches": ["y"]}


def _calls(depth, calls_each):
    graph = GraphDef()
    for level in range(depth):
        function = graph.library.function.add()
        function.signature.name = f"f{level}"
        function.signature.input_arg.add(name="x", type=FLOAT)
        function.signature.output_arg.add(name="y", type=FLOAT)
        last = _add(function.node_def, "tanh", "Tanh", "x", T=FLOAT).name + ":y:0"
        for i in range(calls_each if level + 1 < depth else 0):
            last = _add(function.node_def, f"call{i}", f"f{level + 1}", last).name + ":y:0"
        function.ret["y"] = last
    _add(graph.node, "negated", "Neg", _feed(graph, "x", 2), T=FLOAT)
    _add(graph.node, "call", "f0", "negated")
    _add(graph.node, "y", "Identity", "call", T=FLOAT)
    return graph


def call_tree(depth):
    """Functions that each call the next twice, frozen."""
    return _calls(depth, 2), {"fetches": ["y"], "freeze": True}


def call_chain(depth):
    """Functions that each call the next."""
    return _calls(depth, 1), {"fetches": ["y"]}


def many_heads(count):
    """A trunk with a head on each layer, under a memory limit that cannot be met."""
    graph, layers = GraphDef(), []
    trunk = _feed(graph, "x", 256, 256)
    for i in range(count):
        layers.append(trunk := _add(graph.node, f"trunk{i}", "Tanh", trunk, T=FLOAT).name)
    heads = []
    for i, layer in enumerate(layers):
        hidden = _add(graph.node, f"hidden{i}", "Mul", layer, trunk, T=FLOAT).name
        heads.append(_add(graph.node, f"head{i}", "Exp", hidden, T=FLOAT).name)
    return graph, {"fetches": heads, "memory_limit": 1000, "trust_shapes": True}
