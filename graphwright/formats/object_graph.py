"""The object graph, from which `tf.saved_model.load` rebuilds a model's attributes."""

from __future__ import annotations

import copy
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field

from graphwright.ir import TensorType, dtypes
from graphwright.ops.signatures import shape_attr
from graphwright.protos.graph_pb2 import FunctionDef, FunctionDefLibrary
from graphwright.protos.object_graph_pb2 import (
    SavedObject,
    SavedObjectGraph,
    TrackableObjectGraph,
)
from graphwright.protos.saved_model_pb2 import MetaGraphDef, SignatureDef

CHECKPOINT_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
VALUE = "VARIABLE_VALUE"
VALUE_SUFFIX = f"/.ATTRIBUTES/{VALUE}"
SIGNATURES = "signatures"
PLAIN_OBJECT, LIST = "_generic_user_object", "trackable_list_wrapper"
NO_SIGNATURE = (
    "it has no signature, and only a folder that keeps its object graph holds its Python functions"
)

_CONTAINERS = (LIST, "trackable_dict_wrapper", "trackable_tuple_wrapper", "signature_map")
_KERAS = "_tf_keras_"
_KERAS_OWN = "call_and_return_all_conditional_losses"
_ENDPOINT, _HEADERS = "__endpoint:", "__endpoint_headers"


def endpoint_key(function: str) -> str:
    """Name the private signature that stands for a concrete function while a model is frozen.

    Its inputs and outputs are keyed by their positions among the function's.
    """
    return _ENDPOINT + function


@dataclass
class Exports:
    """What is to be made again of a frozen model's object graph, once its graph is final."""

    objects: SavedObjectGraph
    """Each variable is named after its node in the main graph."""
    headers: list[FunctionDef]
    """Of each concrete function, without its body and its captured arguments."""
    endpoints: dict[str, SignatureDef] = field(default_factory=dict)

    def put_into(self, header: MetaGraphDef) -> None:
        """Encode it in a header, which has the private signatures, for `taken_from`."""
        header.object_graph_def.CopyFrom(self.objects)
        encoded = FunctionDefLibrary(function=self.headers).SerializeToString(deterministic=True)
        header.collection_def[_HEADERS].bytes_list.value.append(encoded)

    @classmethod
    def taken_from(cls, header: MetaGraphDef) -> Exports | None:
        """Remove it from a header, if it is there."""
        if _HEADERS not in header.collection_def:
            return None
        library = FunctionDefLibrary.FromString(header.collection_def[_HEADERS].bytes_list.value[0])
        exports = cls(copy.deepcopy(header.object_graph_def), list(library.function))
        for name in (each.signature.name for each in exports.headers):
            exports.endpoints[name] = copy.deepcopy(header.signature_def[endpoint_key(name)])
            del header.signature_def[endpoint_key(name)]
        del header.collection_def[_HEADERS]
        header.ClearField("object_graph_def")
        return exports


def functions_of(item: SavedObject) -> list[str]:
    """Name the concrete functions of a `tf.function` or a bare concrete function."""
    bare = item.bare_concrete_function.concrete_function_name
    return [bare] if bare else list(item.function.concrete_functions)


def signature_functions(objects: SavedObjectGraph) -> list[str]:
    """Name the concrete function of each signature."""
    children = (child for root in objects.nodes[:1] for child in root.children)
    maps = (objects.nodes[child.node_id] for child in children if child.local_name == SIGNATURES)
    items = (objects.nodes[child.node_id] for each in maps for child in each.children)
    return [name for item in items for name in functions_of(item)]


def attributes_of(objects: SavedObjectGraph) -> Iterator[tuple[str, int]]:
    """Yield the path and number of each public function. Keras's own and its layers' are not."""
    paths, queue = {0: ""}, [0] if objects.nodes else []
    for number in queue:
        is_keras = objects.nodes[number].user_object.identifier.startswith(_KERAS)
        for child in objects.nodes[number].children:
            name, item = child.local_name, objects.nodes[child.node_id]
            is_private = name == _KERAS_OWN or (name[:1] == "_" and name != "__call__")
            if child.node_id in paths or is_private or (not number and name == SIGNATURES):
                continue
            path = f"{paths[number]}.{name}".removeprefix(".")
            if functions_of(item):
                paths[child.node_id] = path
                yield path, child.node_id
            elif item.HasField("user_object") and not is_keras:
                paths[child.node_id] = path
                queue.append(child.node_id)


def rename_functions(objects: SavedObjectGraph, names: Mapping[str, str]) -> None:
    """Give concrete functions other names."""
    for old in sorted(names.keys() & objects.concrete_functions.keys()):
        objects.concrete_functions[names[old]].CopyFrom(objects.concrete_functions[old])
        del objects.concrete_functions[old]
    for item in objects.nodes:
        new = [names.get(name, name) for name in functions_of(item)]
        if item.HasField("bare_concrete_function"):
            item.bare_concrete_function.concrete_function_name = new[0]
        elif new:
            item.function.concrete_functions[:] = new


def pruned(objects: SavedObjectGraph, leaves: Collection[int], compacts: bool) -> SavedObjectGraph:
    """Keep these functions and variables, and the objects that lead to them, as plain objects.

    The root's lists and its signatures stay even if they are empty. No function has captures yet.
    If it `compacts`, the variables that stay in a list of variables close up.
    """
    nodes, kept = objects.nodes, {0, *leaves}
    kept.update(
        child.node_id
        for child in nodes[0].children
        if nodes[child.node_id].user_object.identifier in (LIST, "signature_map")
    )
    holders = [i for i, item in enumerate(nodes) if item.HasField("user_object")]
    while due := [
        i for i in holders if i not in kept and any(c.node_id in kept for c in nodes[i].children)
    ]:
        kept.update(due)
    numbers, result = {old: new for new, old in enumerate(sorted(kept))}, SavedObjectGraph()
    for item in map(nodes.__getitem__, numbers):
        twin, kind = result.nodes.add(), item.WhichOneof("kind")
        if kind in ("function", "bare_concrete_function", "variable"):
            getattr(twin, kind).CopyFrom(getattr(item, kind))
            for name in functions_of(item):
                result.concrete_functions[name].CopyFrom(objects.concrete_functions[name])
                result.concrete_functions[name].ClearField("bound_inputs")
            continue
        identifier = item.user_object.identifier
        make_user_object(twin, identifier if identifier in _CONTAINERS else PLAIN_OBJECT)
        # Positions mean something in a list of functions or modules, but not among variables.
        are_variables = all(nodes[child.node_id].HasField("variable") for child in item.children)
        is_dense = identifier == LIST and are_variables and compacts
        for child in (child for child in item.children if child.node_id in numbers):
            name = str(len(twin.children)) if is_dense else child.local_name
            twin.children.add(node_id=numbers[child.node_id], local_name=name)
    return result


def make_user_object(item: SavedObject, identifier: str) -> None:
    """Make an object a plain one, or one of TensorFlow's containers."""
    item.user_object.identifier = identifier
    item.user_object.version.producer = item.user_object.version.min_consumer = 1


def for_checkpoint(objects: SavedObjectGraph, key_of: Callable[[int], str | None]) -> bytes:
    """Encode the checkpoint's twin of an object graph, which tells each variable its value."""
    twin = TrackableObjectGraph()
    for number, item in enumerate(objects.nodes):
        node = twin.nodes.add(children=item.children)
        node.has_checkpoint_values.value = True
        if key := key_of(number):
            full_name = item.variable.name
            node.attributes.add(name=VALUE, full_name=full_name, checkpoint_key=key)
    return twin.SerializeToString(deterministic=True)


def variable_type(objects: SavedObjectGraph, number: int) -> TensorType | None:
    """Give the type of an object's value, if it is a variable."""
    if not (0 <= number < len(objects.nodes) and objects.nodes[number].HasField("variable")):
        return None
    saved = objects.nodes[number].variable
    return TensorType(dtypes.from_code(saved.dtype), shape_attr(saved.shape).dims)
