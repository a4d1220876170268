"""The calling conventions that all results of `to_jax` share: weights, state and random keys."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from graphwright.executors.xla import x64
from graphwright.executors.xla.arrays import is_float
from graphwright.executors.xla.function import PureStep
from graphwright.executors.xla.values import START, Operand
from graphwright.ir import Shape, shapes
from graphwright.support.errors import InputError, suggestion


class Call(NamedTuple):
    """The arguments of a call, bound to the step that computes it."""

    step: PureStep
    feeds: Sequence[Any]
    variables: Mapping[str, Operand]
    """The model's own values of those that the step uses."""
    structured: Callable[[Sequence[Any]], Any]
    """Arranges the fetched values as the caller gets them."""


class JaxFunction(abc.ABC):
    """What `to_jax` returns. See docs/jax.md."""

    _parameters: Collection[str] = ()
    """The model's own keywords, which take precedence over `weights` and `key`."""

    @abc.abstractmethod
    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call: ...

    @abc.abstractmethod
    def _variables(self) -> Mapping[str, Operand]: ...

    @abc.abstractmethod
    def _counters(self) -> Collection[str]:
        """Name the random ops that have a position in their stream."""

    @property
    def weights(self) -> dict[str, Any]:
        """The floating-point variables by name, to be replaced by a call's `weights`."""
        return {name: x for name, x in self._variables().items() if is_float(x)}

    @property
    def state(self) -> dict[str, Any]:
        """All that `stateful` may read or change: variables, and the positions of random ops."""
        arrays = {name: x for name, x in self._variables().items() if x.dtype != object}
        state = arrays | dict.fromkeys(self._counters(), START)
        return state if jax.config.jax_enable_x64 else jax.tree.map(x64.Wide.of, state)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Compute the results. `weights` replace the model's own; `key` seeds random ops."""
        weights, key = self._option(kwargs, "weights"), self._option(kwargs, "key")
        return self._call(args, kwargs, dict(weights or {}), key)

    def _call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], weights: dict[str, Any], key: Any
    ) -> Any:
        call = self._bind(args, kwargs)
        _check("weight", weights, self.weights if weights else {})
        results, changes = call.step(call.feeds, call.variables, weights, key)
        return call.structured(
            call.step.unless_changed({**call.variables, **weights}, changes, results)
        )

    def stateful(self, state: Mapping[str, Any], /, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """Return the state after a call and its results, as the body of `jax.lax.scan` does."""
        key = self._option(kwargs, "key")
        call = self._bind(args, kwargs)
        self._check_state(state)
        results, changes = call.step(call.feeds, call.variables, state, key)
        return {**state, **changes}, call.structured(results)

    def _check_state(self, state: Mapping[str, Any]) -> None:
        _check("variable", state, {**self._variables(), **dict.fromkeys(self._counters(), START)})

    def _option(self, kwargs: dict[str, Any], name: str) -> Any:
        return None if name in self._parameters else kwargs.pop(name, None)


def _check(what: str, given: Mapping[str, Any], own: Mapping[str, Operand]) -> None:
    for name, x in given.items():
        if name not in own:
            raise InputError(f"there is no {what} {name!r}.{suggestion(name, own)}")
        if np.shape(x) != (shape := own[name].shape):
            raise InputError(f"the {what} {name!r} has the shape {shape}, not {np.shape(x)}")


def require_shape(name: str, x: Any, stated: Shape | None) -> None:
    """Refuse an argument of another shape than the model was traced for, and may have folded."""
    found = np.shape(x)
    pairs = zip(stated or (), found, strict=False)
    if stated is not None and (
        len(stated) != len(found) or any(a not in (None, b) for a, b in pairs)
    ):
        raise InputError(f"{name} must have the shape {shapes.spelled(stated)}, not {found}")
