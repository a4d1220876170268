"""Runs a step on several devices: a compiled program for each segment, and the exchanges between.

Every process traces all segments, to learn the shapes, and compiles those of its own devices.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from graphwright.executors.xla import staging, transfers
from graphwright.executors.xla.arrays import abstract, is_static
from graphwright.executors.xla.schedule import Rendezvous, TraceSchedule
from graphwright.executors.xla.step import Inputs, StepResult, TracedStep
from graphwright.executors.xla.tracing import Trace
from graphwright.executors.xla.transfers import Location
from graphwright.executors.xla.values import ENTROPY, FAILURE, Handle, Operand, Traced
from graphwright.ir import Node
from graphwright.support.errors import RunError


class _Segment(NamedTuple):
    location: Location
    schedule: TraceSchedule


def _partition(
    schedule: TraceSchedule, locations: Mapping[Node, Location]
) -> list[_Segment | Rendezvous]:
    """List segments and collectives in running order. A segment ends at a cross-device edge."""
    levels: dict[Node, int] = {}
    reached: dict[Location, int] = defaultdict(int)
    members_at: dict[tuple[int, Location], list[Node]] = defaultdict(list)
    all_rendezvous: dict[int, list[Rendezvous]] = defaultdict(list)
    # Segments have even levels, and the collectives between them odd ones.
    for node in schedule.order:
        group = schedule.groups.get(node)
        if group is not None and node is not group.nodes[0]:
            continue
        members, location = group.nodes if group else [node], locations[node]
        sources = [s for member in members for s in member.predecessors() if s in levels]
        if isinstance(group, Rendezvous):
            level = max((levels[source] + 1 for source in sources), default=0) | 1
            all_rendezvous[level].append(group)
            levels.update(dict.fromkeys(members, level))
            continue
        after = (
            levels[s] + (1 if s in schedule.groups else 2 * (locations[s] != location))
            for s in sources
        )
        # A device keeps the schedule's order, in which reads come before the writes that they race.
        reached[location] = levels[node] = max([reached[location], *after])
        members_at[levels[node], location].append(node)
    units: list[tuple[int, _Segment | Rendezvous]] = [
        (level, rendezvous) for level, each in all_rendezvous.items() for rendezvous in each
    ]
    results = set(schedule.results)
    for (level, location), nodes in members_at.items():
        inside, given = set(nodes), set(schedule.parameters)
        taken = (x for node in nodes for x in node.inputs if x.node not in inside or x in given)
        made = (x for node in nodes for x in node.outputs if x not in given)
        passed = (x for x in made if x in results or (levels.keys() & x.users) - inside)
        part = TraceSchedule(tuple(dict.fromkeys(taken)), tuple(passed), nodes)
        units.append((level, _Segment(location, part)))
    return [unit for _, unit in sorted(units, key=lambda entry: entry[0])]


@dataclass(frozen=True, eq=False)
class _Buffer:
    """Stands for an array that exists only while the step runs."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    location: Location


def _buffer_like(x: Operand, location: Location) -> _Buffer:
    return _Buffer(x.shape, x.dtype, location)


class _Launch(NamedTuple):
    function: Callable[..., Sequence[Traced]]
    inputs: list[_Buffer]
    outputs: list[_Buffer]


@dataclass(eq=False)
class MultiDeviceStep:
    """A step that is partitioned into segments, and compiled for each set of shapes."""

    step: TracedStep
    locations: Mapping[Node, Location]
    state_locations: Mapping[str, Location]
    local_device: Any

    def __post_init__(self) -> None:
        self.units = _partition(self.step.schedule, self.locations)
        self._compiled: dict[Hashable, _Compiled] = {}

    def run(self, inputs: Inputs) -> StepResult:
        """Run the step. Another process's variables have just a shape and a dtype."""
        feeds, state, _ = inputs
        varying = {name: x for name, x in state.items() if name != ENTROPY}
        flags = [bool(x) if x.dtype == bool and not x.ndim else None for x in feeds]
        key = *flags, *varying, *((x.shape, x.dtype) for x in (*feeds, *varying.values()))
        if key not in self._compiled:
            given = [x if on is None else np.array(on) for x, on in zip(feeds, flags, strict=True)]
            self._compiled[key] = _Compiled(self, inputs._replace(feeds=given))
        return self._compiled[key].run([*feeds, *varying.values()])


class _Compiled:
    """The programs and transfers for feeds and variables of certain shapes."""

    def __init__(self, owner: MultiDeviceStep, inputs: Inputs) -> None:
        (feeds, state, weights), step, locations = inputs, owner.step, owner.state_locations
        self._owner, self._step, self._launches = owner, step, list[_Launch]()
        self._constants: dict[_Buffer, Traced] = {}
        self._copies: dict[tuple[_Buffer, Location], _Buffer] = {}
        fed = [x if is_static(x) else _buffer_like(x, None) for x in feeds]
        held = {k: _buffer_like(x, locations.get(k)) for k, x in state.items() if k != ENTROPY}
        self._arguments = [*fed, *held.values()]
        self._values = dict(zip(step.schedule.parameters, fed, strict=True))
        self._state: dict[str, Operand] = {**held, ENTROPY: np.asarray(state[ENTROPY])}
        self._weights = {name: self._constant(x, None) for name, x in weights.items()}
        self._failures: dict[Location, Operand] = {}
        for unit in owner.units:
            self._exchange(unit) if isinstance(unit, Rendezvous) else self._trace(unit)
        results = [self._values[value] for value in step.schedule.results]
        results = [self._state[x.name] if type(x) is Handle and x.is_ref else x for x in results]
        self._results = [self._at(None, x) for x in step.fetchable(results)]
        present = {k: x for k, x in self._state.items() if k != ENTROPY and x is not None}
        written = {k: x for k, x in present.items() if x is not held.get(k)}
        self._changes = {k: self._at(locations.get(k), x) for k, x in written.items()}
        self._flags = [self._at(None, x) for x in self._failures.values()]
        kept = *self._results, *self._changes.values(), *self._flags
        live = {x for x in kept if type(x) is _Buffer}
        self._frees: list[set[_Buffer]] = []
        for launch in reversed(self._launches):
            self._frees.insert(0, set(launch.inputs) - live)
            live.update(launch.inputs)

    def run(self, arguments: Sequence[Operand]) -> StepResult:
        arrays = dict(self._constants)
        pairs = zip(self._arguments, arguments, strict=True)
        arrays.update((buffer, x) for buffer, x in pairs if type(buffer) is _Buffer)
        for (function, inputs, outputs), frees in zip(self._launches, self._frees, strict=True):
            arrays.update(zip(outputs, function(*map(arrays.get, inputs)), strict=True))
            for buffer in frees:
                arrays.pop(buffer, None)

        def final(x: Operand) -> Operand:
            if type(x) is not _Buffer:
                return x
            return arrays[x] if transfers.is_local(x.location) else abstract(x)

        changes = {name: final(x) for name, x in self._changes.items()}
        changes[FAILURE] = next(filter(None, (int(final(x)) for x in self._flags)), 0)
        return StepResult(list(map(final, self._results)), changes)

    def _constant(self, x: Operand, location: Location) -> _Buffer:
        buffer = _buffer_like(x, location)
        if transfers.is_local(location):
            self._constants[buffer] = jax.device_put(x, location or self._owner.local_device)
        return buffer

    def _at(self, location: Location, x: Operand) -> Operand:
        """Transfer a value to this device, unless it is there."""
        if type(x) is not _Buffer or x.location == location:
            return x
        if (x, location) not in self._copies:
            if x in self._constants and x.location is None:
                self._copies[x, location] = self._constant(self._constants[x], location)
            else:
                copy = self._copies[x, location] = _buffer_like(x, location)
                route = x, x.location, location, self._owner.local_device
                self._launches.append(_Launch(lambda y: [transfers.moved(y, *route)], [x], [copy]))
        return self._copies[x, location]

    def _exchange(self, rendezvous: Rendezvous) -> None:
        op = rendezvous.instance.op
        devices = [self._owner.locations[node] for node in rendezvous.nodes]
        sent = (self._values[value] for value in rendezvous.inputs)
        each = rendezvous.per_member(self._state[x.name] if type(x) is Handle else x for x in sent)
        specs = [None if x is None else abstract(x) for x in each]
        try:
            results = jax.eval_shape(op.exchange, specs)
        except ValueError as error:
            raise RunError(f"{rendezvous.instance} failed: {error}") from None
        sender = next(i for i, x in enumerate(each) if x is not None)
        like = specs[sender]
        assert like is not None
        each = [np.zeros(like.shape, like.dtype) if x is None else x for x in each]
        inputs = [
            self._constant(x, location) if is_static(x) else self._at(location, x)
            for x, location in zip(each, devices, strict=True)
        ]
        outputs = list(map(_buffer_like, results, devices))
        self._values.update(zip(rendezvous.outputs, outputs, strict=True))
        exchange = transfers.exchanger(op, devices, sender, like)
        self._launches.append(_Launch(exchange, inputs, outputs))

    def _trace(self, segment: _Segment) -> None:
        (location, schedule), context = segment, self._step.context
        arguments = [self._values[value] for value in schedule.parameters]
        names = context.schedules.reachable(schedule)
        handles = [*map(context.schedules.handles.get, names), *staging.leaves(arguments)]
        keys = [*(x.name for x in handles if isinstance(x, Handle)), *names.values(), ENTROPY]
        variables = self._step.variables
        state = {k: self._state.get(k) for k in keys if k in self._state or k in variables}
        state[FAILURE] = self._failures.get(location, np.int32(0))
        weights = {name: self._weights[name] for name in names.values() if name in self._weights}
        given = arguments, state, weights
        inputs = list(dict.fromkeys(x for x in staging.leaves(given) if type(x) is _Buffer))
        outputs: list[_Buffer] = []
        found: list[Operand] = []

        def body(*arrays: Traced) -> list[Traced]:
            traced = dict(zip(inputs, arrays, strict=True))
            own, *named = staging.mapped(lambda x: traced[x] if type(x) is _Buffer else x, given)
            trace = Trace(context, *named)
            results = trace.run(schedule, own, dereferences=False)
            buffers, new = {id(x): buffer for buffer, x in traced.items()}, []

            def buffered(x: Operand) -> Operand:
                if isinstance(x, jax.Array) and id(x) not in buffers:
                    outputs.append(buffers.setdefault(id(x), _buffer_like(x, location)))
                    new.append(jnp.asarray(x))
                return buffers[id(x)] if isinstance(x, jax.Array) else x

            found[:] = staging.mapped(buffered, [results, {k: trace.state.get(k) for k in state}])
            return new

        is_here = location and transfers.is_local(location)
        sharding = make_single_device_sharding(location if is_here else self._owner.local_device)
        specs = [abstract(x, sharding) for x in inputs]
        program = jax.jit(body, out_shardings=sharding).trace(*specs)
        self._values.update(zip(schedule.results, found[0], strict=True))
        self._state.update(found[1])
        self._failures[location] = self._state.pop(FAILURE)
        if outputs or program.jaxpr.effects:
            operands = [self._at(location, x) for x in inputs]
            if transfers.is_local(location):
                self._launches.append(_Launch(program.lower().compile(), operands, outputs))
