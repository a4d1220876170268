"""Works out which nodes the world outside a graph refers to, and what it may feed them."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from graphwright.analysis.reachability import ancestors
from graphwright.config.options import Options
from graphwright.formats import linking
from graphwright.formats.references import References
from graphwright.ir import Graph, Module, Node, Role, ShapeAttr, TensorType, Value, shapes
from graphwright.ops import OpTable
from graphwright.ops.sources import Const, Placeholder
from graphwright.ops.state import Variable
from graphwright.passes.sharding import name_patterns
from graphwright.passes.surgery import cutting
from graphwright.support.errors import InputError
from graphwright.support.phrases import listing

_FEED = Role.KEPT | Role.PINNED | Role.FED


@dataclass
class Interface:
    """The nodes that the outside refers to, by name, as a custom pass rebuilds the graph."""

    roles: dict[str, int] = field(default_factory=dict)
    captured: list[tuple[str, str]] = field(default_factory=list)
    fetches: list[str] = field(default_factory=list)
    requested: list[str] = field(default_factory=list)
    """The nodes of those fetches that were named and not inferred."""
    feeds: list[str] = field(default_factory=list)
    """As the user spelled them, followed by the other inputs that have no default."""
    trusted: dict[str, list[TensorType]] = field(default_factory=dict)
    untrusted: dict[str, list[TensorType]] = field(default_factory=dict)
    """Declared shapes that we were not told to believe."""
    weights: dict[str, list[TensorType]] = field(default_factory=dict)
    """Constants of which passes may know only the type."""
    notes: list[str] = field(default_factory=list)

    def mark(self, name: str, role: int) -> None:
        """Give a node a further `Role`."""
        self.roles[name] = self.roles.get(name, 0) | role

    def mark_functions(self, module: Module) -> None:
        """Pin the nodes of function bodies that the object graph names."""
        for owner, name in self.captured:
            function = module.functions.get(owner)
            if function is not None and function.body is not None and name in function.body.nodes:
                function.body.nodes[name].role |= Role.KEPT | Role.PINNED


def resolve(
    module: Module, ops: OpTable, referred: References, options: Options, trust: bool
) -> Interface:
    """Find the interface. This also cuts the graph at the user's feeds, and states given shapes."""
    graph, interface = module.main, Interface(captured=referred.captured)
    nodes = graph.nodes
    fetched = [linking.find_named(graph, name, "fetch") for name in options.fetches]
    fed = [linking.find_named(graph, name, "feed") for name in options.feeds]
    stated = {_find_value(graph, name): dims for name, dims in options.shapes.items()}
    outputs = [nodes[name] for name in referred.outputs if name in nodes]
    interface.fetches = [*options.fetches, *(node.name for node in outputs)]
    interface.requested = [node.name for node in (*fetched, *outputs)]
    if not interface.fetches:
        fetched = _infer_fetches(graph, interface)
    for node in cutting.cut(module, ops, options, referred.outputs):
        interface.notes.append(
            f"{node.name} can be fed, but the graph is not cut there: it has other outputs, or "
            "a signature or a control edge needs it"
        )

    inputs = [nodes[name] for name in referred.inputs if name in nodes]
    inputs += [value.node for value in stated]
    for node in (*fetched, *outputs):
        interface.mark(node.name, Role.KEPT)
    for name in referred.structural:
        interface.mark(name, Role.KEPT | Role.PINNED)
    for name in referred.feedable:
        # Replicas cannot take a value for an inner node, unless the user says that it is a feed.
        is_inner = options.replicas > 1 and name in nodes and nodes[name].inputs
        interface.mark(name, Role.KEPT | Role.PINNED if is_inner else _FEED)
    for node in (*fed, *inputs):
        interface.mark(node.name, _FEED)
    interface.roles = {name: role for name, role in interface.roles.items() if name in nodes}

    placeholders = [node for node in nodes.values() if isinstance(node.op, Placeholder)]
    if options.feeds:  # Otherwise any placeholder may be fed, even one that nothing needs.
        needed = ancestors(nodes[name] for name in interface.roles)
        placeholders = [node for node in placeholders if node in needed]
    for node in placeholders:
        interface.mark(node.name, _FEED)
        _describe_placeholder(node, module, referred, trust, interface)
    for node in nodes.values():
        if isinstance(node.op, Variable):
            # Collections list variables for their own sake, and nobody feeds a handle.
            is_fed = node in fed or node in inputs
            interface.roles[node.name] = _FEED if is_fed else Role.KEPT | Role.PINNED
    if options.replicas > 1:
        _protect_sharded(graph, options, interface)
    for value, dims in stated.items():
        _check_against_signatures(value.node, dims, referred)
        _state_shape(graph, ops, value, dims, interface)

    if not referred.inputs:
        used = (node for node in placeholders if node.has_readers or node.control_successors)
        inputs += (node for node in used if not node.inputs)
    named = {*fed, *(stand_in for node in fed for stand_in in cutting.stand_ins(node))}
    interface.feeds = [*options.feeds, *(node.name for node in inputs if node not in named)]
    interface.mark_functions(module)
    return interface


def _protect_sharded(graph: Graph, options: Options, interface: Interface) -> None:
    """Until the graph is lowered, no rewrite may rename these, or fold a weight into another."""
    name_patterns.check_names(graph, options.shards)
    for node in (node for name in options.shards for node in name_patterns.matching(graph, name)):
        interface.mark(node.name, Role.PINNED)
        if isinstance(node.op, Const) and not interface.roles[node.name] & Role.FED:
            interface.mark(node.name, Role.FED)
            interface.weights[node.name] = [TensorType(node.op.value.dtype, node.op.value.shape)]


def _infer_fetches(graph: Graph, interface: Interface) -> list[Node]:
    unused = [n for n in graph.nodes.values() if not (n.control_successors or n.has_readers)]
    unused = [node for node in unused if not isinstance(node.op, Placeholder)] or unused
    interface.fetches = [node.name for node in unused]
    names = listing(interface.fetches)
    interface.notes.append(f"No fetch was given, so all nodes that nothing uses stay: {names}")
    return unused


def _find_value(graph: Graph, name: str) -> Value:
    linking.find_named(graph, name, "give a shape")
    return linking.find_value(graph, name)


def _signature_dims(node: Node, referred: References) -> shapes.Shape | None:
    """What holds under every signature that feeds the node."""
    each: list[shapes.Shape | None] = [shape.dims for shape in referred.inputs.get(node.name, ())]
    return functools.reduce(shapes.join_shapes, each) if each else None


def _describe_placeholder(
    node: Node, module: Module, referred: References, trust: bool, interface: Interface
) -> None:
    assert isinstance(node.op, Placeholder)
    declared = node.op.declared_dims(module.producer)
    stated = _signature_dims(node, referred)
    try:
        both = shapes.merge_shapes(declared, stated)
    except shapes.ShapeError:
        return  # The file contradicts itself, so neither is believed.
    dtype = node.outputs[0].dtype
    interface.trusted[node.name] = [TensorType(dtype, both if trust else stated)]
    if not trust and both != stated:
        interface.untrusted[node.name] = [TensorType(dtype, both)]


def _check_against_signatures(node: Node, dims: shapes.Shape, referred: References) -> None:
    for promised in referred.inputs.get(node.name, ()):
        try:
            shapes.merge_shapes(dims, promised.dims)
        except shapes.ShapeError:
            raise InputError(
                f"cannot give {node.name!r} the shape {shapes.spelled(dims)}: "
                f"a signature says {shapes.spelled(promised.dims)}"
            ) from None


def _state_shape(
    graph: Graph, ops: OpTable, value: Value, dims: tuple[int | None, ...], interface: Interface
) -> None:
    node = stand_ins[value.index] if (stand_ins := cutting.stand_ins(value.node)) else value.node
    if not isinstance(node.op, Placeholder):
        raise InputError(
            f"cannot give a shape to {node.name!r}: it is a {node.op.name}, not a placeholder. "
            "Feed it to cut the graph there"
        )
    interface.trusted[node.name] = [TensorType(value.dtype, dims)]
    interface.untrusted.pop(node.name, None)
    # The result may be wrong for other shapes, so TensorFlow should refuse them.
    graph.set_op(node, ops.get(node.op.name, {**node.op.attrs, "shape": ShapeAttr(dims)}))
