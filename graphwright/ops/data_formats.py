"""Ops that translate axes and per-axis values from one data format to another."""

from __future__ import annotations

import numpy as np

from graphwright.ir import Array, Computed, ShapeError, Unsupported
from graphwright.ops import indices
from graphwright.ops.families import KeepsShape
from graphwright.ops.registry import register


class _Translation(KeepsShape):
    src_format: str
    dst_format: str

    def _formats(self) -> tuple[str, str]:
        source, target = self.src_format, self.dst_format
        if sorted(source) != sorted(target) or "".join(sorted(source)) not in ("CHNW", "CDHNW"):
            raise Unsupported(f"cannot translate {source!r} to {target!r}")
        return source, target


@register()
class DataFormatDimMap(_Translation):
    def compute(self, x: Array) -> Computed:
        source, target = self._formats()
        indices.require_within(x + len(source), 2 * len(source))
        return np.asarray(np.array([target.index(axis) for axis in source], x.dtype)[x])


@register()
class DataFormatVecPermute(_Translation):
    moves_data = True

    def compute(self, x: Array) -> Computed:
        source, target = self._formats()
        if x.shape[:1] == (len(source) - 2,):
            source, target = (axes.replace("N", "").replace("C", "") for axes in (source, target))
        if x.shape not in ((len(source),), (len(source), 2)):
            raise ShapeError("expected a value, or a pair, for each axis or each spatial axis")
        return x.take([source.index(axis) for axis in target], 0)
