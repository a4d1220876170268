"""A graph's fetches as a pure function of its feeds, its variables and its weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from graphwright.analysis import collectives
from graphwright.errors import InputError, RunError
from graphwright.executors.interface import MissingOpsError
from graphwright.executors.xla import custom_gradients, lowerings, schedule  # noqa: F401 (it fills the table)
from graphwright.executors.xla.host import Host
from graphwright.executors.xla.joints import Meeting
from graphwright.executors.xla.schedule import Plan, Plans
from graphwright.executors.xla.tracing import Context, Policy, Trace, lowering_of
from graphwright.executors.xla.values import (
    FAILURE,
    START,
    Composite,
    Handle,
    NeedsValueError,
    Operand,
    Pending,
    is_float,
    is_known,
)
from graphwright.formats.gradients import StoredGradient
from graphwright.ir import Array, Node, Tensor, Value
from graphwright.ir.graph import topological_order
from graphwright.ops.collectives import Collective
from graphwright.ops.control_flow import Functional
from graphwright.ops.random import Sample
from graphwright.ops.state import Variable

Result = TypeVar("Result")

_MAX_SHAPE_ELEMENTS = 16


class Outcome(NamedTuple):
    results: list[Operand]
    changes: dict[str, Operand]
    """The entries of the state that were written."""


class _Fixed(NamedTuple):
    """A feed whose value is compiled in, in the form of a key to JAX's cache."""

    position: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    content: bytes


def _require_meeting(plan: Plan) -> None:
    """XLA needs to know which nodes meet before it runs, and to have them in one graph."""
    meetings = [joint for joint in plan.joints.values() if isinstance(joint, Meeting)]
    needed = set(plan.order) if meetings else set()
    order = [node for node in topological_order(plan.order if meetings else ()) if node in needed]
    if fault := next(collectives.faults(order), None):
        raise InputError(f"the run could never end: {fault}")
    for instance in (meeting.instance for meeting in meetings):
        if instance.is_computed or not instance.is_complete:
            raise InputError(
                f"the xla executor cannot find all members of {instance}: its keys must be "
                "constants, and the members in one graph or function. `optimize` inlines calls"
            )


class Step:
    def __init__(
        self,
        plans: Plans,
        feeds: Iterable[str],
        fetches: Iterable[str],
        host: Host,
        policy: Policy,
        gradients: Mapping[str, StoredGradient] | None = None,
    ) -> None:
        main = plans.module.main
        self.fetched = [schedule.find(main, name, "fetch") for name in fetches]
        self.plan = Plan.of(
            main,
            (schedule.find_feed(main, name) for name in feeds),
            (item for item in self.fetched if isinstance(item, Value)),
            (item for item in self.fetched if isinstance(item, Node)),
        )
        self.names = plans.reachable(self.plan)
        handles = plans.handles
        self.context = Context(
            plans, plans.names, handles, self.plan.results, host, policy, gradients
        )
        used = *self.names, *custom_gradients.captured_nodes(self.names, gradients or {})
        self.variables = {handles[n].name: n for n in used if isinstance(n.op, Variable)}
        self.counters = [name for node, name in self.names.items() if isinstance(node.op, Sample)]
        self.unfed = [
            n.name for n in self.plan.order if n.op.name in ("Placeholder", "PlaceholderV2")
        ]
        self.jitted = jax.jit(self._with_fixed, static_argnums=(0, 1))
        self._fixed_feeds: set[int] = set()
        self._fixed_weights: frozenset[str] = frozenset()

    def missing_ops(self) -> set[str]:
        context, missing = self.context, set()
        for node in {node.op: node for node in self.names}.values():
            op = node.op
            if op.name in ("Placeholder", "PlaceholderV2") or isinstance(op, Collective):
                continue
            if isinstance(op, Functional):
                missing |= {name for name in op.functions if not context.plans.has(name)}
            elif (element := op.attr("element_dtype")) and element.kind in (
                "string",
                "opaque",
                "quantized",
            ):
                missing.add(f"{op.name} of {element}")
            elif lowering_of(op) is None and context.host.lacks(node, context.policy.calls_back):
                missing.add(op.written_name)
        return missing

    def require_runnable(self) -> None:
        if missing := self.missing_ops():
            raise MissingOpsError("xla", missing)
        if self.unfed:
            raise InputError(f"these placeholders need a value: {', '.join(self.unfed)}")
        for plan in (self.plan, *self.context.plans.called(self.plan).values()):
            _require_meeting(plan)

    def constants(self, wanted: Callable[[Tensor], bool]) -> dict[str, Array]:
        """Floating-point constants that may be passed as arguments, rather than compiled in."""
        found = {name: n.op.attr("value") for n, name in self.names.items() if n.op.name == "Const"}
        return {name: t.array for name, t in found.items() if t.dtype.is_float and wanted(t)}

    def evaluate(
        self, feeds: Sequence[Operand], state: Mapping[str, Operand], weights: Mapping[str, Operand]
    ) -> Outcome:
        """Outside `jit` this runs op by op, and every value is known."""
        blank = dict.fromkeys(self.variables) | dict.fromkeys(self.counters, START)
        before = blank | dict(state) | {FAILURE: np.int32(0)}
        trace = Trace(self.context, before, weights)
        results = self.fetchable(trace.run(self.plan, feeds))
        return Outcome(results, {k: x for k, x in trace.state.items() if x is not before[k]})

    def fetchable(self, results: Sequence[Operand]) -> list[Operand]:
        for value, x in zip(self.plan.results, results, strict=True):
            if isinstance(x, Handle | Composite) and not isinstance(x, Pending):
                raise RunError(f"cannot fetch {value!r}: it is a {value.dtype}, not an array")
        return [self.context.host.force(x) if isinstance(x, Pending) else x for x in results]

    def specialized(
        self,
        use: Callable[..., Result],
        feeds: Sequence[Operand],
        state: Mapping[str, Operand],
        weights: Mapping[str, Operand],
    ) -> Result:
        """Calls `use` with the arguments of `jitted`, with the values that shapes need fixed.

        Raises `NeedsValueError` if no integer feed or small constant is to blame.
        """
        while True:
            fixed = tuple(
                _Fixed(i, x.dtype, x.shape, np.asarray(x).tobytes())
                for i, x in enumerate(feeds)
                if (i in self._fixed_feeds or (x.dtype == bool and not x.ndim)) and is_known(x)
            )
            taken = {item.position for item in fixed}
            free = [None if i in taken else x for i, x in enumerate(feeds)]
            try:
                return use(fixed, self._fixed_weights, free, state, weights)
            except NeedsValueError as error:
                blamed = [i for i in error.culprits if type(i) is int and is_known(feeds[i])]
                sizes = {
                    i
                    for i in blamed
                    if not is_float(feeds[i]) and feeds[i].size <= _MAX_SHAPE_ELEMENTS
                }
                small = {
                    k
                    for k in error.culprits
                    if k in weights and weights[k].size <= _MAX_SHAPE_ELEMENTS
                }
                if sizes:
                    self._fixed_feeds |= sizes
                elif small and len(small) == len(set(error.culprits)):
                    self._fixed_weights |= small
                else:
                    raise

    def _with_fixed(
        self,
        fixed: tuple[_Fixed, ...],
        fixed_weights: frozenset[str],
        feeds: list[Operand],
        state: Mapping[str, Operand],
        weights: Mapping[str, Operand],
    ) -> Outcome:
        feeds = list(feeds)
        for position, dtype, shape, content in fixed:
            feeds[position] = np.frombuffer(content, dtype).reshape(shape)
        weights = {name: x for name, x in weights.items() if name not in fixed_weights}
        try:
            return self.evaluate(feeds, state, weights)
        except NeedsValueError as error:
            # Tracers must not leave `jit`, so a feed's position or a weight's name stands for each.
            labels = {id(x): label for label, x in (*enumerate(feeds), *weights.items())}
            error.culprits = [labels.get(id(x)) for x in error.culprits]
            raise
