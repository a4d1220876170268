"""The files that a run writes besides the model: a report, and a dump of each pass."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from graphwright.config.options import Options
from graphwright.formats import saving
from graphwright.formats.model import Model
from graphwright.optimizer.meta import Optimized
from graphwright.passes.surgery import selection
from graphwright.rewrite.observing import Observer
from graphwright.support import output
from graphwright.support.errors import InputError
from graphwright.support.paths import Claims

if TYPE_CHECKING:
    from graphwright.tools.inspection.history import History

File: TypeAlias = str | os.PathLike[str] | None

_PAGE_SUFFIXES = (".html", ".htm")


@dataclass
class SideFiles:
    """The report and the dump of one run."""

    model: Model
    options: Options
    report: Path | None
    dump: Path | None
    _history: History | None = field(default=None, init=False)
    _warnings: list[str] = field(default_factory=list, init=False)

    @classmethod
    def of(
        cls, model: Model, options: Options, report: File, dump: File, claims: Claims | None = None
    ) -> SideFiles:
        """Checks both paths before the work. `claims` are those of a run that writes more."""
        if report is None and dump is None:
            return cls(model, options, None, None)
        claims = claims or saving.claims_of(model, options.files)
        if dump is not None:
            from graphwright.tools.inspection import dumping

            dumping.claim(claims, dump)
        if report is not None:
            if Path(report).suffix.lower() not in (".json", *_PAGE_SUFFIXES):
                raise InputError(f"{report}: the report must be a .json or .html file")
            saving.claim_file(claims, report, "the report")
        return cls(model, options, *(Path(each) if each else None for each in (report, dump)))

    @property
    def written(self) -> dict[str, Path]:
        """The files by their role."""
        own = {"the report": self.report, "the dump": self.dump}
        return {role: path.resolve() for role, path in own.items() if path}

    @property
    def _is_page(self) -> bool:
        return self.report is not None and self.report.suffix.lower() in _PAGE_SUFFIXES

    @contextlib.contextmanager
    def observers(self) -> Iterator[list[Observer]]:
        """Yields the observers that the report and the dump need to follow a run."""
        with contextlib.ExitStack() as stack:
            observers: list[Observer] = []
            if self._is_page:
                from graphwright.tools.inspection.history import History

                self._history = History()
                observers.append(self._history)
            if self.dump is not None:
                from graphwright.tools.inspection.dumping import dumping

                observers.append(stack.enter_context(dumping(self.dump, self._warnings.append)))
            yield observers

    @contextlib.contextmanager
    def reported(self, optimized: Optimized) -> Iterator[None]:
        """Writes the report, which appears only if the block succeeds."""
        report = optimized.report
        report.warnings += self._warnings
        if self.report is None:
            yield
            return
        render = self._page(optimized) if self._is_page else report.to_json
        with output.file(self.report) as staged:
            # Written first, so that a disk which is too full for it leaves the old model alone.
            staged.write_text(content := render(), encoding="utf-8")
            yield
            if content != (content := render()):  # Saving measures the output, and may warn.
                staged.write_text(content, encoding="utf-8")

    def _page(self, optimized: Optimized) -> Callable[[], str]:
        from graphwright.tools.report.html import Page

        original, options, _ = selection.select(self.model, self.options)
        return Page(original, optimized, options, self._history).render
