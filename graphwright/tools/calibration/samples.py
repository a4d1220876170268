"""Reads the user's samples as the feeds of one run after another."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from graphwright.analysis.program import Program
from graphwright.config.options import Options
from graphwright.executors import feeding
from graphwright.executors.host_arrays import host_array, is_inexact
from graphwright.formats import arrays, linking, startup
from graphwright.formats.model import Model
from graphwright.formats.references import node_name
from graphwright.formats.signature_keys import INPUT, SignatureKeys
from graphwright.ir import Array, Shape, Value, shapes
from graphwright.ops.sources import Placeholder
from graphwright.support.errors import InputError, concerning
from graphwright.support.phrases import Step, listing

Feeds: TypeAlias = dict[str, Array]
_FEWEST_RUNS, _HELD_BACK_EVERY = 8, 4


class _InMemory:
    """An array that is read as a `Stream` is."""

    def __init__(self, given: Any) -> None:
        self._array, self._start = np.atleast_1d(host_array(given)), 0
        self.shape = np.shape(given)

    def take(self, count: int) -> Array:
        self._start += count
        return self._array[self._start - count : self._start]


_Openers: TypeAlias = Mapping[str, Callable[[], arrays.Stream | _InMemory]]


def served(program: Program) -> dict[str, feeding.Request]:
    """Give the signatures that users call."""
    public = startup.signatures(program.part.header)
    return {key: each for key, each in feeding.signatures(program).items() if key in public}


class Samples:
    """All samples, checked against the inputs that some fetches need. Every fourth is held back."""

    def __init__(
        self,
        options: Options,
        original: Model,
        program: Program,
        fetches: Sequence[str],
        progress: Callable[[str], None],
    ) -> None:
        assert options.calibration is not None
        self._source, self._renamed = options.calibration, options.renamed
        self._old_keys = SignatureKeys(startup.tagged(original, options.tags).header)
        self._program, self._fetches, self._progress = program, fetches, progress
        self._keys, self._signatures = program.keys(), served(program)
        stated = (name for each in self._signatures.values() for name in each.feeds)
        self._fed = set(map(node_name, (*options.feeds, *stated)))
        self.origin = str(self._source) if isinstance(self._source, Path) else "the calibration"
        progress("checking the samples")
        self.count = sum(1 for _ in self._runs())
        if self.count < _FEWEST_RUNS:
            raise InputError(
                f"{self.origin}: it has samples for {self.count} runs, and calibration needs "
                f"at least {_FEWEST_RUNS}. They go along the first axis of each array"
            )
        self.held_back = self.count // _HELD_BACK_EVERY
        self.first = next(self._runs())

    def for_fitting(self, title: str, most: int | None = None) -> Iterator[Feeds]:
        """Yield the feeds that choices may rest on, and show progress under a title."""
        runs = (x for i, x in enumerate(self._runs(), 1) if i % _HELD_BACK_EVERY)
        return self._counted(runs, title, min(self.count - self.held_back, most or self.count))

    def for_judging(self, title: str) -> Iterator[Feeds]:
        """The same for the others."""
        runs = itertools.islice(self._runs(), _HELD_BACK_EVERY - 1, None, _HELD_BACK_EVERY)
        return self._counted(runs, title, self.held_back)

    def _counted(self, runs: Iterator[Feeds], title: str, total: int) -> Iterator[Feeds]:
        for done, feeds in zip(range(total), runs, strict=False):
            self._progress(Step(title, done, total))
            yield feeds

    def _runs(self) -> Iterator[Feeds]:
        if not isinstance(source := self._source, Path):
            openers = {name: lambda x=x: _InMemory(x) for name, x in source.items()}
            with concerning(self.origin):
                yield from self._read(openers)
            return
        for path in arrays.files_in(source):
            with arrays.streams(path) as found, concerning(path):
                yield from self._read(found)

    def _inputs(self, names: Sequence[str]) -> dict[Value, str]:
        """Find the array of each input. Others, such as labels, are passed over."""
        graph, found = self._program.module.main, dict[Value, str]()
        for name in names:
            # A tensor's samples also serve the input of its key in each other signature.
            key = self._keys.key_of(self._renamed(self._old_keys.key_of(name, INPUT)), INPUT)
            with contextlib.suppress(InputError):
                for tensor in self._keys.each_plain(key, INPUT):
                    value = linking.find_value(graph, tensor)
                    if value.node.name in self._fed or isinstance(value.node.op, Placeholder):
                        found[value] = name
        if unfed := self._program.subgraph(map(repr, found), self._fetches).unfed():
            missing = [self._keys.key_of(repr(node.outputs[0]), INPUT) for node in unfed]
            advice = "; --signature drops a signature" * (len(self._signatures) > 1)
            raise InputError(
                f"it has no samples of {listing(list(dict.fromkeys(missing)))}, "
                f"only of {listing(names) or 'nothing'}{advice}"
            )
        return found

    def _declared(self, value: Value) -> Shape | None:
        op, module = value.node.op, self._program.module
        stated = (each.feeds.get(repr(value)) for each in self._signatures.values())
        own = op.declared_dims(module.producer) if isinstance(op, Placeholder) else None
        return own if own is not None else next((x for x in stated if x is not None), None)

    def _read(self, openers: _Openers) -> Iterator[Feeds]:
        inputs = self._inputs(list(openers))
        columns = {
            repr(value): _Column(name, openers[name](), self._declared(value))
            for value, name in inputs.items()
        }
        batch = max((column.fixed_batch for column in columns.values()), default=1)
        counts = {c.name: c.count(batch) for c in columns.values() if c.stream.shape}
        if len(set(counts.values())) > 1:
            found = listing([f"{name} for {count}" for name, count in counts.items()])
            raise InputError(f"its arrays have samples for different numbers of runs: {found}")
        for number in range(min(counts.values(), default=1)):
            feeds = {name: column.take(number, batch) for name, column in columns.items()}
            yield feeding.converted(self._program, feeds)


class _Column:
    """The samples of one input: its rows, or whole tensors if it has one axis more."""

    def __init__(self, name: str, stream: arrays.Stream | _InMemory, dims: Shape | None) -> None:
        self.name, self.stream, shape = name, stream, stream.shape
        self._is_batched = bool(shape) and (dims is None or len(dims) == len(shape))
        first = dims[0] if dims and self._is_batched else None
        self.fixed_batch = first if isinstance(first, int) and first > 0 else 1
        try:
            shapes.merge_shapes((None, *shape[1:]) if self._is_batched else shape[1:], dims)
        except shapes.ShapeError:
            raise InputError(
                f"{name} has the shape {shapes.spelled(shape)}, but the model takes "
                f"{shapes.spelled(dims or ())}, with the samples along the first axis"
            ) from None
        self._constant = None if shape else stream.take(1)

    def count(self, batch: int) -> int:
        return self.stream.shape[0] // (batch if self._is_batched else 1)

    def take(self, run: int, batch: int) -> Array:
        count = batch if self._is_batched else 1
        x = self.stream.take(count) if self._constant is None else self._constant
        if is_inexact(x) and (bad := np.isnan(x).reshape(count, -1).any(1)).any():
            raise InputError(f"{self.name} has NaN in sample {run * count + bad.argmax()}")
        return x if self._is_batched else x[0, ...]
