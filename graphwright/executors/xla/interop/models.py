"""A model's file as a JAX function: of listed feeds and fetches, or of a signature's keys."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from graphwright.analysis.program import Program
from graphwright.executors.xla.function import PureStep
from graphwright.executors.xla.interop.interface import Call, JaxFunction, require_shape
from graphwright.executors.xla.tracing import TraceOptions
from graphwright.executors.xla.values import Operand
from graphwright.formats import references, startup
from graphwright.formats.signature_keys import INPUT, OUTPUT
from graphwright.support.errors import InputError, concerning, suggestion
from graphwright.support.phrases import listing


class OfFetches(JaxFunction):
    """A function of the feeds that returns a tuple of the fetches."""

    def __init__(
        self,
        program: Program,
        feeds: Sequence[str],
        fetches: Sequence[str],
        options: TraceOptions,
        host: str,
    ) -> None:
        options = replace(options, gradients=program.custom_gradients)
        self._step = PureStep(program, program.subgraph(feeds, fetches), options, host)
        known = {node.name for node in self._step.traced.names}
        for name in options.host_results.keys() - known:
            hint = suggestion(name, known)
            raise InputError(f"host_results names {name!r}, which does not run.{hint}")

    @property
    def weights(self) -> dict[str, Any]:
        """The floating-point variables, and constants of more than one element, by node name."""
        return super().weights | self._step.constants

    def _variables(self) -> Mapping[str, Operand]:
        return self._step.variables

    def _counters(self) -> Collection[str]:
        return self._step.counters

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        if kwargs or len(args) != len(self._step.feeds):
            got = f"the keyword {next(iter(kwargs))!r}" if kwargs else len(args)
            raise TypeError(
                f"expected one argument for each of {list(self._step.feeds)}, but got {got}"
            )
        return Call(self._step, args, self._variables(), tuple)

    def _check_state(self, state: Mapping[str, Any]) -> None:
        """The state of another signature fits too."""
        unused = set(self._step.schedules.names.values()).difference(
            self._variables(), self._counters()
        )
        super()._check_state({name: x for name, x in state.items() if name not in unused})


class OfSignature(OfFetches):
    """A function of a signature's inputs, as keywords or a dict, that returns a dict."""

    def __init__(
        self, program: Program, name: str | None, options: TraceOptions, host: str
    ) -> None:
        offered = startup.signatures(program.part.header)
        if not offered:
            raise InputError(f"{program.origin}: it has no signature, so give feeds and fetches")
        only = next(iter(offered)) if len(offered) == 1 else startup.DEFAULT_SIGNATURE
        with concerning(program.origin):
            startup.check_signature(name := name or only, offered)
        inputs, outputs = (side.of(offered[name]) for side in (INPUT, OUTPUT))
        self._parameters, self._outputs = sorted(inputs), sorted(outputs)
        if parts := [key for side in (inputs, outputs) for key in side if not side[key].name]:
            raise InputError(f"{parts[0]!r} is made of several tensors, so give feeds and fetches")
        self._shapes = {key: next(references.tensors(info))[1].dims for key, info in inputs.items()}
        feeds = [inputs[key].name for key in self._parameters]
        super().__init__(
            program, feeds, [outputs[key].name for key in self._outputs], options, host
        )

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Call:
        keys, given = list(self._parameters), dict(kwargs)
        if len(args) == 1 and isinstance(args[0], Mapping):
            given |= args[0]
        elif len(args) == len(keys) == 1 and not kwargs:
            given = dict.fromkeys(keys, args[0])
        elif args:
            raise TypeError(f"give the inputs as keywords or in a dict: {listing(keys, 10)}")
        for key in (key for key in given if key not in keys):
            hint = suggestion(key, keys) or f" The inputs are {listing(keys, 10)}."
            raise TypeError(f"the signature has no input {key!r}.{hint}")
        if missing := [key for key in keys if key not in given]:
            raise TypeError(f"these inputs need a value: {listing(missing, 10)}")
        for key, stated in self._shapes.items():
            require_shape(key, given[key], stated)
        call = super()._bind([given[key] for key in keys], {})
        return call._replace(structured=lambda ys: dict(zip(self._outputs, ys, strict=True)))
