"""What a MetaGraphDef refers to in its graph, and adding a signature to one that has none."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from graphwright.formats import attributes, wire
from graphwright.formats.linking import split_port
from graphwright.ir import Node, ShapeAttr
from graphwright.ops.signatures import shape_attr
from graphwright.protos.saved_model_pb2 import MetaGraphDef, TensorInfo

_VARIABLE_COLLECTIONS = re.compile(r"variables|^global_step$|_context$|^savers$|^queue_runners$")
_NAME_LIKE = re.compile(rb"[A-Za-z0-9_.][\w./>:-]*")
_MAX_DEPTH = 32


@dataclass
class References:
    """Node names by the role that the file gives them. Some may name nothing."""

    inputs: dict[str, list[ShapeAttr]] = field(default_factory=dict)
    """Signature inputs, with the shape that each signature states."""
    outputs: list[str] = field(default_factory=list)
    feedable: list[str] = field(default_factory=list)
    """Loaders feed file names, and programs feed what they find in collections."""
    structural: list[str] = field(default_factory=list)
    """Parts of variables, savers, control-flow contexts and the object graph."""
    functions: set[str] = field(default_factory=set)
    concrete_functions: set[str] = field(default_factory=set)
    """Python checks the arguments of these against the shapes that they were traced with."""


def node_name(tensor: str) -> str:
    return split_port(tensor.removeprefix("^"))[0]


def references(meta: MetaGraphDef, nodes: Container[str]) -> References:
    found = References()
    for key in sorted(meta.signature_def):
        signature = meta.signature_def[key]
        for name in sorted(signature.inputs):
            for tensor, shape in _tensors(signature.inputs[name]):
                found.inputs.setdefault(node_name(tensor), []).append(shape)
        for name in sorted(signature.outputs):
            found.outputs += [node_name(t) for t, _ in _tensors(signature.outputs[name])]
    saver = meta.saver_def
    found.feedable.append(node_name(saver.filename_tensor_name))
    found.structural += map(node_name, (saver.save_tensor_name, saver.restore_op_name))
    found.feedable += (node_name(asset.tensor_info.name) for asset in meta.asset_file_def)
    for key in sorted(meta.collection_def):
        collection = meta.collection_def[key]
        found.feedable += map(node_name, collection.node_list.value)
        blobs = [*collection.bytes_list.value, *(any_.value for any_ in collection.any_list.value)]
        named = [name for blob in blobs for name in _names_within(blob, nodes)]
        if key == "savers":
            found.feedable += (
                node_name(type(saver).FromString(b).filename_tensor_name) for b in blobs
            )
        (found.structural if _VARIABLE_COLLECTIONS.search(key) else found.feedable).extend(named)

    objects = meta.object_graph_def
    found.concrete_functions = set(objects.concrete_functions)
    found.functions = found.concrete_functions | set(meta.meta_info_def.function_aliases)
    for item in objects.nodes:
        found.structural.append(item.constant.operation)
        found.functions.update(item.function.concrete_functions)
        found.functions.add(item.bare_concrete_function.concrete_function_name)
        found.functions.add(item.captured_tensor.concrete_function)
    return found


def _tensors(info: TensorInfo) -> Iterator[tuple[str, ShapeAttr]]:
    unknown = ShapeAttr(None)
    if info.name:
        # Hand-made and old signatures leave the shape empty to mean "unknown".
        yield info.name, shape_attr(info.tensor_shape) if info.tensor_shape.dim else unknown
    for _, name in info.coo_sparse.ListFields():
        yield name, unknown
    for component in info.composite_tensor.components:
        yield from _tensors(component)


def _names_within(blob: bytes, nodes: Container[str], depth: int = 0) -> Iterator[str]:
    """Node names in a collection's entry, which may be any message, JSON or a pickle."""
    if _NAME_LIKE.fullmatch(blob) and (name := node_name(blob.decode())) in nodes:
        yield name
    try:
        parts = wire.fields(blob) if depth < _MAX_DEPTH else []
    except wire.WireError:
        words = _NAME_LIKE.findall(blob) if depth == 0 else []
        yield from (name for word in words if (name := node_name(word.decode())) in nodes)
        return
    for _, kind, _, at, stop in parts:
        if kind == wire.DELIMITED:
            yield from _names_within(blob[at:stop], nodes, depth + 1)


def serving_header(header: MetaGraphDef, feeds: list[Node], fetches: list[Node]) -> MetaGraphDef:
    """What a bare graph needs to be a SavedModel: a tag and a default signature."""
    meta = MetaGraphDef()
    meta.CopyFrom(header)
    if not meta.meta_info_def.tags:
        meta.meta_info_def.tags.append("serve")
    if meta.signature_def:
        return meta
    signature = meta.signature_def["serving_default"]
    signature.method_name = "tensorflow/serving/predict"
    for infos, nodes in ((signature.inputs, feeds), (signature.outputs, fetches)):
        for value in (value for node in nodes for value in node.outputs):
            key = re.sub(r"\W", "_", repr(value).removesuffix(":0"))
            while key in infos:
                key += "_"
            dims = value.type.shape
            static = None if dims is None else tuple(d if type(d) is int else None for d in dims)
            info = infos[key]
            info.name, info.dtype = repr(value), value.dtype.code  # type: ignore[assignment]
            info.tensor_shape.CopyFrom(attributes.to_proto(ShapeAttr(static)).shape)
    return meta
