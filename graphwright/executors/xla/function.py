"""Some fetches as a pure function, for JAX's own transformations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.errors import InputError, RunError, suggestion
from graphwright.executors.interface import Device, Setup
from graphwright.executors.program import Program
from graphwright.executors.xla.session import XlaSession
from graphwright.executors.xla.step import Outcome, Step
from graphwright.executors.xla.tracing import Policy
from graphwright.executors.xla.values import (
    ENTROPY,
    FAILURE,
    NeedsValueError,
    Operand,
    is_float,
    is_known,
)
from graphwright.ir import Array, Value
from graphwright.ops.strings import as_bytes


def starting_state(program: Program, host: str) -> XlaSession:
    """A session that has restored the variables and filled the tables."""
    return XlaSession(program, Setup(absent_device="silent"), [Device("cpu", 0)], host)


class JaxFunction:
    def __init__(
        self,
        program: Program,
        feeds: Sequence[str],
        fetches: Sequence[str],
        ordered: bool,
        host: str,
        host_results: Mapping[str, Any],
    ) -> None:
        session = starting_state(program, host)
        policy = Policy(False, True, ordered, calls_back=True, host_results=host_results)
        self._step = step = Step(session.plans, feeds, fetches, session.host, policy)
        step.require_runnable()
        known = {node.name for node in step.names}
        for name in host_results.keys() - known:
            raise InputError(
                f"host_results names {name!r}, which does not run.{suggestion(name, known)}"
            )
        values = {name: session.value(name) for name in step.variables}
        self._variables = {name: np.asarray(x) for name, x in values.items() if x is not None}
        self._constants = step.constants(lambda tensor: tensor.size > 1)

    @property
    def weights(self) -> dict[str, Array]:
        """The floating-point variables, and constants of more than one element, by node name."""
        floats = {name: x for name, x in self._variables.items() if is_float(x)}
        return floats | self._constants

    def __call__(
        self, *feeds: Any, weights: Mapping[str, Any] | None = None, key: Any = None
    ) -> tuple[Any, ...]:
        """`weights` replace some or all of the model's own. `key` seeds its random ops."""
        step, given = self._step, dict(weights or {})
        if len(feeds) != len(step.plan.parameters):
            expected = ", ".join(map(repr, step.plan.parameters))
            raise TypeError(f"expected one argument for each of [{expected}], but got {len(feeds)}")
        self._check_weights(given)
        arrays = list(map(_as_feed, step.plan.parameters, feeds))
        state = {name: given.get(name, x) for name, x in self._variables.items()}
        state[ENTROPY] = None if key is None else jax.random.bits(key, (4,), np.uint32)
        constants = {name: given.get(name, x) for name, x in self._constants.items()}
        outcome = self._evaluate(arrays, state, constants)
        if written := sorted(outcome.changes.keys() & step.variables.keys()):
            raise InputError(
                f"the fetches write the variable {written[0]!r}, but a JAX function is pure"
            )
        if FAILURE in outcome.changes:
            self._report(outcome.changes[FAILURE])
        results = iter(outcome.results)
        return tuple(
            _as_result(next(results)) if isinstance(item, Value) else None for item in step.fetched
        )

    def _check_weights(self, given: Mapping[str, Any]) -> None:
        own = self.weights if given else {}
        for name, x in given.items():
            if name not in own:
                raise InputError(f"there is no weight {name!r}.{suggestion(name, own)}")
            if jnp.shape(x) != own[name].shape:
                raise InputError(
                    f"the weight {name!r} has the shape {own[name].shape}, not {jnp.shape(x)}"
                )

    def _evaluate(
        self, feeds: list[Operand], state: dict[str, Operand], constants: dict[str, Operand]
    ) -> Outcome:
        step, operands = self._step, (*feeds, *state.values())
        has_strings = any(getattr(x, "dtype", None) == np.dtype(object) for x in operands)
        has_strings |= any(value.dtype.kind == "string" for value in step.plan.results)
        try:
            if not has_strings:
                try:
                    outcome: Outcome = step.specialized(step.jitted, feeds, state, constants)
                    return outcome
                except NeedsValueError:  # Op by op, whatever the caller has not traced is known.
                    pass
            return step.evaluate(feeds, state, constants)
        except NeedsValueError as error:
            raise RunError(
                f"node {error.node and error.node.name!r} cannot be traced: {error}"
            ) from None

    def _report(self, failure: Operand) -> None:
        def raise_if_failed(number: Operand) -> None:
            if number:
                raise self._step.failure(int(number))

        if is_known(failure):
            raise_if_failed(failure)
        else:
            jax.debug.callback(
                raise_if_failed, failure, ordered=self._step.context.policy.orders_effects
            )


def _as_feed(value: Value, x: Any) -> Operand:
    if value.dtype.kind == "string":
        return as_bytes(x)
    x = x if isinstance(x, jax.Array) else np.asarray(x)
    if value.dtype.numpy is None:
        return x
    if is_float(x) and not (value.dtype.is_float or value.dtype.is_complex):
        raise InputError(f"{value!r} takes {value.dtype.numpy}, but it is fed {x.dtype}")
    wanted = value.dtype.numpy
    return x.astype(jax.dtypes.canonicalize_dtype(wanted) if isinstance(x, jax.Array) else wanted)


def _as_result(x: Operand) -> Any:
    return x if x.dtype == object else jnp.asarray(x)
