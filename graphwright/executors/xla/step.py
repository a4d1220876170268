"""Traces a subgraph as a pure function of its feeds, its variables and its weights."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from graphwright.analysis import collectives
from graphwright.analysis.subgraph import Subgraph
from graphwright.executors import feeding
from graphwright.executors.xla import custom_gradients, lowerings  # noqa: F401 (it fills the table)
from graphwright.executors.xla.arrays import is_float, is_known
from graphwright.executors.xla.host import HostRunner
from graphwright.executors.xla.schedule import Rendezvous, Schedules, TraceSchedule
from graphwright.executors.xla.tracing import Trace, TraceContext, TraceOptions
from graphwright.executors.xla.values import (
    FAILURE,
    START,
    Composite,
    Handle,
    LazyString,
    NeedsValueError,
    Operand,
)
from graphwright.ir import Array, Tensor
from graphwright.ir.graph import topological_order
from graphwright.ops.random import Sample
from graphwright.ops.state import Variable
from graphwright.support.errors import InputError, RunError

_SMALL = 16
"""The most elements of a value that is compiled in because a shape needs it."""


class Inputs(NamedTuple):
    """The arguments of a step."""

    feeds: Sequence[Operand]
    state: Mapping[str, Operand]
    """The variables, and the positions of random ops in their streams."""
    weights: Mapping[str, Operand]
    """Values for constants, by their unique names."""


class StepResult(NamedTuple):
    """The fetched values, and the new state."""

    results: list[Operand]
    changes: dict[str, Operand]
    """The entries of the state that were written."""


class _Fixed(NamedTuple):
    """A feed whose value is compiled in, in the form of a key to JAX's cache."""

    position: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    content: bytes


def _require_rendezvous(schedule: TraceSchedule) -> None:
    """Raise unless all members of each collective are known, and in this graph."""
    groups = dict.fromkeys(schedule.groups.values())
    instances = [group.instance for group in groups if isinstance(group, Rendezvous)]
    if instances:
        needed, order = set(schedule.order), topological_order(schedule.order)
        collectives.require_no_deadlock([node for node in order if node in needed])
    for instance in instances:
        if instance.is_computed or not instance.is_complete:
            raise InputError(
                f"the xla executor cannot find all members of {instance}: its keys must be "
                "constants, and the members in one graph or function. `optimize` inlines calls"
            )


class TracedStep:
    """A subgraph as a function for `jax.jit`. A step is TensorFlow's word for one run."""

    def __init__(
        self, schedules: Schedules, subgraph: Subgraph, host: HostRunner, options: TraceOptions
    ) -> None:
        feeding.require_feeds(subgraph)
        self.schedule = TraceSchedule.of(subgraph)
        for schedule in schedules.with_callees(self.schedule):
            _require_rendezvous(schedule)
        self.names, handles = schedules.reachable(self.schedule), schedules.handles
        self.context = TraceContext(schedules, self.schedule.results, host, options)
        used = *self.names, *custom_gradients.captured_nodes(self.names, options.gradients or {})
        self.variables = {handles[n].name: n for n in used if isinstance(n.op, Variable)}
        self.counters = [name for node, name in self.names.items() if isinstance(node.op, Sample)]
        self.jitted = jax.jit(self._with_fixed, static_argnums=(0, 1))
        self._fixed_feeds: set[int] = set()
        self._fixed_weights: frozenset[str] = frozenset()

    def constants(self, wanted: Callable[[Tensor], bool]) -> dict[str, Array]:
        """Find the float constants that may be passed as arguments, and not compiled in."""
        found = {name: n.op.attr("value") for n, name in self.names.items() if n.op.name == "Const"}
        return {name: t.array for name, t in found.items() if t.dtype.is_float and wanted(t)}

    def evaluate(self, inputs: Inputs) -> StepResult:
        """Trace the step. Outside `jit` this runs op by op, and every value is known."""
        blank = dict.fromkeys(self.variables) | dict.fromkeys(self.counters, START)
        before = blank | dict(inputs.state) | {FAILURE: np.int32(0)}
        trace = Trace(self.context, before, inputs.weights)
        results = self.fetchable(trace.run(self.schedule, inputs.feeds))
        return StepResult(results, {k: x for k, x in trace.state.items() if x is not before[k]})

    def fetchable(self, results: Sequence[Operand]) -> list[Operand]:
        """Compute the lazy strings among the results, and refuse handles and lists."""
        for value, x in zip(self.schedule.results, results, strict=True):
            if isinstance(x, Handle | Composite) and not isinstance(x, LazyString):
                raise RunError(f"cannot fetch {value!r}: it is a {value.dtype}, not an array")
        return [self.context.host.force(x) if isinstance(x, LazyString) else x for x in results]

    def specialized(self, use: Callable[..., StepResult], inputs: Inputs) -> StepResult:
        """Call `use` with the arguments of `jitted`, making static those that shapes need.

        Raises `NeedsValueError` if a shape needs more than integer feeds and small constants.
        """
        feeds, _, weights = inputs
        while True:
            fixed = tuple(
                _Fixed(i, x.dtype, x.shape, np.asarray(x).tobytes())
                for i, x in enumerate(feeds)
                if is_known(x) and (i in self._fixed_feeds or (x.dtype == bool and not x.ndim))
            )
            taken = {item.position for item in fixed}
            free = [None if i in taken else x for i, x in enumerate(feeds)]
            try:
                return use(fixed, self._fixed_weights, inputs._replace(feeds=free))
            except NeedsValueError as error:
                arrays = {i: x for i, x in enumerate(feeds) if is_known(x) and not is_float(x)}
                sizes = {i for i in error.needed if i in arrays and arrays[i].size <= _SMALL}
                small = {k for k in error.needed if k in weights and weights[k].size <= _SMALL}
                if sizes:
                    self._fixed_feeds |= sizes
                elif small and len(small) == len(set(error.needed)):
                    self._fixed_weights |= small
                else:
                    raise

    def _with_fixed(
        self, fixed: tuple[_Fixed, ...], fixed_weights: frozenset[str], inputs: Inputs
    ) -> StepResult:
        feeds = list(inputs.feeds)
        for position, dtype, shape, content in fixed:
            feeds[position] = np.frombuffer(content, dtype).reshape(shape)
        weights = {name: x for name, x in inputs.weights.items() if name not in fixed_weights}
        try:
            return self.evaluate(Inputs(feeds, inputs.state, weights))
        except NeedsValueError as error:
            # Tracers must not leave `jit`, so a feed's position or a weight's name stands for each.
            labels = {id(x): label for label, x in (*enumerate(feeds), *weights.items())}
            error.needed = [labels.get(id(x)) for x in error.needed]
            raise
