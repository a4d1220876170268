"""What running a model on samples has shown, for the passes that lower its precision."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from graphwright.ir import Array, DType, Node, Tensor
from graphwright.ops.indexing import Gather
from graphwright.ops.sources import constant

OVER_BUDGET = "it would exceed the error budget"
FOLDS = 2
_BINS, _BLOCK = 64, 640


class Statistics:
    """The values of one tensor, by its last axis. Their size does not grow with the samples.

    The samples are dealt into folds, so that a range from one can be judged on another. All go
    through `add_to_range`, and then through `add_to_histogram`.
    """

    def __init__(self, channels: int) -> None:
        self.lows, self.highs = (np.full((FOLDS, channels), x) for x in (np.inf, -np.inf))
        self.rows, self._moments = 0, np.zeros((2, channels))
        self._counts = np.zeros((FOLDS, channels, _BINS), np.float32)

    def add_to_range(self, fold: int, x: Array) -> None:
        """Take a sample into the extremes, the mean and the variance."""
        rows = x.reshape(-1, x.shape[-1])
        self.lows[fold] = np.minimum(self.lows[fold], rows.min(0, initial=np.inf))
        self.highs[fold] = np.maximum(self.highs[fold], rows.max(0, initial=-np.inf))
        self._moments += rows.sum(0, np.float64), np.einsum("ij,ij->j", rows, rows, dtype="d")
        self.rows += len(rows)

    def add_to_histogram(self, fold: int, x: Array) -> None:
        """Count a sample's values in each channel's bins."""
        low, width = (each.astype(np.float32) for each in self._bins)
        bins = ((x - low) / width).clip(0, _BINS - 1).astype(np.int32)
        bins += np.arange(len(low), dtype=np.int32) * _BINS
        self._counts[fold] += np.bincount(bins.ravel(), None, len(low) * _BINS).reshape(-1, _BINS)

    @property
    def is_finite(self) -> bool:
        """Whether each fold has had values, and all were finite."""
        return bool(np.isfinite([self.lows, self.highs]).all())

    @property
    def mean(self) -> Array:
        """Of each channel."""
        return np.asarray(self._moments[0] / self.rows)

    @property
    def variance(self) -> Array:
        """Of each channel."""
        return np.asarray(np.maximum(self._moments[1] / self.rows - self.mean**2, 0))

    @property
    def share_above_least(self) -> Array:
        """Of each channel's values, those beyond its first bin: after a Relu, the active ones."""
        counts = self._counts.sum(0)
        return np.asarray(1 - counts[:, 0] / counts.sum(1))

    def extremes(self, fold: int | None = None) -> tuple[Array, Array]:
        """Give each channel's least and greatest value, in one fold or in all."""
        if fold is None:
            return self.lows.min(0), self.highs.max(0)
        return self.lows[fold], self.highs[fold]

    def clipping_error(self, fold: int, low: Array, high: Array) -> Array:
        """Estimate the mean squared error of clipping each channel of a fold to a range."""
        start, width = self._bins
        total, channels = np.zeros(len(start)), np.arange(len(start))
        for bound, tails in zip((low, high), self._tails, strict=True):
            position = np.clip((bound - start) / width, 0, _BINS)
            edge = np.minimum(position.astype(int), _BINS - 1)
            left, right = tails[fold, channels, edge], tails[fold, channels, edge + 1]
            total += ((left + (position - edge) * (right - left)) * width) ** 2
        return total

    @functools.cached_property
    def _bins(self) -> tuple[Array, Array]:
        low, high = self.extremes()
        return low, np.maximum((high - low) / _BINS, 1e-30)

    @functools.cached_property
    def _tails(self) -> list[Array]:
        """The root mean square of what lies below, and above, each edge of a bin. In bins."""
        beyond = np.subtract.outer(np.arange(_BINS) + 0.5, np.arange(_BINS + 1), dtype=np.float32)
        shares = self._counts / self._counts.sum(-1, keepdims=True)
        return [np.sqrt(shares @ np.maximum(side, 0) ** 2) for side in (-beyond, beyond)]


class Covariance:
    """Of the inputs to one of a layer's sums, within blocks of neighbours."""

    def __init__(self, terms: int) -> None:
        ends = np.linspace(0, terms, -(-terms // _BLOCK) + 1).astype(int)
        self.parts = list(itertools.starmap(slice, itertools.pairwise(ends)))
        self._products = [np.zeros((p.stop - p.start,) * 2, np.float32) for p in self.parts]
        self.rows, self._sum = 0, np.zeros(terms)

    def add(self, rows: Array) -> None:
        """Take in rows that have been centered, at least roughly."""
        self.rows += len(rows)
        self._sum += rows.sum(0)
        for part, total in zip(self.parts, self._products, strict=True):
            total += rows[:, part].T @ rows[:, part]

    def block(self, index: int) -> Array:
        """Give the covariance matrix of one of the `parts`."""
        mean = self._sum[self.parts[index]] / self.rows
        return np.asarray(self._products[index] / self.rows - np.outer(mean, mean))


class Choice(NamedTuple):
    """That some layers work in one precision."""

    layers: Hashable
    """Their weights, which each copy of a layer has too, or else a node's name."""
    dtype: DType

    @classmethod
    def of(cls, layer: Node, dtype: DType) -> Choice:
        """The choice that decides for a product, a convolution or a lookup."""
        operands = layer.inputs[:1] if isinstance(layer.op, Gather) else layer.inputs[1:2]
        return cls(next(filter(None, map(constant, operands)), layer.name), dtype)


@dataclass
class Calibration:
    """What the passes are told, and what they report back."""

    statistics: dict[Hashable, Statistics] = field(default_factory=dict)
    """By site, as `passes/quantization/sites.py` names them."""
    covariances: dict[Tensor, Covariance] = field(default_factory=dict)
    """By a layer's weights."""
    numbers: dict[Hashable, int] = field(default_factory=dict)
    """The value numbers that those names are made of."""
    candidates: set[Choice] = field(default_factory=set)
    """The layers that have all the statistics that int8 needs."""
    withdrawn: set[Choice] = field(default_factory=set)
    """What would exceed the error budget."""
    made: set[Choice] = field(default_factory=set)
    """What the latest run has done."""

    @property
    def offered(self) -> set[Choice]:
        """The layers that are to be quantized."""
        return self.candidates - self.withdrawn
