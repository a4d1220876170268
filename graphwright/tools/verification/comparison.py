"""Compares one result of two models, each element on its own scale."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass

import numpy as np

from graphwright.analysis.error_bounds import as_double, distance
from graphwright.executors.host_arrays import is_inexact
from graphwright.ir import Array, dtypes
from graphwright.tools.verification.lineage import real_type
from graphwright.tools.verification.tolerances import PRECISIONS, Precision

_NOISE_SLACK = 8
"""How many times as far as the perturbed runs move it an element may be off."""
_UPDATE_SLACK = 10
"""A gradient passes through a network twice, so an update is allowed this many tolerances."""
_MOST_WITH_SLACK = 1e-3
"""The tolerances of 16-bit floats are above this, and have no room for that slack."""
_SHARE_OF_STEP = 1e-2
"""The scale of an update that is all rounding, as a share of the step's largest."""
_CLEAR = 1e-2
"""The relative change from which a response counts as clear."""


def is_alike(a: Array, b: Array) -> bool:
    """Whether two arrays have the same shape and type."""
    return (a.shape, a.dtype) == (b.shape, b.dtype)


def distances(a: Array, b: Array) -> Array:
    """Measure each element's difference. It is infinite where no rounding could cause it."""
    with np.errstate(all="ignore"):
        return distance(a, b) if is_inexact(a) else np.where(a == b, 0, math.inf)


def responding(a: Array, b: Array) -> Array:
    """Mark the elements that differ by more than their last bits."""
    return np.asarray(distances(a, b) > (2 * last_bits(a) if is_inexact(a) else 0))


def responds_clearly(a: Array, b: Array) -> bool:
    """Whether some element changes by a fair part of a typical element's size."""
    moves = responding(a, b)
    if not moves.any() or not is_inexact(a):
        return bool(moves.any())
    return bool(distances(a, b)[moves].max() > _CLEAR * np.median(_magnitudes(a)[moves]))


def last_bits(x: Array) -> Array:
    """Bound what a few roundings in its own type may do to each element."""
    precision = PRECISIONS[real_type(dtypes.from_numpy(x.dtype))]
    return np.asarray(precision.last_bits * precision.epsilon * _magnitudes(x))


def _may_underflow(x: Array, precision: Precision) -> Array:
    """Mark the elements that may have underflowed in that precision, and were not scaled later."""
    with np.errstate(all="ignore"):
        steps = np.abs(as_double(x)) / precision.tiny / precision.epsilon
    return np.asarray(steps == np.rint(steps))


def _magnitudes(x: Array) -> Array:
    return _finite(np.abs(as_double(x)))


def _finite(x: Array) -> Array:
    return np.where(np.isfinite(x), x, 0)


@dataclass
class ExpectedOutput:
    """One result of the original, with what is known of its scale."""

    value: Array
    paired: Array | None = None
    """The result for other inputs of the same kind and shape."""
    start: Array | None = None
    """Of a variable, its value before the step."""
    largest: float = 0
    """No element's scale is above this."""

    @functools.cached_property
    def _is_update(self) -> Array:
        """Where the step computed the change of a variable, rather than its new value."""
        if self.start is None or not is_inexact(self.value):
            return np.zeros(self.value.shape, bool)
        return np.asarray(distances(self.value, self.start) < np.abs(as_double(self.value)))

    def _computed(self, value: Array, start: Array | None) -> Array:
        if start is None or not self._is_update.any():
            return value
        return np.where(self._is_update, as_double(value) - as_double(start), as_double(value))

    @functools.cached_property
    def sizes(self) -> Array:
        """The magnitude of each element, or of its update."""
        return _magnitudes(self._computed(self.value, self.start))

    def movement(self, value: Array, start: Array | None) -> Array:
        """Measure how far each element moved in a perturbed run, which had this start."""
        return distances(self._computed(self.value, self.start), self._computed(value, start))

    @functools.cached_property
    def _signal(self) -> Array | float:
        """How much each element varies, which leaves out an offset that it always has."""
        if self.paired is not None and (moves := responding(self.value, self.paired)).any():
            changes = _finite(distances(self.value, self.paired))
            # In one pair of runs, an element may stay put by chance.
            return np.asarray(np.maximum(changes, np.quantile(changes[moves], 0.9)))
        return self._spread or math.inf

    @functools.cached_property
    def _spread(self) -> float:
        """How much a result's elements differ among themselves."""
        is_measurable = self.start is None and is_inexact(self.value) and self.value.size
        return float(np.ptp(self.sizes)) if is_measurable else 0

    def errors(self, got: Array, precision: Precision, moved: Array) -> Array:
        """Measure each element's difference, relative to its scale.

        `moved` is how far the perturbed runs have moved each element, if there were any.
        """
        apart = distances(self.value, got)
        if not is_inexact(self.value):
            return apart
        sizes, moved, step = self.sizes, _finite(moved), precision.perturbation
        scales = np.minimum(np.maximum(sizes, moved / step), self._signal)
        # A perturbed offset moves an element without making its rounding any larger.
        magnified = np.maximum(moved - step * sizes, 0)
        underflows = _may_underflow(got, precision) | _may_underflow(self.value, precision)
        noise = _NOISE_SLACK * magnified + precision.tiny * underflows
        if self.start is not None and precision.tolerance > _MOST_WITH_SLACK:
            # A gradient that should be zero is all rounding, and grows when the types narrow.
            is_all_rounding = 2 * moved >= sizes
            scales = np.maximum(scales, is_all_rounding * _SHARE_OF_STEP * self.largest)
        return self._relative(apart, np.maximum(scales, noise / precision.tolerance), precision)

    def least_errors(self, got: Array, precision: Precision) -> Array:
        """Bound `errors` from below, by giving every element the largest scale."""
        apart = distances(self.value, got)
        if not is_inexact(self.value):
            return apart
        return self._relative(apart, np.array(self.largest), precision)

    def _relative(self, apart: Array, scales: Array, precision: Precision) -> Array:
        slack = 1.0
        least = precision.last_bits * precision.epsilon * self.sizes
        if self.start is not None:
            slack = np.clip(_MOST_WITH_SLACK / precision.tolerance, 1, _UPDATE_SLACK)
            least = np.maximum(least, last_bits(self.value))
        scales = np.maximum(slack * np.minimum(scales, self.largest), least / precision.tolerance)
        with np.errstate(all="ignore"):
            return np.where(apart == 0, 0, apart / scales)

    def is_near_noise(self, got: Array, precision: Precision, moved: Array) -> Array:
        """Mark the elements that are off by little more than rounding errors move them."""
        own = precision.last_bits * precision.epsilon * self.sizes if is_inexact(self.value) else 0
        bound = 2 * _NOISE_SLACK * np.maximum(moved, own) + precision.tiny
        return np.asarray(distances(self.value, got) <= bound)

    def shows_response(self, got: Array, share: float) -> bool | None:
        """Whether most elements that respond to the inputs agree, or None if none responds.

        They must agree within this share of what varies in the result.
        """
        if self.paired is None or not (moves := responding(self.value, self.paired)).any():
            return None
        # The response of a deep network may fade, and leave a pattern that its weights make.
        signal = np.maximum(distances(self.value, self.paired)[moves], self._spread)
        agrees = distances(self.value, got)[moves] <= share * signal
        return bool(agrees.mean() >= 0.5)


def zeros_differ(want: Array, got: Array) -> bool:
    """Whether a zero has changed its sign."""
    if not is_inexact(want) or want.dtype.kind == "c":
        return False
    return bool(((np.signbit(as_double(want)) != np.signbit(as_double(got))) & (want == 0)).any())


def description(want: Array, got: Array, errors: Array, allowed: float) -> str:
    """Describe the element that is furthest off."""
    at = np.unravel_index(np.argmax(errors), errors.shape)
    place = f" at {list(map(int, at))}" if at else ""
    size = f"; that is {errors[at]:.1e} of its scale, and {allowed:.0e} is allowed"
    return f"{want[at]} became {got[at]}{place}{size if errors[at] < math.inf else ''}"
