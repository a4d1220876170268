"""The error of an output: the norm of its change, over its own norm less each row's mean."""

from __future__ import annotations

import math

import numpy as np

from graphwright.executors.host_arrays import is_inexact
from graphwright.ir import Array
from graphwright.optimizer.outcome import OutputError


class ErrorSum:
    """Accumulates the error of one output over samples.

    Rows of one element are taken less their common mean. For integers and strings, the error is
    the share of the elements that differ.
    """

    def __init__(self) -> None:
        self._change = self._spread = 0.0
        self._is_float = True
        self._rows = self._same_top = 0
        self._scalars = np.zeros(3)
        """Their number, sum and sum of squares."""
        self._runs, self._squared_changes = 0, 0.0

    def add(self, want: Array, got: Array) -> None:
        """Take in one run's results."""
        self._is_float = is_inexact(want)
        is_alike = want.shape == got.shape  # If a size depends on the data, all counts as wrong.
        if self._is_float:
            change = self._add_floats(want, got if is_alike else np.zeros_like(want))
        else:
            change = float(np.count_nonzero(want != got) if is_alike else want.size)
            self._spread += want.size
        change = change if want.size else float(not is_alike)
        self._change += change
        self._runs += 1
        self._squared_changes += change * change

    def _add_floats(self, want: Array, got: Array) -> float:
        wide = np.complex128 if want.dtype.kind == "c" else np.float64
        want, got = (np.atleast_1d(x).astype(wide) for x in (want, got))
        finite = np.where(np.isfinite(want), want, 0)
        if want.shape[-1] == 1:
            self._scalars += want.size, finite.real.sum(), _squares(finite)
        elif want.size:
            self._spread += _squares(finite - finite.mean(-1, keepdims=True))
            self._rows += want.size // want.shape[-1]
            self._same_top += int(np.sum(want.argmax(-1) == got.argmax(-1)))
        with np.errstate(all="ignore"):
            is_same = (want == got) | (np.isnan(want) & np.isnan(got))
            return _squares(np.where(is_same, 0, got - want))

    @property
    def error(self) -> float:
        """Of all that was added. A new NaN or infinity makes it infinite."""
        count, total, squares = self._scalars
        spread = self._spread + (squares - total**2 / count if count else 0)
        if not self._change:
            return 0.0
        ratio = float(self._change / spread) if spread > 0 else math.inf
        return math.inf if math.isnan(ratio) else math.sqrt(ratio) if self._is_float else ratio

    @property
    def margin(self) -> float:
        """The factor that adds two standard errors, which is large where a few runs make it all."""
        if not 0 < self.error < math.inf:
            return 1
        variance = max(self._squared_changes - self._change**2 / self._runs, 0)
        growth = 1 + 2 * math.sqrt(variance) / self._change
        return math.sqrt(growth) if self._is_float else growth

    def named(self, name: str) -> OutputError:
        """As the report has it."""
        return OutputError(name, self.error, self._same_top / self._rows if self._rows else None)


def _squares(x: Array) -> float:
    return float(np.vdot(x, x).real)
