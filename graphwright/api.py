"""The public functions: read, optimize, write, report."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from graphwright.config.arguments import options_of
from graphwright.config.keywords import Arguments
from graphwright.config.option_forms import names
from graphwright.config.options import Options
from graphwright.formats import loading, saving
from graphwright.formats.model import Model
from graphwright.tools.report.files import SideFiles
from graphwright.tools.result import Result, optimize_model
from graphwright.tools.verification import Check, Verdict

if TYPE_CHECKING:
    import networkx

    from graphwright.tools.inspection.difference import Difference
    from graphwright.tools.inspection.summary import ModelSummary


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

    `source` is a path, bytes, a message, a Keras model or a traced function. `config` is a
    RewriterConfig or ConfigProto as a path, text, a dict or a message. TensorFlow's own messages
    do for both. The other arguments are those of `graphwright optimize`; see docs/usage.md.

    Raises `InputError` for bad input, and `OptimizationError` when the work fails.
    """
    options = options_of(config, arguments).using(inputs=check_of(verify).inputs)
    model = loading.load(source).with_checkpoint(checkpoint)
    files = SideFiles.of(model, options, report, dump)
    with files.observers() as observers:
        allows = check_of(verify).allow_side_effects
        result = optimize_model(model, options, observers=observers, allow_side_effects=allows)
    return reported(verified(model, result, options, verify), files)


def check_of(verify: bool | Check) -> Check:
    """Return how a model may be run."""
    return verify if isinstance(verify, Check) else Check()


def reported(result: Result, files: SideFiles) -> Result:
    """Write the report, and keep a later `save` from overwriting it or the dump."""
    if files.report and files.options.is_for_onnx:
        _ = result._onnx  # The report is to be one of that.
    with files.reported(result._optimized):
        result._in_use += files.written.items()
        return result


def verified(
    model: Model, result: Result, options: Options, verify: bool | Check, may_lower: bool = True
) -> Result:
    """Verify the result if asked. A mismatch raises an error that names the rewrite at fault."""
    if verify:
        from graphwright.tools.verification import bisection, onnx_files

        check, subject = check_of(verify), result
        if result._in_floats:
            subject = result._in_floats.packaged()
            options = subject._options
            result.report.notes.append("The model was verified as it was before it lost precision")
        if options.is_for_onnx and may_lower:
            result.verdict = onnx_files.verify_export(
                model, subject._model, subject._onnx, options, check
            )
        else:
            result.verdict = bisection.verify_optimization(model, subject._model, options, check)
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
    """Run two models on the same inputs, and compare their results and variables.

    The second may be an ONNX file.
    """
    from graphwright.tools.verification import onnx_files
    from graphwright.tools.verification.comparator import Comparator

    given = {"fetches": fetches, "feeds": feeds, "shapes": shapes, "exact": exact}
    options = options_of(None, given)
    first = loading.load(original).with_checkpoint(checkpoint)
    if isinstance(other, str | os.PathLike) and saving.is_onnx(other):
        return onnx_files.verify_file(first, Path(other), options, check or Check())
    second = loading.load(other).with_checkpoint(checkpoint)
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
    from graphwright.tools.inspection import summary

    given = {"fetches": fetches, "feeds": feeds, "signatures": signatures, "tags": tags}
    options = options_of(None, {**given, "shapes": shapes, "hardware": hardware})
    return summary.summarize(loading.load(source), options)


def diff(first: Any, second: Any, *, tags: Iterable[str] = ()) -> Difference:
    """Compare two models by the names of their nodes. The result is false if they do not differ."""
    from graphwright.tools.inspection import difference

    return difference.compare(loading.load(first), loading.load(second), names(tags, "tags"))


def to_networkx(
    source: Any, function: str | None = None, *, tags: Iterable[str] = ()
) -> networkx.MultiDiGraph[str]:
    """Convert a model's main graph, or the body of a function, to networkx. See docs/looking.md."""
    from graphwright.tools.inspection import export

    return export.to_networkx(loading.load(source), function, names(tags, "tags"))
