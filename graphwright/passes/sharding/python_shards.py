"""Puts a variable's shards in its place in the object graph. Checkpoints still hold it whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphwright.formats import methods, object_graph
from graphwright.ir import DType, Node, Role, ShapeAttr, Tensor, TensorType, Value, dtypes, shapes
from graphwright.passes.functions import copying
from graphwright.passes.sharding.shardings import Sharded
from graphwright.passes.sharding.unrolling import device_of
from graphwright.protos.object_graph_pb2 import SavedObjectGraph
from graphwright.rewrite import Workspace

_SAVEABLE = ".TENSORS"
"""The key of the functions through which TensorFlow checkpoints an object."""
_HOST = "/device:CPU:0"


class ShardedObjects:
    """Edits the object graph, and adds the functions that the new objects need."""

    def __init__(self, workspace: Workspace, objects: SavedObjectGraph) -> None:
        self._workspace, self._objects = workspace, objects

    def replace(self, number: int, sharding: Sharded) -> list[int]:
        """Make a variable the resource of its first shard, and list the objects of the others."""
        objects, count = self._objects, self._workspace.options.replicas
        whole, item = object_graph.variable_type(objects, number), objects.nodes[number]
        assert whole is not None
        name, block = f"{item.variable.name}/{number}", list(shapes.all_ints(whole.shape) or ())
        block[sharding.axis] //= count
        others = [methods.add_child(objects, number, f"shard_{i}") for i in range(1, count)]
        shards = [number, *others]
        for replica, shard in enumerate(shards):
            objects.nodes[shard].resource.SetInParent()
            body = _Body(self._workspace, "create_shard")
            body.create(f"replica_{replica}/{name}", whole.with_shape(tuple(block)), replica)
            self._method(
                shard, "_create_resource", body, [], result=TensorType(dtypes.RESOURCE, ())
            )
        save, restore, destroy = (
            _Body(self._workspace, f"{verb}_shards") for verb in ("save", "restore", "destroy")
        )
        save.save(whole, sharding.axis, count)
        restore.restore(whole, sharding.axis, count)
        destroy.destroy(count)
        value = {object_graph.VALUE: whole}
        saveable = item.saveable_objects[_SAVEABLE]
        saveable.save_function = self._method(number, "_save", save, shards, result=value)
        saveable.restore_function = self._method(number, "_restore", restore, shards, taken=value)
        self._method(number, "_destroy_resource", destroy, shards)
        return others

    def _method(self, owner: int, name: str, body: _Body, bound: list[int], **types: Any) -> int:
        copying.register(self._workspace, body.function)
        self._workspace.module.exported.add(body.function.name)
        return methods.add_method(self._objects, owner, name, body.function.name, bound, **types)


class _Body:
    """One function on the shards of a variable."""

    def __init__(self, workspace: Workspace, stem: str) -> None:
        self._workspace = workspace
        self.function = copying.start(
            workspace, f"__inference_{stem}_{len(workspace.module.functions)}"
        )

    def create(self, name: str, block: TensorType, replica: int) -> None:
        """The loader saves an object once, to learn its keys, and so a shard starts as zeros."""
        device, dims = device_of(self._workspace, replica), shapes.all_ints(block.shape) or ()
        attrs = {"dtype": block.dtype, "shape": ShapeAttr(dims), "shared_name": name}
        handle = self._add("VarHandleOp", [], device, **attrs).outputs
        operands = [self._constant(np.array(dims, np.int32)), self._constant(0, block.dtype)]
        zeros = self._add("Fill", operands, device, T=block.dtype).outputs
        self._require(self._add("AssignVariableOp", [*handle, *zeros], dtype=block.dtype))
        copying.add_result(self._workspace, self.function, "handle", *handle)

    def save(self, whole: TensorType, axis: int, count: int) -> None:
        reads = (self._add("ReadVariableOp", [x], dtype=whole.dtype) for x in self._handles(count))
        parts = [*(read.outputs[0] for read in reads), self._constant(axis)]
        joined = self._add("ConcatV2", parts, _HOST, T=whole.dtype, N=count)
        copying.add_result(self._workspace, self.function, "value", *joined.outputs)

    def restore(self, whole: TensorType, axis: int, count: int) -> None:
        value = copying.add_argument(self._workspace, self.function, "value", whole.dtype)
        stated = ShapeAttr(whole.static_dims)
        checked = self._add("EnsureShape", [value], _HOST, T=whole.dtype, shape=stated).outputs
        operands = [self._constant(axis), *checked]
        parts = self._add("Split", operands, _HOST, T=whole.dtype, num_split=count).outputs
        for pair in zip(self._handles(count), parts, strict=True):
            self._require(self._add("AssignVariableOp", pair, dtype=whole.dtype))

    def destroy(self, count: int) -> None:
        for handle in self._handles(count):
            self._require(self._add("DestroyResourceOp", [handle]))

    def _handles(self, count: int) -> list[Value]:
        workspace, function = self._workspace, self.function
        return [
            copying.add_argument(workspace, function, "shard", dtypes.RESOURCE)
            for _ in range(count)
        ]

    def _constant(self, value: Any, dtype: DType = dtypes.INT32) -> Value:
        op = self._workspace.ops.constant(Tensor.of(value, dtype))
        return self.function.graph.add("Const", op).outputs[0]

    def _add(self, name: str, inputs: Sequence[Value], device: str = "", **attrs: Any) -> Node:
        return self.function.graph.add(
            name, self._workspace.ops.get(name, attrs), inputs, (), device
        )

    def _require(self, node: Node) -> None:
        node.role = Role.KEPT
        self.function.control_results.append(node)
