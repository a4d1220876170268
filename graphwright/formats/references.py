"""What a MetaGraphDef refers to in its graph."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field

from graphwright.formats import wire
from graphwright.formats.graph_def import explaining_damage
from graphwright.formats.linking import split_port
from graphwright.ir import ShapeAttr
from graphwright.ops.signatures import shape_attr
from graphwright.protos.saved_model_pb2 import MetaGraphDef, SaverDef, TensorInfo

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
    captured: list[tuple[str, str]] = field(default_factory=list)
    """A function and one of its nodes, which a custom gradient reads by name."""


def node_name(tensor: str) -> str:
    """Strips the port and the control mark from a tensor's name."""
    return split_port(tensor.removeprefix("^"))[0]


def references(meta: MetaGraphDef, nodes: Container[str]) -> References:
    """Collects the nodes and functions that a MetaGraphDef's header refers to."""
    found = References()
    for key in sorted(meta.signature_def):
        signature = meta.signature_def[key]
        for name in sorted(signature.inputs):
            for tensor, shape in tensors(signature.inputs[name]):
                found.inputs.setdefault(node_name(tensor), []).append(shape)
        for name in sorted(signature.outputs):
            found.outputs += [node_name(t) for t, _ in tensors(signature.outputs[name])]
    saver = meta.saver_def
    found.feedable.append(node_name(saver.filename_tensor_name))
    found.structural += map(node_name, (saver.save_tensor_name, saver.restore_op_name))
    found.feedable += (node_name(asset.tensor_info.name) for asset in meta.asset_file_def)
    for key in sorted(meta.collection_def):
        collection = meta.collection_def[key]
        found.feedable += map(node_name, collection.node_list.value)
        blobs = [*collection.bytes_list.value, *(any_.value for any_ in collection.any_list.value)]
        named = [name for blob in blobs for name in names_within(blob, nodes)]
        if key == "savers":
            with explaining_damage():
                savers = list(map(SaverDef.FromString, blobs))
            found.feedable += (node_name(other.filename_tensor_name) for other in savers)
        (found.structural if _VARIABLE_COLLECTIONS.search(key) else found.feedable).extend(named)

    objects = meta.object_graph_def
    found.concrete_functions = set(objects.concrete_functions)
    found.functions = found.concrete_functions | set(meta.meta_info_def.function_aliases)
    for item in objects.nodes:
        found.structural.append(item.constant.operation)
        found.functions.update(item.function.concrete_functions)
        found.functions.add(item.bare_concrete_function.concrete_function_name)
        if owner := item.captured_tensor.concrete_function:
            found.functions.add(owner)
            found.captured.append((owner, node_name(item.captured_tensor.name)))
    return found


def tensors(info: TensorInfo) -> Iterator[tuple[str, ShapeAttr]]:
    """Yields the name and the stated shape of each tensor of a signature's input or output."""
    unknown = ShapeAttr(None)
    if info.name:
        # Hand-made and old signatures leave the shape empty to mean "unknown".
        yield info.name, shape_attr(info.tensor_shape) if info.tensor_shape.dim else unknown
    for _, name in info.coo_sparse.ListFields():
        yield name, unknown
    for component in info.composite_tensor.components:
        yield from tensors(component)


def names_within(blob: bytes, nodes: Container[str], depth: int = 0) -> Iterator[str]:
    """Finds node names in a collection's entry, which may be any message, JSON or a pickle."""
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
            yield from names_within(blob[at:stop], nodes, depth + 1)
