"""The files that a run writes besides the model: a report, and a dump of each pass."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from graphwright.errors import InputError
from graphwright.formats import saving
from graphwright.formats.model import Model
from graphwright.optimizer.meta import Optimized
from graphwright.options import Options
from graphwright.rewrite.observing import Observers
from graphwright.surgery import selection

if TYPE_CHECKING:
    from graphwright.inspection.history import History

File: TypeAlias = str | os.PathLike[str] | None

_PAGE_SUFFIXES = (".html", ".htm")


@dataclass
class SideFiles:
    model: Model
    options: Options
    report: Path | None
    dump: Path | None
    _history: History | None = field(default=None, init=False)

    @classmethod
    def of(
        cls, model: Model, options: Options, report: File, dump: File, **others: Path | None
    ) -> SideFiles:
        """`others` are the paths that the run uses besides, by what they are."""
        report, dump = (None if each is None else Path(each) for each in (report, dump))
        own = {"report": report, "dump": dump}
        for path in filter(None, own.values()):
            saving.check_not_input(model, path)
        is_known = report is None or report.suffix.lower() in (".json", *_PAGE_SUFFIXES)
        if report and (not is_known or os.path.isdir(report)):  # noqa: PTH112 (never raises)
            raise InputError(f"{report}: the report must be a .json or .html file")
        for (name, first), (other, second) in itertools.combinations((own | others).items(), 2):
            if first and second and name in own and saving.overlap(first, second):
                raise InputError(f"{first}: the {name} must lie apart from the {other}")
        return cls(model, options, report, dump)

    @property
    def _is_page(self) -> bool:
        return self.report is not None and self.report.suffix.lower() in _PAGE_SUFFIXES

    @contextlib.contextmanager
    def observer(self) -> Iterator[Observers]:
        """To follow a run in this process."""
        with contextlib.ExitStack() as stack:
            observers = Observers()
            if self._is_page:
                from graphwright.inspection.history import History

                self._history = History()
                observers.members.append(self._history)
            if self.dump is not None:
                from graphwright.inspection.dumping import dumping

                observers.members.append(stack.enter_context(dumping(self.dump)))
            yield observers

    @contextlib.contextmanager
    def reported(self, optimized: Optimized) -> Iterator[None]:
        """The report appears only if the block succeeds."""
        if self.report is None:
            yield
            return
        with saving.staged(self.report) as draft:
            draft.write_text(self._content(optimized), encoding="utf-8")
            yield

    def _content(self, optimized: Optimized) -> str:
        if not self._is_page:
            return optimized.report.to_json()
        from graphwright.report import html

        original = selection.select(self.model, self.options).model
        return html.render(optimized.report, original, optimized.model, self._history)
