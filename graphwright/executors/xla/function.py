"""Wraps some fetches as a pure function, for JAX's transformations or for export as StableHLO."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from graphwright.analysis.program import Program
from graphwright.analysis.subgraph import Subgraph
from graphwright.executors.interface import MissingOpsError
from graphwright.executors.placement import cluster_size
from graphwright.executors.setup import Device, Setup
from graphwright.executors.xla import failures, x64
from graphwright.executors.xla.arrays import has_xla_type, is_float, is_known, is_staging
from graphwright.executors.xla.session import XlaExecutor, XlaSession
from graphwright.executors.xla.step import Inputs, StepResult, TracedStep
from graphwright.executors.xla.tracing import TraceOptions
from graphwright.executors.xla.values import (
    ENTROPY,
    FAILURE,
    REPLICAS,
    START,
    Handle,
    NeedsValueError,
    Operand,
)
from graphwright.ir import Array, Module, Value
from graphwright.ops.strings import as_bytes
from graphwright.support.errors import InputError, RunError


class UntraceableError(RunError):
    """A step needs to know a value that JAX is tracing."""


def _pure_step(
    program: Program, subgraph: Subgraph, options: TraceOptions, host: str = "numpy"
) -> tuple[TracedStep, dict[str, Array]]:
    """Prepare a step outside any session, and read its variables after the initializers."""
    executor, setup = XlaExecutor(host), Setup(absent_device="silent")
    missing = XlaExecutor(host, options.calls_back).unsupported(program, subgraph)
    if missing := missing | executor.missing_ops(program):
        raise MissingOpsError(executor.name, missing)
    session = XlaSession(executor, program, setup, [Device("cpu", 0)]).initialize()
    step = TracedStep(session.schedules, subgraph, session.host, options)
    values = {name: session.value(name) for name in step.variables}
    return step, {name: np.asarray(x) for name, x in values.items() if x is not None}


class PureStep:
    """A step for JAX's transformations: its state goes in, and the changes to it come out."""

    def __init__(
        self, program: Program, subgraph: Subgraph, options: TraceOptions, host: str
    ) -> None:
        step, self.variables = _pure_step(program, subgraph, options, host)
        self.traced, self.schedules, self.counters = step, step.context.schedules, step.counters
        self.feeds, self._fetches = subgraph.feeds, subgraph.fetches
        self.constants = step.constants(lambda tensor: tensor.size > 1)
        self._has_64_bit_types = _has_64_bit_types(program.module)

    def __call__(
        self, feeds: Sequence[Any], own: Mapping[str, Operand], given: Mapping[str, Any], key: Any
    ) -> tuple[list[Any], dict[str, Any]]:
        """Compute the fetches, and the entries of the state that change.

        The values that are `given` replace constants, and those of the model's `own` state.
        """
        own = dict.fromkeys(self.counters, START) | dict(own)
        state = {name: given.get(name, x) for name, x in own.items()}
        state[ENTROPY] = None if key is None else jax.random.bits(key, (4,), np.uint32)
        constants = {name: given.get(name, x) for name, x in self.constants.items()}
        inputs = Inputs(list(map(_as_feed, self.feeds, feeds)), state, constants)
        evaluate = functools.partial(self._evaluate, not is_staging(), own | self.constants)

        def for_32_bits(inputs: Inputs) -> StepResult:
            results, changes = evaluate(inputs)
            return StepResult(list(map(x64.narrowed, results)), jax.tree.map(x64.Wide.of, changes))

        if self._has_64_bit_types and not jax.config.jax_enable_x64:
            outcome = x64.call(for_32_bits, inputs)
        else:
            outcome = evaluate(inputs)
        failure = outcome.changes.pop(FAILURE, np.int32(0))
        fetched, changes = failures.unless_failed(self.traced.context, failure, outcome)
        results = (x if x.dtype == object else jnp.asarray(x) for x in fetched)
        return [next(results) if isinstance(x, Value) else None for x in self._fetches], changes

    def unless_changed(self, old: Mapping[str, Any], new: Mapping[str, Any], results: Any) -> Any:
        """Refuse a call that writes variables, as its caller does not take their new values.

        What came from jax2tf assigns all of its state, so there only a change is an error.
        """
        context = self.traced.context
        number: Operand = np.int32(0)
        for name in sorted(new.keys() - self.counters):
            reason = (
                f"it would write the variable {name!r}, but a JAX function is pure. "
                "Call its `stateful(state, ...)`, which returns the new state"
            )
            if not any(node.op.name == "XlaCallModule" for node in self.traced.names):
                raise InputError(reason)
            before = x64.Wide.of(old[name]) if isinstance(new[name], x64.Wide) else old[name]
            a, b = (jax.tree.leaves(x)[0] for x in (before, new[name]))
            own = context.failures.setdefault(reason, len(context.failures) + 1)
            number = jnp.where(jnp.array_equal(a, b, equal_nan=True), number, own)
        return failures.unless_failed(context, number, results)

    def _evaluate(self, is_eager: bool, own: Mapping[str, Operand], inputs: Inputs) -> StepResult:
        feeds = list(map(_in_own_type, self.feeds, inputs.feeds))
        state, constants = ({k: _like(own.get(k), x) for k, x in xs.items()} for xs in inputs[1:])
        inputs = Inputs(feeds, state, constants)
        try:
            if (outcome := self._compiled(inputs)) is not None:
                return outcome
            # Op by op, whatever the caller has not traced is known.
            with jax.ensure_compile_time_eval() if is_eager else contextlib.nullcontext():
                return self.traced.evaluate(inputs)
        except NeedsValueError as error:
            raise UntraceableError(error.explain("cannot be traced")) from None

    def _compiled(self, inputs: Inputs) -> StepResult | None:
        step, operands = self.traced, (*inputs.feeds, *inputs.state.values())
        has_strings = any(getattr(x, "dtype", None) == np.dtype(object) for x in operands)
        if has_strings or any(value.dtype.kind == "string" for value in step.schedule.results):
            return None
        try:
            return step.specialized(step.jitted, inputs)
        except NeedsValueError:
            return None


def _like(own: Operand, x: Any) -> Operand:
    """Convert the caller's value for a variable or a constant."""
    if own is None or x is own:
        return x
    return as_bytes(x) if own.dtype == object else jnp.asarray(x64.exact(x), own.dtype)


def _has_64_bit_types(module: Module) -> bool:
    ops = set(module.ops())
    return any(x64.is_64_bit(dtype.base.numpy) for op in ops for dtype in op.output_dtypes)


def _as_feed(value: Value, x: Any) -> Operand:
    if isinstance(x, Handle):
        return x
    if value.dtype.kind == "string":
        return as_bytes(x)
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if value.dtype.numpy is not None and is_float(x) and not value.dtype.is_inexact:
        raise InputError(f"{value!r} takes {value.dtype.numpy}, but it is fed {x.dtype}")
    return x


def _in_own_type(value: Value, x: Operand) -> Operand:
    wanted = value.dtype.numpy
    if wanted is None or x.dtype == wanted:
        return x
    return (np.asarray(x) if is_known(x) else x).astype(wanted)


def stablehlo(
    program: Program, shapes: Mapping[str, tuple[int, ...]], fetches: Sequence[str], platform: str
) -> tuple[str, list[str]]:
    """Return the module, and the names of the state that follows its feeds and its fetches.

    The platform need not be present. Variables that the step only reads become constants.
    """
    count = cluster_size(program.module)
    mesh = AbstractMesh((count,), (REPLICAS,)) if count > 1 else None
    options = TraceOptions(checks_operands=False, keeps_effects=False, mesh=mesh)
    step, fixed = _pure_step(program, program.subgraph(shapes, fetches), options)
    for value in (*step.schedule.parameters, *step.schedule.results):
        if not has_xla_type(value.dtype):
            raise InputError(f"{value!r} is a {value.dtype}, which StableHLO does not have")
    fixed |= dict.fromkeys(step.counters, START) | {ENTROPY: np.zeros(4, np.uint32)}

    def run(feeds: list[Operand], state: dict[str, Operand]) -> Any:
        results, changes = step.evaluate(Inputs(feeds, fixed | state, {}))
        return list(map(jnp.asarray, results)), {k: jnp.asarray(x) for k, x in changes.items()}

    everywhere = NamedSharding(mesh, PartitionSpec()) if mesh else None
    pairs = zip(shapes.values(), step.schedule.parameters, strict=True)
    feeds = [jax.ShapeDtypeStruct(shape, x.dtype.numpy, sharding=everywhere) for shape, x in pairs]
    try:
        with jax.enable_x64(True):
            has_state = step.counters or step.variables
            state = jax.eval_shape(run, feeds, {})[1] if has_state else {}
            jitted = jax.jit(run, keep_unused=True)
            exported = jax.export.export(jitted, platforms=[platform])(feeds, state)
    except NeedsValueError as error:
        raise InputError(error.explain("cannot be compiled")) from None
    return exported.mlir_module(), sorted(state)
