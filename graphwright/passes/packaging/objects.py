"""Gives a frozen SavedModel an object graph again, so that Python calls it as it did the original.

Sessions keep running the flat main graph. Each of Python's functions calls a copy of its part of
that, and captures the variables, tables and weights, which the model thus holds once.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from graphwright.analysis.reachability import ancestors
from graphwright.formats import attributes, linking, methods, object_graph, startup
from graphwright.formats.object_graph import Exports
from graphwright.formats.references import node_name
from graphwright.formats.savers import SavedResource
from graphwright.ir import Module, Node, TensorType, Value, dtypes, shapes
from graphwright.ops import OpTable
from graphwright.ops.control_flow import Call
from graphwright.ops.resource_keys import is_anonymous, resource_key
from graphwright.ops.signatures import shape_attr
from graphwright.ops.sources import Const, Placeholder
from graphwright.ops.state import Variable, makes_resource
from graphwright.passes.packaging.outlining import Outliner, OutliningError
from graphwright.protos.graph_pb2 import FunctionDef
from graphwright.protos.object_graph_pb2 import SavedObjectGraph
from graphwright.protos.saved_model_pb2 import MetaGraphDef, SignatureDef

_HOLDER = "_frozen_state"
_SMALLEST_CAPTURED_BYTES = 256
"""Smaller constants are copied. They include the shapes and axes that TensorFlow must see."""


class ObjectGraphBuilder:
    """Builds the object graph, and adds its functions to the module."""

    def __init__(
        self,
        module: Module,
        ops: OpTable,
        header: MetaGraphDef,
        exports: Exports,
        saved: Sequence[SavedResource],
    ) -> None:
        self._graph, self._exports = module.main, exports
        self._outliner = Outliner(module, ops, header.meta_info_def.stripped_op_list.op)
        self._saved = {each.node: each for each in saved}
        self._assets = {
            node_name(x.tensor_info.name): i for i, x in enumerate(header.asset_file_def)
        }
        self._initializers = [self._graph.nodes[name] for name in startup.initializers(header)]
        self._at_load = ancestors(self._initializers)
        leaves = [
            number
            for number, item in enumerate(exports.objects.nodes)
            if object_graph.functions_of(item)
            or self._graph.nodes.get(item.variable.name) in self._saved
        ]
        # A checkpoint names a variable by its position, and a model that trains will write some.
        trains = any(op.is_backward for op in module.ops())
        self.objects: SavedObjectGraph = object_graph.pruned(exports.objects, leaves, not trains)
        self.constants: list[Node] = []
        """Those of the main graph from which the loader takes captured values."""
        self._keys: dict[int, str] = {}
        self._numbers: dict[Hashable, int] = {}
        self._holder = methods.add_child(self.objects, 0, _HOLDER)
        object_graph.make_user_object(self.objects.nodes[self._holder], object_graph.LIST)

    def build(self) -> bytes:
        """Make all objects and functions, and return the checkpoint's twin of the object graph."""
        named = {x.variable.name: i for i, x in enumerate(self.objects.nodes) if x.variable.name}
        for node, saved in self._saved.items():
            self._add_variable(saved, named.get(node.name))
        groups: dict[frozenset[str], list[FunctionDef]] = {}
        for header in self._exports.headers:
            endpoint = self._exports.endpoints[header.signature.name]
            tensors = (
                x.name for side in (endpoint.inputs, endpoint.outputs) for x in side.values()
            )
            groups.setdefault(frozenset(tensors), []).append(header)
        for headers in groups.values():
            self._add_endpoints(headers)
        if self._initializers:
            self._add_initializer()
        return object_graph.for_checkpoint(self.objects, self._keys.get)

    def _add_variable(self, saved: SavedResource, number: int | None) -> None:
        node, (source, *_), _ = saved
        if node.op.name != "VarHandleOp" or source.slice or "/.ATTRIBUTES/" not in source.key:
            raise OutliningError(f"Python could not restore {node.name} from the checkpoint")
        number = methods.add_child(self.objects, self._holder) if number is None else number
        variable = self.objects.nodes[number].variable
        variable.dtype, variable.trainable = node.op.attr("dtype").code, False
        variable.name = node.name
        variable.shape.CopyFrom(attributes.to_proto(node.op.attr("shape")).shape)
        variable.ClearField("experimental_distributed_variable_components")
        self._numbers[resource_key(node)], self._keys[number] = number, source.key

    def _is_captured(self, node: Node) -> bool:
        op = node.op
        if type(op) is Const:
            is_index = op.value.dtype in (dtypes.INT32, dtypes.INT64) and op.value.size <= 1024
            is_large = op.value.stored_bytes >= _SMALLEST_CAPTURED_BYTES and not is_index
            return is_large and op.value.dtype.numpy is not None and not node.controls
        if node.inputs or not node.outputs:
            return node.name in self._assets
        if op.signature is None or isinstance(op, Call):
            return (
                len(node.outputs) == 1 and self._outliner.dtype(node.outputs[0]) is dtypes.RESOURCE
            )
        is_lasting = isinstance(op, Variable) or not is_anonymous(op) or node in self._at_load
        return node.name in self._assets or (makes_resource(op) and is_lasting)

    def _object_for(self, value: Value) -> int:
        node = value.node
        identity = resource_key(node) if makes_resource(node.op) else node
        if identity not in self._numbers:
            number = self._numbers[identity] = methods.add_child(self.objects, self._holder)
            item = self.objects.nodes[number]
            if type(node.op) is Const:
                item.constant.operation = node.name
                self.constants.append(node)
            elif node.name in self._assets:
                item.asset.asset_file_def_index = self._assets[node.name]
            else:
                item.resource.SetInParent()
                self._add_method(number, "_create_resource", [value], [])
        return self._numbers[identity]

    def _add_endpoints(self, headers: list[FunctionDef]) -> None:
        """Make one body for these functions, which differ only in the order of their tensors."""
        endpoints = [self._exports.endpoints[header.signature.name] for header in headers]
        inputs = list(dict.fromkeys(self._values(endpoints[0], "inputs").values()))
        outputs = list(dict.fromkeys(self._values(endpoints[0], "outputs").values()))
        effects = [] if outputs else [self._graph.nodes[endpoints[0].outputs["effects"].name]]
        body, captured = self._outliner.outline(
            "__inference_frozen_0", inputs, outputs, effects, self._is_captured
        )
        bound = list(map(self._object_for, captured))
        for header, endpoint in zip(headers, endpoints, strict=True):
            positions = {x: index for index, x in self._values(endpoint, "inputs").items()}
            results = list(map(outputs.index, self._values(endpoint, "outputs").values()))
            stated = {
                index: x.node.op.attr("shape")
                for x, index in positions.items()
                if _is_narrowed(x.node, header, index)
            }
            self._outliner.wrap(header, body, [positions[x] for x in inputs], results, stated)
            self.objects.concrete_functions[header.signature.name].bound_inputs[:] = bound

    def _values(self, endpoint: SignatureDef, side: str) -> dict[int, Value]:
        infos = getattr(endpoint, side)
        indices = sorted(int(key) for key in infos if key.isdecimal())
        return {index: linking.find_value(self._graph, infos[str(index)].name) for index in indices}

    def _add_initializer(self) -> None:
        """The loader initializes each resource once all exist, so one of them does it for all."""
        for node in self._graph.nodes.values():
            if node in self._at_load and self._is_captured(node):
                self._object_for(node.outputs[0])
        resources = [i for i, item in enumerate(self.objects.nodes) if item.HasField("resource")]
        owner = resources[-1] if resources else methods.add_child(self.objects, self._holder)
        self.objects.nodes[owner].resource.SetInParent()
        self._add_method(owner, "_initialize", [], self._initializers)

    def _add_method(self, owner: int, name: str, outputs: list[Value], effects: list[Node]) -> None:
        function, captured = self._outliner.outline(
            f"__inference{name}_0",
            [],
            outputs,
            effects,
            lambda n: not outputs and self._is_captured(n),
        )
        bound = list(map(self._object_for, captured))
        result = TensorType(dtypes.RESOURCE, ()) if outputs else None
        methods.add_method(self.objects, owner, name, function.name, bound, result=result)


def _is_narrowed(placeholder: Node, header: FunctionDef, index: int) -> bool:
    """Whether --shape has promised more of an input than Python checks."""
    if not isinstance(placeholder.op, Placeholder):
        return False
    traced = shape_attr(header.arg_attr[index].attr["_output_shapes"].list.shape[0]).dims
    stated: shapes.Shape | None = placeholder.op.attr("shape").dims
    return shapes.join_shapes(traced, stated) != stated
