"""The public functions: read, optimize, write, report."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from graphwright.errors import InputError
from graphwright.formats import loading, saving, serving
from graphwright.formats.config import read_config
from graphwright.formats.model import Kind, Model
from graphwright.optimizer import meta
from graphwright.optimizer.outcome import Report
from graphwright.options import DEFAULT_FOLD_LIMIT, Options


class Result:
    """An optimized model. Weights that did not change are still those of the input."""

    def __init__(self, optimized: meta.Optimized) -> None:
        self._optimized = optimized

    @property
    def report(self) -> Report:
        return self._optimized.report

    def serialize(self) -> bytes:
        """The binary message, of the same kind as the input."""
        model = self._optimized.model
        return b"".join(saving.encoded(model, model.kind))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.pb`, `.pbtxt` or `.meta` as the name says, or without a suffix, a SavedModel.

        Any other suffix keeps the input's format.
        """
        model, path = self._optimized.model, Path(path)
        kind = saving.output_kind(model, path)
        if kind is Kind.SAVED_MODEL and model.folder is None:
            try:
                model = serving.as_saved_model(model, self._optimized.endpoints)
            except InputError as error:
                raise InputError(f"{path}: cannot write a SavedModel: {error}") from None
        saving.save(model, path, kind)


def optimize(
    source: Any,
    config: Any = None,
    *,
    fetches: Iterable[str] = (),
    feeds: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    target: str = "portable",
    trust_shapes: bool = False,
    exact: bool = False,
    fold_limit: int = DEFAULT_FOLD_LIMIT,
) -> Result:
    """Optimize a GraphDef, MetaGraphDef or SavedModel.

    `source` is a path, bytes or a message. `config` is a RewriterConfig or ConfigProto as a path,
    text, a dict or a message. TensorFlow's own messages do for both. The other arguments are
    those of `graphwright optimize`; see docs/usage.md.

    Raises `InputError` for bad input, and `OptimizationError` when the work fails.
    """
    options = Options(
        config=read_config(config),
        fetches=_names(fetches, "fetches"),
        feeds=_names(feeds, "feeds"),
        shapes={name: _dims(name, shapes[name]) for name in _names(shapes, "shapes")}
        if shapes
        else {},
        trust_shapes=trust_shapes,
        target=target,
        exact=exact,
        fold_limit=fold_limit,
    )
    return optimize_model(loading.load(source), options)


def optimize_model(
    model: Model, options: Options, progress: Callable[[str], None] = lambda _: None
) -> Result:
    return Result(meta.optimize(model, options, progress))


def _names(names: Iterable[str] | None, argument: str) -> tuple[str, ...]:
    listed = (names,) if isinstance(names, str) else tuple(names or ())
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"{argument} must be names, such as 'logits' or 'logits:0'")
    return listed


def _dims(name: str, shape: Sequence[int | None]) -> tuple[int | None, ...]:
    try:
        return tuple(None if n is None or n == -1 else operator.index(n) for n in shape)
    except (TypeError, ValueError):
        raise InputError(f"the shape of {name!r} must hold sizes or None, not {shape!r}") from None
