"""An optimized model with its report and verdict, ready to be saved."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from graphwright import onnx
from graphwright.config.options import Options
from graphwright.config.target import Feature, Target
from graphwright.formats import footprint, object_graph, saving
from graphwright.formats.model import Kind, Model
from graphwright.formats.signature_keys import SignatureKeys
from graphwright.optimizer import meta, safety_net
from graphwright.optimizer.collector import collector_paused
from graphwright.optimizer.outcome import Report
from graphwright.passes.surgery.duplicate_signatures import without_duplicates
from graphwright.rewrite.observing import Observer
from graphwright.support.errors import InputError
from graphwright.support.paths import Claims
from graphwright.tools.verification import Verdict

if TYPE_CHECKING:
    from graphwright.onnx.model import OnnxModel


class Result:
    """An optimized model. Weights that did not change are still those of the input."""

    def __init__(self, optimized: meta.Optimized, options: Options, original: Model) -> None:
        self._original, self._options = original, options
        optimized.report.warnings += saving.warnings(optimized.model)
        self._optimized = optimized.with_each_model(saving.anchored)
        with safety_net.under("measuring the files", self.report.warnings):
            self.report.disk_bytes_before = footprint.of_input(original)
            self.report.disk_bytes_after = footprint.of(self._model, self.report.bytes_after)
        self._in_use = saving.sources(self._model, options.files)
        keys = SignatureKeys(self._model.parts[0].header)
        named = (options.renames.get(name, name) for name in (*options.fetches, *options.feeds))
        is_chosen = options.signatures or not all(map(keys.is_key, named))
        self._may_drop_duplicates = options.freeze and not is_chosen
        self._is_for_converters = not Target.of(options).has(Feature.TENSORFLOW_SEMANTICS)
        self.verdict: Verdict | None = None
        """What verifying found, if it was asked for."""
        self._in_floats: Result | None = None
        """What a calibrated result was made from, and its error is measured against."""

    @property
    def report(self) -> Report:
        """What the run did."""
        return self._optimized.report

    @property
    def _model(self) -> Model:
        return self._optimized.model

    @functools.cached_property
    def _onnx(self) -> OnnxModel:
        """The result in ONNX. One for another target is made again from the original."""
        onnx.require()
        from graphwright.onnx.export import export

        if self._options.is_for_onnx:
            return export(self._optimized, self._options, self._original)
        again = optimize_model(self._original, self._options.for_onnx())
        self.report.accuracy = again.report.accuracy
        model = again._onnx
        self.report.notes += (note for note in again.report.notes if note not in self.report.notes)
        if self.verdict:
            self.report.warnings.append('the ONNX model was not verified; give target="onnx"')
        return model

    def packaged(self) -> Result:
        """The same with the forms of a frozen model, for a run that has left those out."""
        if self._options.is_for_onnx:
            return self
        with collector_paused():
            self._optimized.package(self._options)
        return Result(self._optimized, self._options, self._original)

    def serialize(self) -> bytes:
        """Return the binary message, of the same kind as the input. Frozen weights are in it.

        For the target onnx, it is the ONNX model.
        """
        if self._options.is_for_onnx:
            return b"".join(self._onnx.chunks())
        return b"".join(saving.encoded(self._optimized.for_file, self._model.kind))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `.pb`, `.pbtxt`, `.meta` or `.onnx` as the name says, or else a SavedModel.

        A trailing slash also means a SavedModel, and any other suffix keeps the input's format.
        What happens to other files in an existing folder is added to the report's warnings.
        """
        if saving.is_onnx(path):
            saving.claim_file(Claims(self._in_use), path, "the output")
            if data := self._onnx.save(path):
                self.report.notes.append(f"The weights are in {data.name}, which must go with it")
            self.report.disk_bytes_after = self._onnx.size
            return
        model = self._optimized.for_file
        kind = saving.claim_model(Claims(self._in_use), model, path)
        if kind is not Kind.SAVED_MODEL and self._optimized.forms and not self.report.fetches:
            raise InputError(f"{path}: {object_graph.NO_SIGNATURE}")
        if kind is Kind.SAVED_MODEL and model.folder is None:
            try:
                model = self._servable()
            except InputError as error:
                raise InputError(f"{path}: cannot write a SavedModel: {error}") from None
        elif kind is Kind.SAVED_MODEL:
            model = self._optimized.for_folder
        elif kind is Kind.GRAPH_DEF:
            model = self._without_duplicates() if self._may_drop_duplicates else model
            if self._is_for_converters and model.kind is Kind.SAVED_MODEL:
                from graphwright.passes.packaging.control_flow import kept_functional

                model = model.with_parts([kept_functional(model.parts[0])])
        saving.save(model, path, kind, self.report.warnings.append)
        self.report.disk_bytes_after = footprint.of_output(model, Path(path), kind)

    def _servable(self) -> Model:
        return self._optimized.servable()

    def _without_duplicates(self) -> Model:
        """A GraphDef has no signatures, and converters would take the copy for a second input."""
        model = self._optimized.for_file
        part, dropped = without_duplicates(model.parts[0])
        note = "A GraphDef leaves out the signature {}, which repeats {}"
        notes = (note.format(*pair) for pair in dropped.items())
        self.report.notes[:] = dict.fromkeys([*self.report.notes, *notes])
        return model.with_parts([part])


def optimize_model(
    model: Model,
    options: Options,
    progress: Callable[[str], None] = lambda _: None,
    observers: Sequence[Observer] = (),
    is_for_one_file: bool = False,
    allow_side_effects: bool = False,
) -> Result:
    """Optimize a model that has been loaded, with options that have been checked."""
    if options.calibration is not None:
        from graphwright.tools.calibration import calibrated

        def in_floats(plain: Options) -> meta.Optimized:
            return meta.optimize(model, plain, progress, observers, is_packaged=False)

        return calibrated(model, options, in_floats, progress, observers, allow_side_effects)
    optimized = meta.optimize(model, options, progress, observers, is_for_one_file)
    return Result(optimized, options, model)
