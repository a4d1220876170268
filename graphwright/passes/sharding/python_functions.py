"""Lowers the functions through which Python runs a SavedModel's signatures.

Python has one `tf.Variable` for each variable, which a program may assign or restore at any time.
A mirror would miss that. So the variable stays single, and the replicas read it in each step.
Only a sharded one is replaced, by an object that holds its shards.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from graphwright.analysis import calls
from graphwright.analysis.compilation import MUST_COMPILE
from graphwright.analysis.effects import mark_taints
from graphwright.formats import object_graph
from graphwright.ir import Function, Graph, Module, Node, ShapeAttr, TensorType, Value, dtypes
from graphwright.ir.module import referenced_names
from graphwright.ops.control_flow import Call
from graphwright.ops.families import Forwarding
from graphwright.ops.sources import FunctionBoundary, NoOp
from graphwright.ops.state import OptimizerUpdate
from graphwright.passes.functions import copying, resolution
from graphwright.passes.sharding import direct, host_placement, lowering, preparation, request
from graphwright.passes.sharding.partition import remove_unneeded
from graphwright.passes.sharding.python_shards import ShardedObjects
from graphwright.passes.sharding.shardings import Sharded
from graphwright.passes.sharding.unrolling import copy_name
from graphwright.protos.object_graph_pb2 import SavedObjectGraph
from graphwright.rewrite import Context, edits
from graphwright.support.phrases import listing

HELD_BY_PYTHON = "Python holds its variable"
_OF_JIT_COMPILE = MUST_COMPILE, "_noinline"


class PythonFunctions:
    """The signatures' functions. Make this while the main graph still calls them."""

    def __init__(self, context: Context, objects: SavedObjectGraph) -> None:
        self._context, self._workspace, self._objects = context, context.workspace, objects
        self._steps: dict[Function, None] = {}
        self._wrappers: dict[Function, Node] = {}
        """The functions that just call another, as a signature's does, with that call."""
        for name in object_graph.signature_functions(objects):
            function = self._concrete(name)
            while function and function not in self._wrappers:
                call = _only_call(function)
                if not (call and (callee := self._concrete(call.op.functions[0]))):
                    self._steps[function] = None
                    break
                self._wrappers[function], function = call, callee
        self._numbers: dict[Value, int] = {}
        """The object that each variable of the main graph is."""
        for node in context.graph.nodes.values():
            if isinstance(node.op, Call) and self._concrete(node.op.callee.name):
                bound = self._bound(node.op.callee.name)
                self._numbers.update(zip(node.inputs[::-1], bound[::-1], strict=False))

    def _concrete(self, name: str) -> Function | None:
        found = self._workspace.module.functions.get(name)
        return found if found and found.body and name in self._objects.concrete_functions else None

    def _bound(self, name: str) -> list[int]:
        return list(self._objects.concrete_functions[name].bound_inputs)

    def _captures(self, function: Function) -> dict[Node, int]:
        """Give the number of the object that each of the last arguments stands for."""
        pairs = zip(function.arguments[::-1], self._bound(function.name)[::-1], strict=False)
        return dict(reversed(list(pairs)))

    def lower(self, shards: Mapping[Value, Sharded]) -> None:
        """Lower each function that has a batch, or one of these variables of the main graph."""
        movable = self._movable(shards)
        graphs = {step: graph for step in self._steps if (graph := self._lowered(step, movable))}
        # Only now is anything changed, as the time may have run out.
        for step, graph in graphs.items():
            step.body = graph
            for nodes in step.arguments, step.results, step.control_results:
                nodes[:] = [graph.nodes[node.name] for node in nodes]
            self._workspace.effects.add(step)
            self._leave_uncompiled(step)
        objects = ShardedObjects(self._workspace, self._objects)
        others = {number: objects.replace(number, each) for number, each in movable.items()}
        for function in (*graphs, *reversed(self._wrappers)):
            self._pass_shards(function, others)

    def _leave_uncompiled(self, function: Function) -> None:
        """Drop `jit_compile` from a function, and from the wrappers that call it."""
        if function.attrs.get(MUST_COMPILE):
            function.attrs = {k: x for k, x in function.attrs.items() if k not in _OF_JIT_COMPILE}
        for item in self._objects.nodes:
            if function.name in item.function.concrete_functions:
                item.function.function_spec.ClearField("jit_compile")
        for wrapper, call in self._wrappers.items():
            if function.name in call.op.functions:
                context = Context(self._workspace, wrapper.graph, wrapper)
                edits.set_attrs(context, call, **{MUST_COMPILE: None})
                self._leave_uncompiled(wrapper)

    def _movable(self, shards: Mapping[Value, Sharded]) -> dict[int, Sharded]:
        """Find the sharded variables that no other of Python's functions uses."""
        lowered = {function.name for function in (*self._steps, *self._wrappers)}
        others = self._objects.concrete_functions.keys() - lowered
        taken = {number for name in others for number in self._bound(name)}
        for slot in (slot for item in self._objects.nodes for slot in item.slot_variables):
            taken |= {slot.slot_variable_node_id, slot.original_variable_node_id}
        found = {x: self._numbers[x] for x in shards if x.is_handle and x in self._numbers}
        found = {value: number for value, number in found.items() if number not in taken}
        for update in {u for x in found for u in x.users if isinstance(u.op, OptimizerUpdate)}:
            if any(value.is_handle and value not in found for value in update.inputs):
                found = {x: number for x, number in found.items() if x not in update.inputs}
        if whole := [value.node.name for value in shards if value not in found]:
            self._workspace.warn(
                f"under tf.saved_model.load, {listing(whole)} will not be sharded: only a variable "
                "is, and only if no function but the signatures needs it whole"
            )
        return {number: shards[value] for value, number in found.items()}

    def _lowered(self, function: Function, movable: Mapping[int, Sharded]) -> Graph | None:
        workspace, captures = self._workspace, self._captures(function)
        context = Context(workspace, function.graph, function, fired=self._context.fired)
        assumed = {
            node.outputs[0]: TensorType(dtypes.RESOURCE, (), held=held)
            for node, number in captures.items()
            if (held := object_graph.variable_type(self._objects, number))
        }
        for node, known in zip(
            function.arguments, calls.traced_types(function) or (), strict=False
        ):
            workspace.inference.declared[node] = [known]
            workspace.inference.refresh(node)
        fed = [node for node in function.arguments if node not in captures]
        batch = request.batch_feeds(fed) if workspace.options.splits_batch else []
        shards = {node.outputs[0]: movable[i] for node, i in captures.items() if i in movable}
        if not (batch or shards):
            return None
        calls.keep_result_shapes(function)
        mark_taints(function.graph, workspace.effects, function.arguments)
        nest = preparation.flattened(context, assumed)
        batches = preparation.simplify(nest, assumed, fed, batch, shards)
        hosted = host_placement.on_host(nest) | dict.fromkeys(fed, "it is fed")
        hosted |= {node: HELD_BY_PYTHON for node, i in captures.items() if i not in movable}
        plan = lowering.planned(nest, batches, hosted, batch, shards)
        graph = lowering.for_replicas(plan, fed)
        for each in (graph, *_called(workspace.module, graph)):
            direct.replace_collectives(each, workspace.ops)
        remove_unneeded(graph)
        return graph

    def _pass_shards(self, function: Function, others: Mapping[int, list[int]]) -> None:
        """Append an argument for each shard but the first, which takes the variable's place."""
        workspace, graph, added = self._workspace, function.graph, {}
        for node, number in self._captures(function).items():
            for replica, shard in enumerate(others.get(number, ()), 1):
                if found := graph.nodes.get(copy_name(node, replica)):
                    function.arguments.append(found)
                else:
                    copying.add_argument(workspace, function, "shard", dtypes.RESOURCE)
                added[shard] = function.arguments[-1].outputs[0]
                graph.set_extras(node, None)  # They state the whole shape.
        self._objects.concrete_functions[function.name].bound_inputs.extend(added)
        if added and type(stated := function.attrs.get("_input_shapes")) is tuple:
            function.attrs = {
                **function.attrs,
                "_input_shapes": stated + (ShapeAttr(()),) * len(added),
            }
        if added and (call := self._wrappers.get(function)):
            assert isinstance(call.op, Call)
            callee = workspace.module.functions[call.op.callee.name]
            extra = [added[number] for number in self._bound(callee.name) if number in added]
            op = workspace.effects.annotate(resolution.call_of(workspace, call.op, callee))
            graph.set_op(call, op, call.extras)
            graph.set_inputs(call, [*call.inputs, *extra])


def _only_call(function: Function) -> Node | None:
    idle = FunctionBoundary | Forwarding | NoOp
    working = [node for node in function.graph.nodes.values() if not isinstance(node.op, idle)]
    return working[0] if len(working) == 1 and isinstance(working[0].op, Call) else None


def _called(module: Module, graph: Graph) -> Iterator[Graph]:
    names = calls.CallGraph(module).reachable(referenced_names(graph), companions=False)
    return (body for name in sorted(names) if (body := module.functions[name].body))
