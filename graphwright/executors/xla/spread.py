"""Runs a step on several devices: a compiled program for each segment, and the exchanges between.

Every process traces all segments, to learn the shapes, and compiles those of its own devices.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import SingleDeviceSharding

from graphwright.errors import RunError
from graphwright.executors.xla import links, segments, staging
from graphwright.executors.xla.joints import Meeting
from graphwright.executors.xla.links import Home
from graphwright.executors.xla.segments import Segment
from graphwright.executors.xla.step import Outcome, Step
from graphwright.executors.xla.tracing import Trace
from graphwright.executors.xla.values import (
    ENTROPY,
    FAILURE,
    Composite,
    Handle,
    Operand,
    Traced,
    is_static,
)
from graphwright.ir import Node


@dataclass(frozen=True, eq=False)
class _Buffer:
    """Stands for an array that exists only while the step runs."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    home: Home


class _Instruction(NamedTuple):
    function: Callable[..., Sequence[Traced]]
    inputs: list[_Buffer]
    outputs: list[_Buffer]


class Spread:
    def __init__(
        self, step: Step, homes: Mapping[Node, Home], state_homes: Mapping[str, Home], here: Any
    ) -> None:
        self.step, self.homes, self.state_homes, self.here = step, homes, state_homes, here
        self.units = segments.cut(step.plan, homes)
        self._compiled: dict[Hashable, _Compiled] = {}

    def run(
        self, feeds: Sequence[Operand], state: Mapping[str, Operand], weights: Mapping[str, Operand]
    ) -> Outcome:
        """Of another process's variables, `state` and the outcome have just the shape and dtype."""
        varying = {name: x for name, x in state.items() if name != ENTROPY}
        flags = [bool(x) if x.dtype == bool and not x.ndim else None for x in feeds]
        key = *flags, *varying, *((x.shape, x.dtype) for x in (*feeds, *varying.values()))
        if key not in self._compiled:
            given = [
                x if flag is None else np.array(flag) for x, flag in zip(feeds, flags, strict=True)
            ]
            self._compiled[key] = _Compiled(self, given, state, weights)
        return self._compiled[key].run([*feeds, *varying.values()])


class _Compiled:
    """For feeds and variables of certain shapes."""

    def __init__(
        self,
        spread: Spread,
        feeds: Sequence[Operand],
        state: Mapping[str, Operand],
        weights: Mapping[str, Operand],
    ) -> None:
        step, homes = spread.step, spread.state_homes
        self._spread, self._step, self._instructions = spread, step, list[_Instruction]()
        self._constants: dict[_Buffer, Traced] = {}
        self._copies: dict[tuple[_Buffer, Home], _Buffer] = {}
        fed = [x if is_static(x) else _Buffer(x.shape, x.dtype, None) for x in feeds]
        held = {
            k: _Buffer(x.shape, x.dtype, homes.get(k)) for k, x in state.items() if k != ENTROPY
        }
        self._arguments = [*fed, *held.values()]
        self._values = dict(zip(step.plan.parameters, fed, strict=True))
        self._state: dict[str, Operand] = {**held, ENTROPY: np.asarray(state[ENTROPY])}
        self._weights = {name: self._constant(x, None) for name, x in weights.items()}
        self._failures: dict[Home, Operand] = {}
        for unit in spread.units:
            self._meet(unit) if isinstance(unit, Meeting) else self._trace(unit)
        results = [self._values[value] for value in step.plan.results]
        results = [self._state[x.name] if type(x) is Handle and x.is_ref else x for x in results]
        self._results = [self._at(None, x) for x in step.fetchable(results)]
        written = {k: x for k, x in self._state.items() if k != ENTROPY and x is not held.get(k)}
        self._changes = {k: self._at(homes.get(k), x) for k, x in written.items() if x is not None}
        self._flags = [self._at(None, x) for x in self._failures.values()]
        ends = {
            x for x in (*self._results, *self._changes.values(), *self._flags) if type(x) is _Buffer
        }
        last = {
            x: i for i, each in enumerate(self._instructions) for x in each.inputs if x not in ends
        }
        self._frees: list[list[_Buffer]] = [[] for _ in self._instructions]
        for buffer, position in last.items():
            self._frees[position].append(buffer)

    def run(self, arguments: Sequence[Operand]) -> Outcome:
        arrays = dict(self._constants)
        pairs = zip(self._arguments, arguments, strict=True)
        arrays.update((buffer, x) for buffer, x in pairs if type(buffer) is _Buffer)
        for (function, inputs, outputs), frees in zip(self._instructions, self._frees, strict=True):
            arrays.update(zip(outputs, function(*map(arrays.get, inputs)), strict=True))
            for buffer in frees:
                arrays.pop(buffer, None)

        def final(x: Operand) -> Operand:
            if type(x) is not _Buffer:
                return x
            return arrays[x] if links.is_local(x.home) else jax.ShapeDtypeStruct(x.shape, x.dtype)

        changes = {name: final(x) for name, x in self._changes.items()}
        changes[FAILURE] = next(filter(None, (int(final(x)) for x in self._flags)), 0)
        return Outcome(list(map(final, self._results)), changes)

    def _constant(self, x: Operand, home: Home) -> _Buffer:
        buffer = _Buffer(x.shape, x.dtype, home)
        if links.is_local(home):
            self._constants[buffer] = jax.device_put(x, home or self._spread.here)
        return buffer

    def _at(self, home: Home, x: Operand) -> Operand:
        """The same value, on this device."""
        if type(x) is not _Buffer or x.home == home:
            return x
        if (x, home) not in self._copies:
            if x in self._constants and x.home is None:
                self._copies[x, home] = self._constant(self._constants[x], home)
            else:
                copy = self._copies[x, home] = _Buffer(x.shape, x.dtype, home)
                move = functools.partial(links.moved, like=x, source=x.home, target=home)
                here = self._spread.here
                self._instructions.append(_Instruction(lambda y: [move(y, here=here)], [x], [copy]))
        return self._copies[x, home]

    def _meet(self, meeting: Meeting) -> None:
        op, devices = meeting.instance.op, [self._spread.homes[node] for node in meeting.nodes]
        sent = {value: self._values[value] for value in meeting.inputs}
        sent = {v: self._state[x.name] if isinstance(x, Handle) else x for v, x in sent.items()}
        each = [
            sent.get(node.inputs[0]) if "Recv" not in node.op.name else None
            for node in meeting.nodes
        ]
        specs = [None if x is None else jax.ShapeDtypeStruct(x.shape, x.dtype) for x in each]
        try:
            results = jax.eval_shape(op.exchange, specs)
        except ValueError as error:
            raise RunError(f"{meeting.instance} failed: {error}") from None
        sender = next(i for i, x in enumerate(each) if x is not None)
        like = specs[sender]
        assert like is not None
        each = [np.zeros(like.shape, like.dtype) if x is None else x for x in each]
        inputs = [
            self._constant(x, home) if is_static(x) else self._at(home, x)
            for x, home in zip(each, devices, strict=True)
        ]
        outputs = [
            _Buffer(x.shape, x.dtype, home) for x, home in zip(results, devices, strict=True)
        ]
        self._values.update(zip(meeting.outputs, outputs, strict=True))
        exchange = links.exchanger(op, devices, sender, like)
        self._instructions.append(_Instruction(exchange, inputs, outputs))

    def _trace(self, segment: Segment) -> None:
        (home, plan), context = segment, self._step.context
        arguments = [self._values[value] for value in plan.parameters]
        names = context.plans.reachable(plan)
        handles = [*map(context.handles.get, names), *staging.leaves(Composite(tuple(arguments)))]
        keys = [*(x.name for x in handles if isinstance(x, Handle)), *names.values(), ENTROPY]
        state = {
            k: self._state.get(k) for k in keys if k in self._state or k in self._step.variables
        }
        state[FAILURE] = self._failures.get(home, np.int32(0))
        weights = {name: self._weights[name] for name in names.values() if name in self._weights}
        given = Composite(
            tuple(Composite(tuple(x)) for x in (arguments, state.values(), weights.values()))
        )
        inputs = list(dict.fromkeys(x for x in staging.leaves(given) if type(x) is _Buffer))
        outputs: list[_Buffer] = []
        found: list[Operand] = []

        def body(*arrays: Traced) -> list[Traced]:
            traced = dict(zip(inputs, arrays, strict=True))
            own = staging.mapped(lambda x: traced[x] if type(x) is _Buffer else x, given).parts
            named = [
                dict(zip(k, x.parts, strict=True)) for k, x in ((state, own[1]), (weights, own[2]))
            ]
            trace = Trace(context, *named)
            results = trace.run(plan, own[0].parts, dereferences=False)
            buffers, new = {id(x): buffer for buffer, x in traced.items()}, []

            def buffered(x: Operand) -> Operand:
                if isinstance(x, jax.Array) and id(x) not in buffers:
                    outputs.append(buffers.setdefault(id(x), _Buffer(x.shape, x.dtype, home)))
                    new.append(jnp.asarray(x))
                return buffers[id(x)] if isinstance(x, jax.Array) else x

            found[:] = [
                staging.mapped(buffered, x) for x in (*results, *map(trace.state.get, state))
            ]
            return new

        sharding = SingleDeviceSharding(
            home if home and links.is_local(home) else self._spread.here
        )
        specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in inputs]
        program = jax.jit(body, out_shardings=sharding).trace(*specs)
        self._values.update(zip(plan.results, found, strict=False))
        self._state.update(zip(state, found[len(plan.results) :], strict=True))
        self._failures[home] = self._state.pop(FAILURE)
        if outputs or program.jaxpr.effects:
            operands = [self._at(home, x) for x in inputs]
            if links.is_local(home):
                self._instructions.append(
                    _Instruction(program.lower().compile(), operands, outputs)
                )
