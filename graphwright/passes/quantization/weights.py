"""Rounds weights to int8, with a scale for each output channel.

Without VNNI, oneDNN and ONNX Runtime add the products of neighbouring inputs in 16 bits, which
saturate. Two neighbouring weights therefore sum to at most 128 in size, as 255 * 128 fits. That
costs less than the usual remedy of 7 bits.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from graphwright.ir import Array
from graphwright.passes.quantization.layers import Layer
from graphwright.passes.quantization.ranges import Grid

_TOP, _TOP_OF_PAIR = 127, 128
_MOST_BIAS_LEVELS = 2**29
_BLOCK_ELEMENTS = 2**18


class Rounded(NamedTuple):
    """A layer from a grid's levels, as numbers of its scale, to those of another, or to floats."""

    levels: Array
    """As `Layer.filters`."""
    scales: Array
    bias: Array


def round_layer(layer: Layer, source: Grid, mean: Array, target: Grid | None) -> Rounded:
    """Put both grids' profiles into the weights, and correct the bias for their rounding."""
    taps, inputs, outputs = (filters := layer.filters).shape
    profile, shift = source.profile, source.shift
    mean = (mean - shift) / profile
    if layer.is_depthwise:  # A column is the taps of one output.
        columns = filters.reshape(taps, -1)
        profile, shift, mean = (np.repeat(x, outputs)[None] for x in (profile, shift, mean))
    else:
        columns = filters.reshape(-1, outputs)
        profile, shift, mean = (np.tile(x, taps)[:, None] for x in (profile, shift, mean))
    profile, shift, mean = (
        np.broadcast_to(np.float32(x), columns.shape) for x in (profile, shift, mean)
    )
    count = columns.shape[1]
    gain, bias = (np.resize(x, count) for x in (layer.gain, layer.bias))
    if target:
        gain, bias = gain / target.profile, (bias - target.shift) / target.profile
    levels, scales = np.empty(columns.shape, np.int8), np.empty(count)
    is_paired = not (layer.is_depthwise and outputs == 1)  # Those kernels multiply in 32 bits.
    for part in _blocks(*columns.shape):
        exact = columns[:, part] * np.float32(gain[part])
        bias[part] += np.einsum("ij,ij->j", exact, shift[:, part], dtype="d")
        exact *= profile[:, part]
        least = abs(bias[part]) / (source.scale * _MOST_BIAS_LEVELS)
        found, scales[part] = _nearest(exact, least, is_paired, source.is_trained)
        levels[:, part], lost = found, exact - found * np.float32(scales[part])
        bias[part] += np.einsum("ij,ij->j", lost, mean[:, part], dtype="d")
    return Rounded(levels.reshape(taps, inputs, outputs), scales, bias)


def round_table(table: Array) -> tuple[Array, Array]:
    """Round embeddings, and give each row's scale."""
    levels, scales = np.empty(table.shape, np.int8), np.empty(len(table))
    for part in _blocks(*table.shape[::-1]):
        found, scales[part] = _nearest(table[part].T, 0, is_paired=False, may_be_trained=False)
        levels[part] = found.T
    return levels, scales


def _blocks(rows: int, columns: int) -> list[slice]:
    width = max(1, _BLOCK_ELEMENTS // rows)
    return [slice(start, start + width) for start in range(0, columns, width)]


def _nearest(
    columns: Array, least: Array | float, is_paired: bool, may_be_trained: bool
) -> tuple[Array, Array]:
    reach = np.abs(columns).max(0)
    if is_paired:
        reach = np.maximum(reach, np.abs(columns[1:] + columns[:-1]).max(0, initial=0))
    scales = np.maximum(reach / _TOP, np.maximum(least, 1e-25)).astype(np.float32)
    levels = np.rint(columns / scales)
    if may_be_trained:
        own = np.maximum(_spacing(columns), scales / 4).astype(np.float32)
        kept = np.rint(columns / own).clip(-_TOP, _TOP)
        kept = _unsaturated(kept) if is_paired else kept
        old, new = (((q * s - columns) ** 2).sum(0) for q, s in ((levels, scales), (kept, own)))
        levels, scales = np.where(new < old, kept, levels), np.where(new < old, own, scales)
    return levels, scales


def _spacing(columns: Array) -> Array:
    """Find the step of the levels that training has put each column on."""
    sizes = np.sort(np.abs(columns), axis=0)
    gaps = np.diff(sizes, axis=0, prepend=0)
    least = gaps.min(0, where=gaps > sizes[-1] * 1e-4, initial=np.inf)
    return np.asarray(sizes[-1] / np.maximum(np.rint(sizes[-1] / least), 1))


def _unsaturated(levels: Array) -> Array:
    """Take half of each pair's excess from each of its weights."""
    halves = np.ceil(np.maximum(np.abs(levels[1:] + levels[:-1]) - _TOP_OF_PAIR, 0) / 2)
    edged = np.pad(halves, ((1, 1), (0, 0)))
    return np.asarray(np.sign(levels) * (np.abs(levels) - np.maximum(edged[1:], edged[:-1])))
