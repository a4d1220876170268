"""Walks a graph once, and calls each node's lowering. Variables are threaded through as values."""

from __future__ import annotations

import contextlib
import functools
import itertools
import operator
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.executors.interface import CancelledError
from graphwright.executors.xla import (
    callbacks,
    clusters,
    custom_gradients,
    derivatives,
    sizes,
    staging,
)
from graphwright.executors.xla.arrays import is_inexact, is_known, is_static
from graphwright.executors.xla.host import HostRunner
from graphwright.executors.xla.schedule import (
    OpGroup,
    Rendezvous,
    Schedules,
    TpuCluster,
    TraceSchedule,
)
from graphwright.executors.xla.scopes import Condition, Predicated, Scope, origins
from graphwright.executors.xla.table import LOWERINGS, Lowering, Site
from graphwright.executors.xla.values import FAILURE, Handle, NeedsValueError, Operand
from graphwright.formats.gradients import StoredGradient
from graphwright.ir import Effect, FunctionRef, Node, Op, Shape, Unsupported, Value
from graphwright.ops.control_flow import DirectCall, Merge
from graphwright.ops.sources import Identity, IdentityN
from graphwright.support.errors import RunError

_MAX_FOLDED_ELEMENTS = 1024
_MAX_CALL_DEPTH = 64
_BAD_OPERANDS = (ValueError, TypeError, IndexError, ArithmeticError, NotImplementedError)


class LiveGraph(Protocol):
    """What TensorFlow can tell of the nodes, if the model is one of its functions in memory."""

    def gradient(self, node: Node) -> custom_gradients.GradientFunction:
        """Trace a node's gradient."""

    def result_shapes(self, node: Node) -> list[Shape | None]:
        """Give the shapes that it has inferred, or been told."""


@dataclass(frozen=True)
class TraceOptions:
    """How checks, effects and ops without a lowering are traced."""

    checks_operands: bool = True
    """Whether to fail where TensorFlow's CPU does: at a bad index, or an integer divided by 0."""
    keeps_effects: bool = True
    """Whether Assert, CheckNumerics and Print do anything."""
    orders_effects: bool = True
    changes_tables: bool = False
    """Whether mutable tables may change, as in a session. If not, they are constants."""
    calls_back: bool = False
    """Whether compiled code may ask the host for the result of an op."""
    host_results: Mapping[str, Any] = field(default_factory=dict)
    """By a node's name, the declared shapes and dtypes of those results."""
    is_cancelled: Callable[[], bool] | None = None
    mesh: Any = None
    """The devices for the replicas of TPU clusters, if there are enough."""
    gradients: Mapping[str, StoredGradient] | None = None
    """The model's custom gradients. None if JAX will not differentiate the step."""
    live: LiveGraph | None = None


@dataclass
class TraceContext:
    """What all traces of one step share."""

    schedules: Schedules
    fetched: Container[Value]
    host: HostRunner
    options: TraceOptions
    failures: dict[str, int] = field(default_factory=dict)
    """The message of each check, with its number."""

    def failure(self, number: int) -> RunError:
        """Make the error of the check with this number."""
        return RunError(list(self.failures)[number - 1])


def lowering_of(op: Op) -> Lowering | None:
    """Look up an op's lowering."""
    name = "PartitionedCall" if isinstance(op, DirectCall) else op.name
    return LOWERINGS.get(name) if op.signature else None


def all_of(predicates: Iterable[Operand]) -> Operand:
    """Combine predicates by logical and."""
    return functools.reduce(operator.and_, predicates, np.True_)


class Trace:
    """The tracing of one graph and its callees, with the variables as they stand."""

    def __init__(
        self, context: TraceContext, state: Mapping[str, Operand], weights: Mapping[str, Operand]
    ) -> None:
        self.context = context
        self.state = dict(state)
        """The variables and counters by name. A variable that is not initialized is None."""
        self.weights = weights
        """Values that replace the constants of these names."""
        self.condition: Condition = {}
        """Both sides of a Switch are computed, so effects have to heed this."""
        self.enclosing: tuple[Operand, ...] = ()
        """The predicates of enclosing XLA branches and loops, whose bodies `vmap` always runs."""
        self.scopes: tuple[Scope, ...] = ()
        """One for each graph that is running, innermost last."""
        self.replica: Operand = None
        """Within a TPU cluster, the number of the replica."""
        self.is_replay = False
        """Whether a backward pass is recomputing what has run, and has printed, already."""

    def fork(self, state: Mapping[str, Operand], *predicates: Operand) -> Trace:
        """Start the trace of a branch or a loop body, which runs where the predicates hold."""
        other = Trace(self.context, state, self.weights)
        other.condition, other.scopes, other.replica = self.condition, self.scopes, self.replica
        other.enclosing, other.is_replay = (*self.enclosing, *predicates), self.is_replay
        return other

    def is_active(self) -> Operand:
        """Compute whether TensorFlow would run this node: it is alive, and no check failed."""
        return all_of([self.state[FAILURE] == 0, *self.condition.values(), *self.enclosing])

    def read(self, handle: Handle) -> Operand:
        """Return a variable's current value."""
        if (value := self.state.get(handle.name)) is None:
            raise ValueError(f"the variable {handle.name!r} is not initialized")
        return value

    def write(self, name: str, value: Operand) -> None:
        """Set an entry of the state, if the current condition holds."""
        if self.context.options.gradients is not None:
            value = derivatives.assigned(self.state.get(name), value)
        if self.condition:
            old = self.state[name]
            if old is None:
                raise NeedsValueError(*self.condition.values())
            staging.joined(old, value)
            value = jnp.where(all_of(self.condition.values()), value, old)
        self.state[name] = value

    def check(self, node: Node, holds: Operand, otherwise: str) -> None:
        """Fail the run with this message unless all of `holds` is true."""
        holds = holds.all()
        if is_known(holds) and holds:
            return
        if is_known(holds) and not (self.condition or self.enclosing):
            raise ValueError(otherwise)
        failures = self.context.failures
        number = failures.setdefault(self.describe(node, otherwise), len(failures) + 1)
        first = ~holds & self.is_active()
        self.state[FAILURE] = jnp.where(first, np.int32(number), self.state[FAILURE])

    def describe(self, node: Node, reason: object) -> str:
        """Word an error that names the node."""
        return f"node {self.context.schedules.names[node]!r} ({node.op.name}): {reason}"

    def call(
        self, caller: Op, function: FunctionRef, arguments: Sequence[Operand]
    ) -> list[Operand]:
        """Trace a function's body inline."""
        if len(self.scopes) > _MAX_CALL_DEPTH:
            raise NeedsValueError(why="functions call each other too deeply")
        return self.run(self.context.schedules.of_call(caller, function), arguments)

    def run(
        self, schedule: TraceSchedule, arguments: Sequence[Operand], dereferences: bool = True
    ) -> list[Operand]:
        """Trace a schedule's nodes and return its results, by default with references read."""
        values = dict(zip(schedule.parameters, arguments, strict=True))
        scope = Scope(schedule.graph, values, self.condition)
        self.scopes, is_cancelled = (*self.scopes, scope), self.context.options.is_cancelled
        try:
            for node in schedule.order:
                if is_cancelled and is_cancelled():
                    raise CancelledError
                if (group := schedule.groups.get(node)) is None:
                    self._visit(node, scope)
                elif node is group.nodes[0]:
                    self._visit_group(group, scope)
        except NeedsValueError as error:
            error.node = error.node or node
            error.needed = origins(node, error.needed, values, schedule)
            raise
        finally:
            self.condition, self.scopes = scope.outer, self.scopes[:-1]
        if not dereferences:
            return [values[value] for value in schedule.results]
        return [self._result(v, values[v], scope.condition_of([v])) for v in schedule.results]

    def _result(self, value: Value, result: Operand, condition: Condition | None) -> Operand:
        dead = "it lies on a branch that was not taken"
        try:
            if condition is None:
                raise ValueError(dead)
            if own := [p for key, p in condition.items() if key not in self.condition]:
                self.check(value.node, all_of(own), dead)
            return self.read(result) if type(result) is Handle and result.is_ref else result
        except ValueError as error:
            raise RunError(f"cannot fetch {value!r}: {error}") from None

    def _visit(self, node: Node, scope: Scope) -> None:
        operands = [scope.values[value] for value in node.inputs]
        condition = scope.condition_of((*node.inputs, *node.controls))
        if is_merge := isinstance(node.op, Merge):
            operands = [Predicated(scope.values[v], scope.condition_of([v])) for v in node.inputs]
            condition = scope.outer
        results: list[Operand] = [None] * len(node.outputs)
        if condition is not None:
            self.condition = condition
            results = self._evaluate(node, operands)
        for value, result in zip(node.outputs, results, strict=False):
            result = result if type(result) is Predicated else Predicated(result, condition)
            if value not in scope.values:
                scope.values[value] = result.value
                scope.record(value, result.condition)
        scope.record(node, results[0].condition if is_merge else condition)

    def _visit_group(self, group: OpGroup, scope: Scope) -> None:
        sources: list[Value | Node] = [control for n in group.nodes for control in n.controls]
        condition = scope.condition_of([*sources, *(x for n in group.nodes for x in n.inputs)])
        results: list[Operand] = [None] * len(group.outputs)
        if condition is not None:
            self.condition, operands = condition, [scope.values[value] for value in group.inputs]
            try:
                if isinstance(group, TpuCluster):
                    results = clusters.run(self, group, operands)
                elif isinstance(group, Rendezvous):  # On one device, it is plain arithmetic.
                    sent = (self.read(x) if isinstance(x, Handle) else x for x in operands)
                    results = group.instance.op.exchange(group.per_member(map(jnp.asarray, sent)))
            except _BAD_OPERANDS as error:
                raise RunError(self.describe(group.nodes[0], error)) from error
        scope.values.update(zip(group.outputs, results, strict=True))
        for item in itertools.chain[Value | Node](group.nodes, group.outputs):
            scope.record(item, condition)

    def _evaluate(self, node: Node, operands: list[Operand]) -> list[Operand]:
        try:
            operands = self._dereferenced(node.op, operands)
            if self.condition and self.context.options.gradients is not None:
                operands = list(map(self._gated, operands))
            lowering = lowering_of(node.op)
            if (symbolic := sizes.folded(node.op, operands)) is not None:
                return symbolic
            if lowering is None or _has_strings(node):
                results = callbacks.on_host(Site(self, node), operands)
            else:
                results = _folded(node.op, operands) or lowering(Site(self, node), operands)
            if self.context.options.gradients is None:
                return results
            return custom_gradients.attached(self, node, operands, results, lowering is None)
        except (sizes.Undecidable, AttributeError) as error:  # Shape rules take no JAX symbols.
            are_symbolic = (sizes.are_symbolic(getattr(x, "shape", ())) for x in operands)
            if isinstance(error, AttributeError) and not any(are_symbolic):
                raise
            reason = f"it needs a size that is symbolic. {str(error).splitlines()[0]}"
            raise RunError(self.describe(node, reason)) from error
        except (Unsupported, *_BAD_OPERANDS) as error:
            if self.condition or self.enclosing:  # The branch may never be taken.
                raise NeedsValueError(*self.condition.values(), why=str(error)) from None
            raise RunError(self.describe(node, error)) from error

    def _gated(self, x: Operand) -> Operand:
        """The side of a Switch that is not taken must give no gradient, not even NaN."""
        if not (isinstance(x, jax.core.Tracer) and is_inexact(x)):
            return x
        return jnp.where(all_of(self.condition.values()), x, derivatives.constant(x))

    def _dereferenced(self, op: Op, operands: list[Operand]) -> list[Operand]:
        """An Identity of a reference variable shares its buffer, so it sees later writes."""
        is_ref = [type(x) is Handle and x.is_ref for x in operands]
        if not any(is_ref) or op.name == "Identity":
            return operands
        if op.signature is not None:
            wants = [dtype.is_ref for dtype in op.input_dtypes]
            is_ref = [ref and not wanted for ref, wanted in zip(is_ref, wants, strict=True)]
        return [self.read(x) if ref else x for x, ref in zip(operands, is_ref, strict=True)]


def _has_strings(node: Node) -> bool:
    """Ops that only move data take strings too, and then run on the host."""
    if not node.op.has_kernel or isinstance(node.op, IdentityN) or type(node.op) is Identity:
        return False
    return any(value.dtype.kind == "string" for value in (*node.inputs, *node.outputs))


def _folded(op: Op, operands: list[Operand]) -> list[Operand] | None:
    """Small known values go through the op's own kernel, and so stay known."""
    if op.effect is not Effect.NONE or not op.has_kernel:
        return None
    if all(is_static(x) and x.size <= _MAX_FOLDED_ELEMENTS for x in operands):
        with contextlib.suppress(Unsupported, *_BAD_OPERANDS), np.errstate(all="ignore"):
            results = op.outputs_for(*map(np.asarray, operands))
            if all(x.size <= _MAX_FOLDED_ELEMENTS for x in results):
                return results
    return None
