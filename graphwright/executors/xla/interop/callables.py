"""A callable of TensorFlow's ops as a JAX function, traced once for each type of arguments."""

from __future__ import annotations

import contextlib
import functools
import inspect
import secrets
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import tensorflow as tf

from graphwright.executors.xla.arrays import is_staging
from graphwright.executors.xla.function import UntraceableError
from graphwright.executors.xla.interop import eager
from graphwright.executors.xla.interop.arguments import Arguments, declared_inputs
from graphwright.executors.xla.interop.capturing import CapturedFunction, Capturer
from graphwright.executors.xla.interop.interface import Call, JaxFunction
from graphwright.executors.xla.interop.resources import Variables
from graphwright.executors.xla.tracing import TraceOptions
from graphwright.executors.xla.values import Operand
from graphwright.formats import startup
from graphwright.support.errors import InputError


class _Trace(NamedTuple):
    captured: CapturedFunction
    results: Any
    """The structure of their pytree."""


class OfCallable(JaxFunction):
    """A function that takes and returns pytrees as its source does."""

    def __init__(
        self, source: Any, signature: str | None, options: TraceOptions, host: str
    ) -> None:
        if signature is not None or not callable(source):
            offered = getattr(source, "signatures", {})
            startup.check_signature(signature := signature or startup.DEFAULT_SIGNATURE, offered)
            self._loaded, source = source, offered[signature]  # It owns the variables.
        self._source, self._options, self._host = source, options, host
        self.__name__ = getattr(source, "__name__", type(source).__name__)
        self._declared = declared_inputs(source)
        with contextlib.suppress(TypeError, ValueError):
            self._parameters = inspect.signature(getattr(source, "call", source)).parameters
        if self._declared is not None:
            self._parameters = self._declared.signature.parameters
        self._known = Variables()
        self._traces: dict[Arguments, _Trace | Exception] = {}
        self._positions: dict[str, Operand] = {}
        """Those of the random ops, as the calls outside JAX's transformations have left them."""

    def traced(self, /, *args: Any, **kwargs: Any) -> Self:
        """Trace it for arguments like these, so that its variables are known. It does not run."""
        self._bind(args, kwargs)
        return self

    @property
    def variables(self) -> dict[str, Any]:
        """TensorFlow's variables, under the names that `weights` and `state` give them."""
        if not self._traces and (owned := getattr(self._source, "variables", None)):
            for variable in owned:
                self._known.add(variable)
        elif not self._traces and self._declared is not None:
            self.traced(*self._declared.args, **self._declared.kwargs)
        elif not self._traces:
            raise InputError("its variables are not known before a call, or `traced(*arguments)`")
        return dict(self._known.by_name)

    def _variables(self) -> Mapping[str, Operand]:
        return {name: self._known.read(name) for name in self.variables}

    def _counters(self) -> Collection[str]:
        traces = (each for each in self._traces.values() if isinstance(each, _Trace))
        return [name for each in traces for name in each.captured.step.counters]

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        arguments, arrays = Arguments.of(args, kwargs, self._declared)
        if isinstance(trace := self._trace(arguments), Exception):
            why = f"{type(trace).__name__}: {trace}"
            raise UntraceableError(f"the function cannot be traced. {why}") from trace
        captured, structure = trace
        feeds = [*arrays, *captured.captures]
        return Call(
            captured.step, feeds, captured.variables(), lambda ys: structure.unflatten(ys[:-1])
        )

    def _call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], weights: dict[str, Any], key: Any
    ) -> Any:
        """Outside JAX's transformations, a call has the effects that it has in TensorFlow."""
        if weights or is_staging():
            return super()._call(args, kwargs, weights, key)
        arguments, arrays = Arguments.of(args, kwargs, self._declared)
        try:
            if any(isinstance(x, jax.core.Tracer) for x in (*arrays, key)):
                return super()._call(args, kwargs, weights, _seed() if key is None else key)
            return self._with_effects(self._bind(args, kwargs), key)
        except UntraceableError as error:
            structures: list[Any] = []
            flat = functools.partial(self._flat, arguments, structures)
            results = eager.call(flat, arguments.converted(arrays), error)
            return structures[0].unflatten(results)

    def _with_effects(self, call: Call, key: Any) -> Any:
        positions = self._positions if key is None else {}
        key = _seed() if key is None and call.step.counters else key
        results, changes = call.step(call.feeds, call.variables, positions, key)
        for name, x in changes.items():
            if name in call.variables:
                self._known.by_name[name].assign(np.asarray(x))
            else:
                positions[name] = x
        return call.structured(results)

    def _trace(self, arguments: Arguments) -> _Trace | Exception:
        if arguments not in self._traces:
            structures: list[Any] = []
            try:
                for variable in getattr(self._source, "variables", ()):
                    self._known.add(variable)
                capturer = Capturer(
                    self._known, self._options, self._host, jax.config.jax_enable_x64
                )
                captured = capturer.capture(
                    lambda *xs: self._flat(arguments, structures, *xs), arguments.specs
                )
                self._traces[arguments] = _Trace(captured, structures[-1])
            except Exception as error:  # Eager mode will run it, or raise the user's own error.
                self._traces[arguments] = error
        return self._traces[arguments]

    def _flat(self, arguments: Arguments, structures: list[Any], *tensors: Any) -> list[Any]:
        """Call the source on a list of tensors, and note the structure of its results."""
        args, kwargs = arguments.holding(tensors)
        leaves, structure = jax.tree.flatten(_plain(self._source(*args, **kwargs)))
        structures.append(structure)
        return list(map(_as_tensor, leaves))


def _seed() -> Any:
    return jax.random.key(secrets.randbits(31))


def _plain(results: Any) -> Any:
    """Replace the lists and dicts that TensorFlow tracks, which JAX takes for leaves."""

    def unwrapped(x: Any) -> Any:
        if isinstance(x, Mapping | list | tuple):
            return _plain(dict(x) if isinstance(x, Mapping) else list(x))
        return None if isinstance(x, tf.Operation) else x

    return jax.tree.map(unwrapped, results)


def _as_tensor(result: Any) -> Any:
    try:
        return tf.convert_to_tensor(result)
    except (TypeError, ValueError):
        raise InputError(f"it returns a {type(result).__name__}, and JAX has only arrays") from None
