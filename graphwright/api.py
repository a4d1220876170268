"""The public functions: read, optimize, write, report."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from graphwright.errors import InputError
from graphwright.formats import loading, saving
from graphwright.formats.model import Kind, Model
from graphwright.optimizer import meta
from graphwright.optimizer.outcome import Report
from graphwright.option_forms import names
from graphwright.options import Options
from graphwright.report.files import SideFiles
from graphwright.rewrite.observing import Observer
from graphwright.settings.arguments import options_of
from graphwright.settings.keywords import Arguments
from graphwright.support.paths import Claims
from graphwright.surgery.duplicate_signatures import without_duplicates
from graphwright.verification import Check, Verdict

if TYPE_CHECKING:
    import networkx

    from graphwright.inspection.difference import Difference
    from graphwright.inspection.summary import ModelSummary


class Result:
    """An optimized model. Weights that did not change are still those of the input."""

    def __init__(self, optimized: meta.Optimized, options: Options) -> None:
        optimized.report.warnings += saving.warnings(optimized.model)
        self._optimized = replace(optimized, model=saving.anchored(optimized.model))
        self._in_use = saving.sources(self._model, options.files)
        is_chosen = options.signatures or options.fetches or options.feeds
        self._may_drop_duplicates = options.freeze and not is_chosen
        self.verdict: Verdict | None = None
        """What verifying found, if it was asked for."""

    @property
    def report(self) -> Report:
        """What the run did."""
        return self._optimized.report

    @property
    def _model(self) -> Model:
        return self._optimized.model

    def serialize(self) -> bytes:
        """Return the binary message, of the same kind as the input."""
        return b"".join(saving.encoded(self._model, self._model.kind))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.pb`, `.pbtxt` or `.meta` as the name says, or without a suffix, a SavedModel.

        A trailing slash also means a SavedModel, and any other suffix keeps the input's format.
        What happens to other files in an existing folder is added to the report's warnings.
        """
        model = self._optimized.model
        kind = saving.claim_model(Claims(self._in_use), model, path)
        if kind is Kind.SAVED_MODEL and model.folder is None:
            try:
                model = self._servable()
            except InputError as error:
                raise InputError(f"{path}: cannot write a SavedModel: {error}") from None
        elif kind is Kind.GRAPH_DEF and self._may_drop_duplicates:
            model = self._without_duplicates()
        saving.save(model, path, kind, self.report.warnings.append)

    def _servable(self) -> Model:
        return self._optimized.servable()

    def _without_duplicates(self) -> Model:
        """A GraphDef has no signatures, and converters would take the copy for a second input."""
        part, dropped = without_duplicates(self._model.parts[0])
        note = "A GraphDef leaves out the signature {}, which repeats {}"
        notes = (note.format(*pair) for pair in dropped.items())
        self.report.notes[:] = dict.fromkeys([*self.report.notes, *notes])
        return self._model.with_parts([part])


def optimize(
    source: Any,
    config: Any = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    verify: bool | Check = False,
    report: str | os.PathLike[str] | None = None,
    dump: str | os.PathLike[str] | None = None,
    **arguments: Unpack[Arguments],
) -> Result:
    """Optimize a GraphDef, MetaGraphDef or SavedModel.

    `source` is a path, bytes or a message. `config` is a RewriterConfig or ConfigProto as a path,
    text, a dict or a message. TensorFlow's own messages do for both. The other arguments are
    those of `graphwright optimize`; see docs/usage.md.

    Raises `InputError` for bad input, and `OptimizationError` when the work fails.
    """
    options = options_of(config, arguments).using(inputs=inputs_of(verify))
    model = loading.load(source).with_checkpoint(checkpoint)
    files = SideFiles.of(model, options, report, dump)
    with files.observer() as observer:
        result = optimize_model(model, options, observer=observer)
    return reported(verified(model, result, options, verify), files)


def inputs_of(verify: bool | Check) -> object:
    """Return the feeds that verification was given, which may be a file."""
    return verify.inputs if isinstance(verify, Check) else None


def reported(result: Result, files: SideFiles) -> Result:
    """Write the report, and keep a later `save` from overwriting it or the dump."""
    with files.reported(result._optimized):
        result._in_use += files.written.items()
        return result


def verified(model: Model, result: Result, options: Options, verify: bool | Check) -> Result:
    """Verify the result if asked. A mismatch raises an error that names the rewrite at fault."""
    if verify:
        from graphwright.verification import bisection

        check = verify if isinstance(verify, Check) else Check()
        result.verdict = bisection.verify_optimization(model, result._model, options, check)
        remarks = result.report.notes if result.verdict.passed else result.report.warnings
        remarks += result.verdict.lines()
    return result


def verify(
    original: Any,
    other: Any,
    check: Check | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    fetches: Iterable[str] = (),
    feeds: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    exact: bool = False,
) -> Verdict:
    """Run two models on the same inputs, and compare their results and variables."""
    from graphwright.verification.comparator import Comparator

    given = {"fetches": fetches, "feeds": feeds, "shapes": shapes, "exact": exact}
    options = options_of(None, given)
    first, second = (loading.load(each).with_checkpoint(checkpoint) for each in (original, other))
    return Comparator(first, second, options, check or Check()).verdict(second)


def inspect(
    source: Any,
    *,
    fetches: Iterable[str] = (),
    feeds: Iterable[str] = (),
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    signatures: Iterable[str] = (),
    tags: Iterable[str] = (),
    hardware: str | os.PathLike[str] | Mapping[str, Any] | None = None,
) -> ModelSummary:
    """Summarize a model's signatures, inputs, outputs, ops and costs. See docs/looking.md."""
    from graphwright.inspection import summary

    given = {"fetches": fetches, "feeds": feeds, "signatures": signatures, "tags": tags}
    options = options_of(None, {**given, "shapes": shapes, "hardware": hardware})
    return summary.summarize(loading.load(source), options)


def diff(first: Any, second: Any, *, tags: Iterable[str] = ()) -> Difference:
    """Compare two models by the names of their nodes. The result is false if they do not differ."""
    from graphwright.inspection import difference

    return difference.compare(loading.load(first), loading.load(second), names(tags, "tags"))


def to_networkx(
    source: Any, function: str | None = None, *, tags: Iterable[str] = ()
) -> networkx.MultiDiGraph[str]:
    """Convert a model's main graph, or the body of a function, to networkx. See docs/looking.md."""
    from graphwright.inspection import export

    return export.to_networkx(loading.load(source), function, names(tags, "tags"))


def optimize_model(
    model: Model,
    options: Options,
    progress: Callable[[str], None] = lambda _: None,
    observer: Observer | None = None,
    is_for_one_file: bool = False,
) -> Result:
    """Optimize a model that has been loaded, with options that have been checked."""
    return Result(meta.optimize(model, options, progress, observer, is_for_one_file), options)
