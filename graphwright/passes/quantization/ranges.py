"""Chooses the levels of activations, by the least expected error in the layers that read them.

Each channel gets a step of its own, which the weights around it make up for. That moves outliers
into the weights, as SmoothQuant and cross-layer equalization do. Ranges are cross-validated: one
that fits half of the samples is judged on the other half, so it may also exceed their extremes.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphwright.analysis.calibration import FOLDS, Statistics
from graphwright.ir import Array
from graphwright.passes.quantization.layers import TrainedRange

TOP, MIDDLE = 255, 128
TINY = 1e-30
_MARGINS = np.array([0.15, 0.25, 0.35, 0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.2, 1.35, 1.5, 1.7, 2])
_QUANTILES = (0.05, 0.3, 0.6, 0.85, 0.96, 0.995, 1)
"""Of the channels that get more than the range that they need, and so flatter weights."""
_COMPENSATION = 0.6
"""The share of the weights' squared error that their rounding does not make up for."""
_CLIPPING = 0.5
"""Clipping counts for less than rounding, as later layers feel a large value's error less."""
_PRICE_OF_NODE = 1.25
"""By how much a pass over the tensor must lower the squared error to be worth its time."""


class Grid(NamedTuple):
    """Level q of a channel stands for (q - zero) * scale * profile + shift."""

    scale: float
    zero: int
    profile: Array
    shift: Array
    is_trained: bool = False
    is_dynamic: bool = False
    """Whether the scale is for a row whose largest element is 1, and so is set at run time."""

    @property
    def steps(self) -> Array:
        """Of each channel."""
        return self.scale * self.profile

    def level_of(self, x: Array | float) -> Array:
        """Place numbers among the levels, without rounding them."""
        return np.asarray((x - self.shift) / self.steps + self.zero)

    def number_at(self, level: Array | float) -> Array:
        """The inverse of `level_of`."""
        return np.asarray((level - self.zero) * self.steps + self.shift)

    def rounded(self, x: Array) -> Array:
        """Give what the levels of x stand for, but for the profile and the shift."""
        x = (x - self.shift) / self.profile
        reach = np.abs(x).max(-1, keepdims=True, initial=TINY) if self.is_dynamic else 1
        steps = np.rint(x / reach / self.scale).clip(-self.zero, TOP - self.zero)
        return np.asarray(steps * self.scale * reach, np.float32)

    def dynamic(self, statistics: Statistics) -> Grid:
        """The same profile, with a range for each row that is taken at run time."""
        zero = MIDDLE if statistics.extremes()[0].min() < 0 else 0
        shift = statistics.mean * bool(zero)
        return Grid(1 / (TOP - zero), zero, self.profile, shift, is_dynamic=True)

    @classmethod
    def joined(cls, parts: Sequence[Grid]) -> Grid:
        """The grid of concatenated channels, whose zero points agree."""
        scale, zero = parts[0][:2]
        profile = np.concatenate([part.steps / scale for part in parts])
        return cls(scale, zero, profile, profile * 0, all(part.is_trained for part in parts))


class Demand(NamedTuple):
    """What one tensor asks of its grid."""

    statistics: Statistics
    importance: Array
    """The relative squared error of its readers' results, for a squared error of 1 in a channel."""
    mixing: Array
    """The part of that which goes through weights whose scale all channels share."""
    zero: int | None = None
    """If it is not free."""
    trained: TrainedRange | None = None
    ceiling: float = np.inf
    """An activation clips there, which the top level can do instead."""


class _Form(NamedTuple):
    quantile: float | None
    """None for one step in all channels."""
    is_shifted: bool = False
    """Whether each channel has a zero point of its own."""
    symmetry: float = 0
    """How far the zero point moves from where the extremes put it to the middle."""


def choose(demands: Sequence[Demand], is_made: bool, may_shift: bool) -> list[Grid]:
    """Choose grids with one profile, as residual sums need.

    Unless a layer has `is_made` the tensor, a profile takes a Mul, and a shift an Add.
    """
    forms = [_Form(None)]
    if not any(demand.trained for demand in demands):
        shifts = (False, True) if may_shift else (False,)
        forms += [_Form(quantile, each) for quantile in _QUANTILES for each in shifts]

    def price(form: _Form) -> float:
        return 1 if is_made else _PRICE_OF_NODE ** ((form.quantile is not None) + form.is_shifted)

    trials = {form: _Trial(demands, form) for form in forms}
    best = min(forms, key=lambda form: trials[form].error * price(form))
    is_signed = not best.is_shifted and any(demand.zero is None for demand in demands)
    others = [_Trial(demands, best._replace(symmetry=x)) for x in (0.5, 1) if is_signed]
    return min([trials[best], *others], key=lambda trial: trial.error).grids()


class _Trial:
    """One form of grids, and for each the size with the least error."""

    def __init__(self, demands: Sequence[Demand], form: _Form) -> None:
        self._demands, self._form = demands, form
        self._zeros = [self._zero(demand) for demand in demands]
        fitted = [self._steps(fold) for fold in range(FOLDS)]
        best = [self._best_size(i, [steps[i] for steps in fitted]) for i in range(len(demands))]
        errors, self._sizes = zip(*best, strict=True)
        self.error: float = sum(errors)

    def _best_size(self, index: int, fitted: list[Array]) -> tuple[float, float]:
        """Try each fold's profile on the other fold. Return the least error, and its size."""
        own = [self._size(index, steps) for steps in fitted]

        def error(size: float) -> float:
            grids = [self._grid(index, x * (size / own[f]), f) for f, x in enumerate(fitted)]
            return sum(
                _error(self._demands[index], x, (f + 1) % FOLDS) for f, x in enumerate(grids)
            )

        return min((error(size), size) for size in np.mean(own) * _MARGINS)

    def _size(self, index: int, steps: Array) -> float:
        importance = self._demands[index].importance
        return float(np.sqrt(steps**2 @ importance) if importance.any() else steps.max())

    def grids(self) -> list[Grid]:
        """Fit the profile to all samples, and give each grid the size that did best."""
        fitted = enumerate(self._steps(None))
        return [self._grid(i, x * self._sizes[i] / self._size(i, x), None) for i, x in fitted]

    def _zero(self, demand: Demand) -> int | None:
        if demand.zero is not None or self._form.is_shifted:
            return None if self._form.is_shifted else demand.zero

        def size(zero: int) -> float:
            needed = _needed(demand.statistics, None, zero)
            return float(needed**2 @ demand.importance if self._form.quantile else needed.max())

        zero = min((0, *range(2, TOP, 6)), key=size)
        return round(zero + (MIDDLE - zero) * self._form.symmetry)

    def _steps(self, fold: int | None) -> list[Array]:
        """Find steps that just span a fold's values."""
        pairs = zip(self._demands, self._zeros, strict=True)
        needed = np.array([_needed(demand.statistics, fold, zero) for demand, zero in pairs])
        needed = np.maximum(needed, needed.max() * 1e-6 or 1)
        profile = np.ones(needed.shape[1])
        if self._form.quantile is not None:
            weight = np.sqrt(sum(demand.importance for demand in self._demands))
            weight = np.maximum(weight, weight.max() * 1e-3 or 1)
            felt = needed * weight
            felt = (felt / np.linalg.norm(felt, axis=1, keepdims=True)).max(0)
            # A channel that the samples leave silent keeps some range too.
            least = max(np.quantile(felt, self._form.quantile), felt.mean() / 4)
            profile = np.maximum(felt, least) / weight
        return [profile * (each / profile).max() for each in needed]

    def _grid(self, index: int, steps: Array, fold: int | None) -> Grid:
        demand, zero, shift = self._demands[index], self._zeros[index], np.zeros_like(steps)
        if trained := demand.trained:
            return Grid(trained.scale, trained.zero, np.ones_like(steps), shift, is_trained=True)
        if zero is None:
            (low, high), mean = demand.statistics.extremes(fold), demand.statistics.mean
            below = np.divide(mean - low, high - low, out=shift + 0.5, where=high > low)
            zero, shift = 0, np.rint(mean / steps - TOP * below.clip(0, 1)) * steps
        elif len(self._demands) == 1:
            steps = np.minimum(steps, demand.ceiling / (TOP - zero))
        return Grid(float(steps.max()), zero, steps / steps.max(), shift)


def _needed(statistics: Statistics, fold: int | None, zero: int | None) -> Array:
    """Give the least step of each channel that clips nothing. A zero point of None is its own."""
    low, high = statistics.extremes(fold)
    if zero is None:
        return np.asarray((high - low) / TOP)
    return np.asarray(np.maximum(np.maximum(high, 0) / (TOP - zero), -low / max(zero, 0.5)))


def _error(demand: Demand, grid: Grid, fold: int) -> float:
    """Estimate the readers' squared error, from the levels and from their weights' own."""
    statistics, squares = demand.statistics, grid.steps**2
    clipping = statistics.clipping_error(fold, grid.number_at(0), grid.number_at(TOP))
    # A column's step follows its largest weight, which a norm of high order stands for.
    felt = demand.mixing * squares
    largest = felt.max() and felt.max() * _COMPENSATION * np.cbrt(np.sum((felt / felt.max()) ** 3))
    of_weights = largest / 128**2 / 12 * np.sum(statistics.variance / squares)
    return float(demand.importance @ (squares / 12 + clipping * _CLIPPING) + of_weights)
