"""Adds objects and their methods to an object graph."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from graphwright.formats import attributes
from graphwright.ir import ShapeAttr, TensorType
from graphwright.protos.object_graph_pb2 import FunctionSpec, SavedObjectGraph, StructuredValue

Structure: TypeAlias = TensorType | Mapping[str, TensorType] | None


def add_child(objects: SavedObjectGraph, parent: int, name: str | None = None) -> int:
    """Add an object of no kind yet, and return its number. Without a name it is a list's next."""
    children = objects.nodes[parent].children
    children.add(node_id=len(objects.nodes), local_name=name or str(len(children)))
    objects.nodes.add()
    return len(objects.nodes) - 1


def add_method(
    objects: SavedObjectGraph,
    owner: int,
    name: str,
    function: str,
    bound: Sequence[int],
    taken: Structure = None,
    result: Structure = None,
) -> int:
    """Give an object a `tf.function` of at most one argument, and return that one's number."""
    concrete = objects.concrete_functions[function]
    concrete.bound_inputs[:] = bound
    arguments = concrete.canonicalized_input_signature.tuple_value.values
    positional = arguments.add().tuple_value
    positional.SetInParent()
    if taken is not None:
        _describe(positional.values.add(), taken)
    arguments.add().dict_value.SetInParent()
    _describe(concrete.output_signature, result)
    method = objects.nodes[number := add_child(objects, owner, name)].function
    method.concrete_functions.append(function)
    method.function_spec.CopyFrom(_spec([] if taken is None else ["values"]))
    return number


def _describe(encoded: StructuredValue, structure: Structure) -> None:
    if structure is None:
        encoded.none_value.SetInParent()
    elif isinstance(structure, TensorType):
        spec = encoded.tensor_spec_value
        spec.dtype = structure.dtype.code  # type: ignore[assignment]
        spec.shape.CopyFrom(attributes.to_proto(ShapeAttr(structure.static_dims)).shape)
    else:
        for key, known in structure.items():
            _describe(encoded.dict_value.fields[key], known)


def _spec(parameters: Sequence[str]) -> FunctionSpec:
    """Describe a Python function as `inspect.getfullargspec` does."""
    spec = FunctionSpec()
    spec.input_signature.none_value.SetInParent()
    fields = spec.fullargspec.named_tuple_value
    fields.name = "FullArgSpec"
    kinds = {"args": "list_value", "kwonlyargs": "list_value", "annotations": "dict_value"}
    for key in inspect.FullArgSpec._fields:
        getattr(fields.values.add(key=key).value, kinds.get(key, "none_value")).SetInParent()
    for name in parameters:
        fields.values[0].value.list_value.values.add(string_value=name)
    return spec
