"""Makes a SavedModel of a graph that came without a folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphwright.errors import InputError
from graphwright.formats import attributes, linking
from graphwright.formats.model import Kind, Model, Part
from graphwright.formats.references import node_name
from graphwright.ir import Graph, ShapeAttr, Value, dtypes
from graphwright.ops.state import Variable
from graphwright.protos.saved_model_pb2 import MetaGraphDef, SignatureDef


@dataclass(frozen=True)
class Endpoints:
    """A graph with its feeds and fetches, each "node" or "node:index"."""

    graph: Graph
    feeds: Sequence[str]
    fetches: Sequence[str]


def as_saved_model(model: Model, endpoints: Sequence[Endpoints]) -> Model:
    """Adds a tag and a default signature where they are missing. One `Endpoints` for each part."""
    parts = []
    for part, ends in zip(model.parts, endpoints, strict=True):
        if needed := _files_needed(part.header, ends.graph):
            raise InputError(f"the graph needs {needed} that {model.origin} does not hold")
        header = part.header if model.kind is Kind.SAVED_MODEL else _servable(part.header, ends)
        parts.append(Part(part.graph, header))
    return replace(model, parts=parts)


def _files_needed(header: MetaGraphDef, graph: Graph) -> str | None:
    if header.asset_file_def or "saved_model_assets" in header.collection_def:
        return "assets"
    restores = node_name(header.saver_def.restore_op_name) in graph.nodes
    if restores or any(isinstance(node.op, Variable) for node in graph.nodes.values()):
        return "the values of variables"
    return None


def _servable(original: MetaGraphDef, ends: Endpoints) -> MetaGraphDef:
    header = MetaGraphDef()
    header.CopyFrom(original)
    header.ClearField("saver_def")  # Freezing leaves it behind, and loaders would follow it.
    if not header.meta_info_def.tags:
        header.meta_info_def.tags.append("serve")
    if not header.signature_def:
        header.signature_def["serving_default"].CopyFrom(_signature(ends))
    return header


def _signature(ends: Endpoints) -> SignatureDef:
    signature = SignatureDef(method_name="tensorflow/serving/predict")
    for infos, names in (signature.inputs, ends.feeds), (signature.outputs, ends.fetches):
        for value in _values(ends.graph, names):
            key = re.sub(r"\W", "_", repr(value).removesuffix(":0"))
            while key in infos:
                key += "_"
            info, dims = infos[key], value.type.shape
            info.name = repr(value)
            if value.dtype is not dtypes.UNKNOWN:
                info.dtype = value.dtype.code  # type: ignore[assignment]
            static = None if dims is None else tuple(d if type(d) is int else None for d in dims)
            info.tensor_shape.CopyFrom(attributes.to_proto(ShapeAttr(static)).shape)
    return signature


def _values(graph: Graph, names: Sequence[str]) -> list[Value]:
    """A bare name is a node's first output. A node without outputs has no place in a signature."""
    nodes = (graph.nodes[node_name(name)] for name in names)
    return list(
        dict.fromkeys(
            linking.find_value(graph, name.removeprefix("^"))
            for name, node in zip(names, nodes, strict=True)
            if node.outputs or node.op.signature is None
        )
    )
