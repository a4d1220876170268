"""Names the inputs and outputs of an ONNX model."""

from __future__ import annotations

from collections.abc import Iterable
from types import MappingProxyType
from typing import NamedTuple

from graphwright.analysis.subgraph import Subgraph, find_fetch
from graphwright.config.options import Options
from graphwright.formats import references, startup
from graphwright.formats.signature_keys import INPUT, OUTPUT, Side, SignatureKeys
from graphwright.ir import Graph, Value
from graphwright.onnx.metadata import Origin, State
from graphwright.protos.saved_model_pb2 import MetaGraphDef

OUTPUT_SUFFIX = "_output"
"""Sets an output apart from an input, as a signature may have one key on both sides."""


class Ports(NamedTuple):
    """From the names in the ONNX file to those of TensorFlow's tensors."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    targets: tuple[str, ...] = ()
    """Nodes that run only for their effects."""
    origin: Origin = Origin()
    state: State = MappingProxyType({})

    @property
    def fetches(self) -> list[str]:
        """The outputs' tensors, and then the targets."""
        return [*self.outputs.values(), *self.targets]


def ports(graph: Graph, header: MetaGraphDef, options: Options, inferred: Iterable[str]) -> Ports:
    """Name the inputs and outputs as the user or the signature does.

    `inferred` are the fetches to take if neither names any.
    """
    keys = SignatureKeys(header, graph.nodes)
    chosen, signature = next(iter(startup.signatures(header).items()), (None, None))

    def named(names: Iterable[str], side: Side) -> list[tuple[str, str]]:
        renamed = (options.renamed(name) for name in names)
        found = ((name, keys.tensors(name, side)) for name in renamed)
        return [(name if len(each) == 1 else x, x) for name, each in found for x in each]

    def keyed(side: Side) -> list[tuple[str, str]]:
        infos = sorted(side.of(signature).items()) if signature else []
        parts = ((key, info, x) for key, info in infos for x, _ in references.tensors(info))
        return [(key if info.name else x, x) for key, info, x in parts]

    wanted = named(options.fetches, OUTPUT) or keyed(OUTPUT)
    wanted = wanted or [
        (repr(x) if type(x := find_fetch(graph, n)) is Value else n, n) for n in inferred
    ]
    targets = tuple(x for _, x in wanted if not isinstance(find_fetch(graph, x), Value))
    fed: dict[object, tuple[str, str]] = {}
    for name, tensor in named(options.feeds, INPUT):
        fed.setdefault(find_fetch(graph, tensor), (name, tensor))
    fetches = [find_fetch(graph, tensor) for _, tensor in wanted]
    stated = [find_fetch(graph, tensor) for _, tensor in keyed(INPUT)]
    feeds = [value for value in (*fed, *stated) if isinstance(value, Value)]
    needed = Subgraph(graph, feeds, fetches)
    read = {*needed.results, *(value for node in needed.nodes for value in node.inputs)}
    for value, (key, tensor) in zip(stated, keyed(INPUT), strict=True):
        if value in read or not options.fetches:
            # An input has one name, and none of several keys is the right one.
            fed.setdefault(value, (key if stated.count(value) == 1 else tensor, tensor))
    for node in needed.unfed():
        fed[node.outputs[0]] = (repr(node.outputs[0]),) * 2

    inputs, outputs = dict(fed.values()), dict[str, str]()
    for name, tensor in wanted:
        while inputs.get(name, tensor) != tensor or outputs.get(name, tensor) != tensor:
            name += OUTPUT_SUFFIX
        if tensor not in targets:
            outputs[name] = tensor
    return Ports(inputs, outputs, targets, Origin(chosen, options.tags))
