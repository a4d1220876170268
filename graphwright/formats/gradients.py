"""Reads the custom gradients that a SavedModel stores, and the tensors that they capture."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

from graphwright.formats import graph_def, linking
from graphwright.formats.references import node_name
from graphwright.ir import Module, Value
from graphwright.protos.object_graph_pb2 import SavedObjectGraph, StructuredValue, TypeSpecProto


class Returned(enum.IntEnum):
    """What a gradient function gives for one operand. The number counts its tensors."""

    NOTHING = 0
    TENSOR = 1
    INDEXED_SLICES = 3


class StoredGradient(NamedTuple):
    """A function of the gradients of a node's outputs, and then of what it captures."""

    function: str
    captures: tuple[Value, ...] = ()
    """Of the main graph, of the node's function, or of one that calls it."""
    returns: tuple[Returned, ...] | None = None
    """For each operand of the node. None if the file does not say: then each gets a tensor."""


def registered(
    module: Module, objects: SavedObjectGraph, variables: Mapping[str, str]
) -> dict[str, StoredGradient]:
    """Read the gradients by `_gradient_op_type`, but for those with unexplained captures.

    `variables` maps a checkpoint key to the variable's node in the main graph.
    """
    found, names = {}, graph_def.registered_gradients(module)
    paths = _paths(objects) if names and objects.nodes else {}

    def capture(number: int) -> Value | None:
        item = objects.nodes[number]
        if item.HasField("captured_tensor"):
            owner = module.functions.get(item.captured_tensor.concrete_function)
            graph, name = owner.body if owner else None, item.captured_tensor.name
        else:
            key = f"{paths.get(number)}/.ATTRIBUTES/VARIABLE_VALUE"
            graph, name = module.main, item.constant.operation or variables.get(key, "")
        if graph is None or node_name(name) not in graph.nodes:
            return None
        return linking.find_value(graph, name)

    for op_type, function in names.items():
        if function in objects.concrete_functions:
            saved = objects.concrete_functions[function]
            captures = tuple(filter(None, map(capture, saved.bound_inputs)))
            if len(captures) == len(saved.bound_inputs):
                returns = _returns(saved.output_signature)
                found[op_type] = StoredGradient(function, captures, returns)
    return found


def _returns(structure: StructuredValue) -> tuple[Returned, ...]:
    kind = structure.WhichOneof("kind")
    if kind in ("list_value", "tuple_value"):
        return sum(map(_returns, getattr(structure, kind).values), ())
    if structure.type_spec_value.type_spec_class == TypeSpecProto.INDEXED_SLICES_SPEC:
        return (Returned.INDEXED_SLICES,)
    return (Returned.NOTHING if kind == "none_value" else Returned.TENSOR,)


def _paths(objects: SavedObjectGraph) -> dict[int, str]:
    """A checkpoint names each object by the first of its shortest paths from the root."""
    paths, pending = {0: ""}, [0]
    for number in pending:
        for child in objects.nodes[number].children:
            if child.node_id not in paths:
                escaped = child.local_name.replace(".", "..").replace("/", ".S")
                paths[child.node_id] = f"{paths[number]}/{escaped}" if number else escaped
                pending.append(child.node_id)
    return paths
