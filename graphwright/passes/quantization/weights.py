"""Rounds weights to int8, with a scale for each output channel.

Without VNNI, oneDNN and ONNX Runtime add the products of neighbouring inputs in 16 bits, which
saturate. Two neighbouring weights therefore sum to at most 128 in size, as 255 * 128 fits. That
costs less than the usual remedy of 7 bits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphwright.analysis.calibration import Covariance
from graphwright.ir import Array
from graphwright.passes.quantization.layers import Layer
from graphwright.passes.quantization.ranges import Grid

_TOP, _TOP_OF_PAIR = 127, 128
_MOST_BIAS_LEVELS = 2**29
_BLOCK_ELEMENTS, _ROWS_AT_ONCE = 2**22, 32
_DAMPING = 0.02


class Rounded(NamedTuple):
    """A layer from a grid's levels, as numbers of its scale, to those of another, or to floats."""

    levels: Array
    """As `Layer.filters`."""
    scales: Array
    bias: Array


def round_layer(
    layer: Layer, source: Grid, target: Grid | None, mean: Array, covariance: Covariance | None
) -> Rounded:
    """Put both grids' profiles into the weights, and correct the bias for their rounding."""
    taps, inputs, outputs = (filters := layer.filters).shape
    columns = filters.reshape(taps, -1) if layer.is_depthwise else filters.reshape(-1, outputs)

    def spread(by_input: Array) -> Array:
        along = (
            np.repeat(by_input, outputs) if layer.is_depthwise else np.tile(by_input, taps)[:, None]
        )
        return np.broadcast_to(along.astype(np.float32), columns.shape)

    profile, shift = spread(source.profile), spread(source.shift)
    mean = spread((mean - source.shift) / source.profile)
    gain, bias = (np.resize(x, columns.shape[1]) for x in (layer.gain, layer.bias))
    if target:
        gain, bias = gain / target.profile, (bias - target.shift) / target.profile
    levels, scales = np.empty(columns.shape, np.int8), np.empty(len(bias))
    is_paired = not (layer.is_depthwise and outputs == 1)  # Those kernels multiply in 32 bits.
    feedback = _feedback(covariance, profile[:, 0]) if covariance and covariance.rows else []
    for part in _blocks(*columns.shape):
        exact = columns[:, part] * gain[part].astype(np.float32)
        bias[part] += np.einsum("ij,ij->j", exact, shift[:, part], dtype="d")
        exact *= profile[:, part]
        step = _steps(exact, is_paired, abs(bias[part]) / (source.scale * _MOST_BIAS_LEVELS))
        found = _compensated(exact / step, feedback) if feedback else np.rint(exact / step)
        if source.is_trained:
            found, step = _as_trained(exact, found, step, is_paired)
        levels[:, part], scales[part] = found, step
        bias[part] += np.einsum("ij,ij->j", exact - found * step, mean[:, part], dtype="d")
    return Rounded(levels.reshape(taps, inputs, outputs), scales, bias)


def round_table(table: Array) -> tuple[Array, Array]:
    """Round embeddings, and give each row's scale."""
    levels, scales = np.empty(table.shape, np.int8), np.empty(len(table), np.float32)
    for part in _blocks(*table.shape[::-1]):
        scales[part] = _steps(table[part].T, is_paired=False, least=0)
        levels[part] = np.rint(table[part] / scales[part, None])
    return levels, scales


def _blocks(rows: int, columns: int) -> list[slice]:
    width = max(1, _BLOCK_ELEMENTS // rows)
    return [slice(start, start + width) for start in range(0, columns, width)]


def _steps(columns: Array, is_paired: bool, least: Array | float) -> Array:
    reach = np.abs(columns).max(0)
    if is_paired:
        reach = np.maximum(reach, np.abs(columns[1:] + columns[:-1]).max(0, initial=0))
    return np.asarray(np.maximum(reach / _TOP, np.maximum(least, 1e-25)), np.float32)


def _feedback(covariance: Covariance, profile: Array) -> list[Array]:
    """Give for each block a triangular matrix: how much of each row's error a later row takes."""
    found = []
    for index, part in enumerate(covariance.parts):
        block = covariance.block(index) / np.outer(profile[part], profile[part])
        # The fewer the rows, the less their correlations are believed.
        own = np.maximum(block.diagonal(), 0) * (_DAMPING + len(block) / covariance.rows / 2)
        block += np.diag(own + (own.mean() / 10 or 1))
        lower = np.linalg.cholesky(block[::-1, ::-1])[::-1, ::-1].T
        found.append((lower / lower.diagonal()[:, None]).astype(np.float32))
    return found


def _compensated(exact: Array, feedback: list[Array]) -> Array:
    """Round row by row, each making up for the errors of those before it, as GPTQ does."""
    levels, start, last = np.empty_like(exact), 0, np.zeros_like(exact[0])
    for matrix in feedback:
        block, errors = exact[start:], np.empty((len(matrix), exact.shape[1]), np.float32)
        for first in range(0, len(matrix), _ROWS_AT_ONCE):
            stop = min(first + _ROWS_AT_ONCE, len(matrix))
            wanted = block[first:stop] + matrix[first:stop, :first] @ errors[:first]
            for row in range(first, stop):
                ideal = np.rint(wanted[row - first] + matrix[row, first:row] @ errors[first:row])
                last = np.minimum(np.maximum(ideal + last, -_TOP_OF_PAIR), _TOP_OF_PAIR) - last
                last = levels[start + row] = np.minimum(np.maximum(last, -_TOP), _TOP)
                errors[row] = block[row] - last
        start += len(matrix)
    return levels


def _as_trained(exact: Array, levels: Array, steps: Array, is_paired: bool) -> tuple[Array, Array]:
    """Keep the levels that training has put a column on, wherever that is more exact."""
    own = np.maximum(_spacing(exact), steps / 4).astype(np.float32)
    kept = np.rint(exact / own).clip(-_TOP, _TOP)
    kept = _unsaturated(kept) if is_paired else kept
    old, new = (((q * s - exact) ** 2).sum(0) for q, s in ((levels, steps), (kept, own)))
    return np.where(new < old, kept, levels), np.where(new < old, own, steps)


def _spacing(columns: Array) -> Array:
    sizes = np.sort(np.abs(columns), axis=0)
    gaps = np.diff(sizes, axis=0, prepend=0)
    least = gaps.min(0, where=gaps > sizes[-1] * 1e-4, initial=np.inf)
    return np.asarray(sizes[-1] / np.maximum(np.rint(sizes[-1] / least), 1))


def _unsaturated(levels: Array) -> Array:
    """Take half of each pair's excess from each of its weights."""
    halves = np.ceil(np.maximum(np.abs(levels[1:] + levels[:-1]) - _TOP_OF_PAIR, 0) / 2)
    edged = np.pad(halves, ((1, 1), (0, 0)))
    return np.asarray(np.sign(levels) * (np.abs(levels) - np.maximum(edged[1:], edged[:-1])))
