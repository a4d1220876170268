"""Differentiates a node by the gradient that the model gives it, and not by its ops.

That is `tf.custom_gradient`, a `gradient_override_map`, or a function's gradient in the library.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.analysis.subgraph import Subgraph
from graphwright.executors.xla import derivatives, failures, staging
from graphwright.executors.xla.arrays import is_inexact
from graphwright.executors.xla.schedule import TraceSchedule
from graphwright.executors.xla.values import (
    FAILURE,
    Composite,
    Handle,
    NeedsValueError,
    Operand,
    Traced,
)
from graphwright.formats.gradients import Returned, StoredGradient
from graphwright.ir import FunctionRef, Node, Op, Value
from graphwright.ops.control_flow import Call
from graphwright.support.errors import RunError

if TYPE_CHECKING:
    from graphwright.executors.xla.tracing import Trace, TraceContext


class UnusableError(Exception):
    """A node has a custom gradient that cannot be computed."""


class GradientFunction(NamedTuple):
    """A function of the gradients of a node's outputs, and then of what it captures."""

    context: TraceContext
    schedule: TraceSchedule
    captures: Sequence[Value | Operand]
    returns: Sequence[Returned]
    """For each operand of the node."""
    variables: Mapping[str, Operand] = MappingProxyType({})
    """Values for those that the model's state lacks."""


def override(op: Op) -> str | None:
    """Name the gradient that replaces the op's own, if one does."""
    name: str = op.attr("_gradient_op_type") or op.name
    # Python gives every call a gradient name of this form, which stands for the usual gradient.
    return None if name == op.name or name.startswith("PartitionedCall") else name


def attached(
    trace: Trace, node: Node, operands: Sequence[Operand], results: list[Operand], is_on_host: bool
) -> list[Operand]:
    """Give the node's results its custom gradient, or on the host TensorFlow's, if there is one."""
    op, module, options = node.op, trace.context.schedules.module, trace.context.options
    name, known = override(op), options.gradients or {}
    library = module.gradients.get(op.callee.name) if isinstance(op, Call) else None
    if not (name or library or (is_on_host and options.live)):
        return results
    # The gradient of a handle is that of its variable.
    inputs = [trace.state.get(x.name) if isinstance(x, Handle) else x for x in operands]
    moves = any(isinstance(x, jax.core.Tracer) and is_inexact(x) for x in staging.leaves(inputs))
    if not (moves and any(map(is_inexact, staging.leaves(results)))):
        return results
    try:
        if name == "Identity" and len(operands) == len(results) == 1:
            return _passed_through(inputs[0], results[0])
        if library and not name:
            function, leading = _stored(trace, node, StoredGradient(library)), operands
        elif options.live:
            function, leading = options.live.gradient(node), ()
        elif name and name in known:
            function, leading = _stored(trace, node, known[name]), ()
        else:
            raise UnusableError(
                f"the file lacks its custom gradient {name!r}. Only a SavedModel stores one, "
                "unless it was saved with experimental_custom_gradients=False"
            )
        return _Backward(trace, node, function, leading).of(inputs, results)
    except UnusableError as error:
        reason = trace.describe(node, error)
        return derivatives.without_derivative(reason, results, list(staging.leaves(inputs)))


def _stored(trace: Trace, node: Node, stored: StoredGradient) -> GradientFunction:
    schedules = trace.context.schedules
    if not ((function := schedules.module.functions.get(stored.function)) and function.body):
        raise UnusableError(f"its gradient function {stored.function!r} cannot be read")
    schedule = schedules.of_call(node.op, FunctionRef(stored.function))
    returns = stored.returns or (Returned.TENSOR,) * len(node.inputs)
    return GradientFunction(trace.context, schedule, stored.captures, returns)


def _passed_through(x: Operand, y: Operand) -> list[Operand]:
    if not (is_inexact(x) and is_inexact(y)):
        return [derivatives.constant(y)]
    if x.shape != y.shape:
        raise UnusableError("it has the gradient of an Identity, but changes the shape")
    return [derivatives.straight_through(y, x)]


class _Backward:
    """The call of a gradient function. Raises `UnusableError` if it does not fit the node."""

    def __init__(
        self, trace: Trace, node: Node, function: GradientFunction, leading: Sequence[Operand]
    ) -> None:
        self._function, self._name = function, trace.context.schedules.names[node]
        self._new_trace, self._context = type(trace), trace.context
        schedule, self._returns = function.schedule, function.returns
        takes = len(leading) + len(node.outputs) + len(function.captures)
        counts = len(schedule.parameters), len(schedule.results), len(node.inputs)
        if counts != (takes, sum(self._returns), len(self._returns)):
            raise UnusableError("its gradient function does not fit it")
        sources = [_source(trace, value) for value in function.captures]
        self._schedules = [schedule for schedule, _ in sources]
        state = {**function.variables, **trace.state}
        saved = trace.is_active(), leading, state, trace.weights, [x for _, x in sources]
        self._template = staging.template_of(saved)
        self._residuals = staging.carried(self._template, saved)

    def of(self, inputs: Sequence[Operand], results: Sequence[Operand]) -> list[Operand]:
        """Give the results this gradient by the inputs."""
        wanted = [kind and is_inexact(x) for kind, x in zip(self._returns, inputs, strict=True)]
        if any(isinstance(x, Composite) for x in results):
            raise UnusableError("a custom gradient of a list or a string is not supported")
        chosen = [jnp.asarray(x) for x in itertools.compress(inputs, wanted)]
        axes = staging.varying_axes((chosen, results, self._residuals))
        chosen = [staging.Slot(x.shape, x.dtype, axes).fit(x) for x in chosen]
        slots = staging.template_of(chosen)
        # JAX calls `backward` when this trace is over, so it must not hold on to tracers.
        residuals, self._residuals = self._residuals, []
        outputs = staging.template_of(results := staging.varying_along(axes, results))
        identity = jax.custom_vjp(lambda floats, inputs, residuals: floats)

        def backward(residuals: list[Traced], arriving: list[Traced]) -> Any:
            supply = map(jnp.conj, arriving)  # TensorFlow's gradients are the conjugates of JAX's.
            complete = [next(supply) if is_inexact(y) else _no_gradient(y) for y in outputs]
            found = itertools.compress(self._run(residuals, complete), wanted)
            return None, list(map(self._dense, found, slots)), None

        identity.defvjp(lambda *arrays: (identity(*arrays), arrays[2]), backward)
        return derivatives.replacing_floats(results, lambda ys: identity(ys, chosen, residuals))

    def _run(self, residuals: list[Traced], arriving: list[Operand]) -> Iterator[list[Operand]]:
        """Trace the function, and yield its tensors for each operand of the node."""
        is_active, leading, state, weights, sources = staging.filled(self._template, residuals)
        state, context = state | {FAILURE: np.int32(0)}, self._function.context
        trace = self._new_trace(self._context, state, weights)
        if not isinstance(is_active, np.generic):
            trace.enclosing = (is_active,)
        try:
            pairs = zip(self._schedules, sources, strict=True)
            captured = [(trace.run(each, xs) if each else xs)[0] for each, xs in pairs]
            if context is not self._context:
                trace.context, trace.weights, trace.state[FAILURE] = context, {}, np.int32(0)
            tensors = trace.run(self._function.schedule, [*leading, *arriving, *captured])
        except NeedsValueError as error:
            raise self._error(f"cannot be traced: {error}") from None
        variables = {x.name for x in (*leading, *captured) if isinstance(x, Handle)}
        if written := sorted(k for k in variables if trace.state.get(k) is not state.get(k)):
            raise self._error(f"writes the variable {written[0]!r}, but a JAX function is pure")
        results = iter(failures.unless_failed(context, trace.state[FAILURE], tensors))
        return (list(itertools.islice(results, count)) for count in self._returns)

    def _dense(self, tensors: list[Operand], slot: staging.Slot) -> Traced:
        gradient = jnp.asarray(tensors[0], slot.dtype).conj()
        if len(tensors) == Returned.INDEXED_SLICES:
            return jnp.zeros(slot.shape, slot.dtype).at[tensors[1]].add(gradient)
        if gradient.shape != slot.shape:
            raise self._error(f"gives the shape {gradient.shape} for an operand of {slot.shape}")
        return slot.fit(gradient)

    def _error(self, reason: str) -> RunError:
        return RunError(f"the custom gradient of node {self._name!r} {reason}")


def _no_gradient(y: Operand) -> Operand:
    return y if isinstance(y, Handle) or y.dtype == object else jnp.zeros(y.shape, y.dtype)


def _source(trace: Trace, value: Value | Operand) -> tuple[TraceSchedule | None, list[Operand]]:
    """Schedule a captured value from those already traced, as only the gradient may need it."""
    if not isinstance(value, Value):
        return None, [value]
    for scope in reversed(trace.scopes):
        if (graph := scope.graph) and graph.nodes.get(value.node.name) is value.node:
            there = {v: x for v, x in scope.values.items() if x is not None}
            schedule = TraceSchedule.of(Subgraph(graph, there, [value]))
            read = dict.fromkeys((value, *(v for node in schedule.order for v in node.inputs)))
            given = tuple(v for v in read if v in there)
            return schedule._replace(parameters=given), [there[v] for v in given]
    raise UnusableError(f"its custom gradient reads {value!r} of a function that is not running")


def captured_nodes(nodes: Iterable[Node], gradients: Mapping[str, StoredGradient]) -> list[Node]:
    """List the nodes whose outputs the custom gradients of these nodes capture."""
    used = (gradients[name] for node in nodes if (name := override(node.op) or "") in gradients)
    return [value.node for stored in used for value in stored.captures]
