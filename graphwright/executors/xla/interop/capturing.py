"""Reads a concrete function of TensorFlow's as a program, and traces its gradients on demand."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import tensorflow as tf
from tensorflow.python.framework.ops import get_gradient_function

from graphwright.analysis.program import Program
from graphwright.executors.xla.custom_gradients import GradientFunction, UnusableError
from graphwright.executors.xla.function import PureStep
from graphwright.executors.xla.interop.resources import Variables, as_array, handle_of, static_table
from graphwright.executors.xla.tracing import TraceOptions
from graphwright.executors.xla.values import Handle
from graphwright.formats import linking, loading
from graphwright.formats.gradients import Returned
from graphwright.ir import Array, Node, Shape, Value
from graphwright.ops.vocabularies import Entries


class Capturer(NamedTuple):
    """What a function and its gradients share."""

    variables: Variables
    options: TraceOptions
    host: str
    has_64_bits: bool
    """The caller's setting of JAX, which a function that holds jax2tf depends on."""

    def capture(self, function: Callable[..., Any], specs: Sequence[Any]) -> CapturedFunction:
        """Trace a function in a thread of its own, where neither JAX nor TensorFlow is tracing."""

        def trace() -> Any:
            with jax.enable_x64(self.has_64_bits):
                try:
                    return tf.function(function, autograph=False).get_concrete_function(*specs)
                except tf.errors.OperatorNotAllowedInGraphError:  # `if` or `for` has met a tensor.
                    return tf.function(function, autograph=True).get_concrete_function(*specs)

        with futures.ThreadPoolExecutor(1, "graphwright") as pool:
            return CapturedFunction(pool.submit(trace).result(), self)


class CapturedFunction:
    """A concrete function as a step, which is fed its arguments and then what it captures."""

    def __init__(self, function: Any, capturer: Capturer) -> None:
        self._function, self._capturer, self._variables = function, capturer, capturer.variables
        graph = function.graph
        self._tables: dict[str, Entries] = {}
        owners = {id(handle_of(variable)): variable for variable in graph.variables}
        self.captures = [self._captured(x, owners) for x in function.captured_inputs]
        """Handles, arrays, and for a gradient also tensors of the function that it belongs to."""
        graph_def = graph.as_graph_def()
        graph_def.node.add(name=(end := graph.unique_name("end")), op="NoOp")
        graph_def.node[-1].input.extend(f"^{op.name}" for op in graph.control_outputs)
        program = Program.of(loading.load(graph_def))
        program.origin, self._module = "the function", program.module
        fetches = [*(y.name for y in graph.outputs), f"^{end}"]
        subgraph = program.subgraph((x.name for x in graph.inputs), fetches)
        options = replace(capturer.options, gradients={}, live=self)
        self._gradients: dict[Node, GradientFunction] = {}
        self.step = PureStep(program, subgraph, options, capturer.host)
        self.step.traced.context.host.tables |= self._tables

    def _captured(self, tensor: Any, owners: dict[int, Any]) -> Any:
        if tf.is_symbolic_tensor(tensor):
            return tensor
        if id(tensor) in owners:
            return Handle(self._variables.add(owners[id(tensor)]))
        if tensor.dtype in (tf.resource, tf.variant):
            self._tables[name := f":table_{id(tensor)}"] = static_table(tensor)
            return Handle(name)
        return as_array(tensor)

    def variables(self) -> dict[str, Array]:
        """Read the variables that it captures."""
        return {
            x.name: self._variables.read(x.name)
            for x in self.captures
            if type(x) is Handle and x.name not in self._tables
        }

    @functools.cached_property
    def _graphs(self) -> dict[str, Any]:
        """TensorFlow's graph of each function in the library. That of the main one is under ""."""
        library = self._function.graph._functions
        found = {name: getattr(each, "graph", None) for name, each in library.items()}
        return {"": self._function.graph, **found}

    def _operation(self, node: Node) -> Any:
        owner, _, name = self.step.schedules.names[node].rpartition(":")
        return self._graphs[owner].get_operation_by_name(name)

    def result_shapes(self, node: Node) -> list[Shape | None]:
        """Give the shapes that TensorFlow has inferred, or been told."""
        found = (y.shape for y in self._operation(node).outputs)
        return [None if shape.rank is None else tuple(shape) for shape in found]

    def gradient(self, node: Node) -> GradientFunction:
        """Trace the gradient that TensorFlow has for a node, once."""
        if node not in self._gradients:
            self._gradients[node] = self._gradient(node)
        return self._gradients[node]

    def _gradient(self, node: Node) -> GradientFunction:
        returns: list[Returned] = []

        def gradient(*arriving: Any) -> list[Any]:
            rule = get_gradient_function(op)
            found = tf.nest.flatten(rule(op, *arriving)) if rule else [None] * len(op.inputs)
            returns[:] = (Returned.NOTHING if dx is None else Returned.TENSOR for dx in found)
            pairs = [
                (tf.convert_to_tensor(dx), x)
                for dx, x in zip(found, op.inputs, strict=True)
                if dx is not None
            ]
            for dx, x in pairs:
                dx.set_shape(x.shape)
            return [dx for dx, _ in pairs]

        try:
            op = self._operation(node)
            inner = self._capturer.capture(
                gradient, [tf.TensorSpec(y.shape, y.dtype) for y in op.outputs]
            )
        except Exception as error:  # It is the user's code, and the gradient may never be needed.
            raise UnusableError(f"its gradient cannot be traced: {error}") from error
        captures = [self._value(x) if tf.is_tensor(x) else x for x in inner.captures]
        step = inner.step.traced
        return GradientFunction(step.context, step.schedule, captures, returns, inner.variables())

    def _value(self, tensor: Any) -> Value:
        owner = next((name for name, graph in self._graphs.items() if graph is tensor.graph), None)
        if owner is None:
            raise UnusableError(f"its gradient reads {tensor.name!r} of another function")
        if not owner:
            return linking.find_value(self._module.main, tensor.name)
        function = self._module.functions[owner]
        arguments = zip(tensor.graph.inputs, function.arguments, strict=True)
        argument = next((node.outputs[0] for x, node in arguments if x is tensor), None)
        return argument or linking.find_value(function.graph, tensor.name)
