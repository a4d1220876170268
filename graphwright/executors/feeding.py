"""Checks the names and converts the arrays that users feed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphwright.analysis.inference import Inference
from graphwright.analysis.subgraph import Subgraph
from graphwright.errors import InputError, concerning
from graphwright.executors.host_arrays import host_array
from graphwright.executors.program import Program
from graphwright.formats import linking
from graphwright.ir import DType, Value, dtypes
from graphwright.ops.strings import as_bytes


def check_names(program: Program, names: Iterable[str], purpose: str) -> None:
    """Raise an `InputError` that mentions `purpose` for a name that the graph lacks."""
    with concerning(program.origin):
        for name in names:
            linking.find_named(program.module.main, name, purpose)


def fed_value(program: Program, name: str) -> Value:
    """Resolve a feed's name to a tensor whose dtype is known, if it can be."""
    (value,) = program.subgraph([name], ()).feeds
    if value.dtype is dtypes.UNKNOWN:  # The readers of an unknown op say what it gives.
        Inference(program.module).refresh(value.node)
    return value


def require_feeds(subgraph: Subgraph) -> None:
    """Raise unless each placeholder is fed, and no tensor twice."""
    if len(set(subgraph.feeds)) < len(subgraph.feeds):
        raise InputError("a tensor is fed twice, under different names")
    if unfed := subgraph.unfed():
        raise InputError(f"these placeholders need a value: {', '.join(n.name for n in unfed)}")


def converted(program: Program, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """Convert each feed to its tensor's dtype. An array that has it already is not copied."""
    return {name: _converted(name, x, fed_value(program, name).dtype) for name, x in feeds.items()}


def _converted(name: str, given: Any, dtype: DType) -> Any:
    wanted = dtype.numpy
    if wanted is None or (dtype is not dtypes.STRING and getattr(given, "dtype", None) == wanted):
        return given
    if dtype is dtypes.STRING:
        array = as_bytes(given)
        if not all(isinstance(item, bytes) for item in array.flat):
            raise InputError(f"the feed {name!r} must hold strings")
        return array
    try:
        array = host_array(given)
        if array.dtype.kind in "OSU" or (array.dtype.kind == "c" and not dtype.is_complex):
            raise TypeError
        with np.errstate(all="ignore"):
            result = array.astype(wanted, copy=False)
    except (TypeError, ValueError):
        raise InputError(f"the feed {name!r} must be an array of {wanted}") from None
    if not (dtype.is_float or dtype.is_complex or np.array_equal(result, array)):
        raise InputError(f"the feed {name!r} must be {wanted}, which cannot hold its values")
    return result
