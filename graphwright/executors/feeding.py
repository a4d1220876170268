"""From the names and arrays that users give to what a session takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from graphwright.analysis.inference import Inference
from graphwright.errors import InputError, concerning
from graphwright.executors.interface import host_array
from graphwright.executors.program import Program
from graphwright.formats import linking
from graphwright.formats.references import node_name
from graphwright.ir import DType, Value, dtypes
from graphwright.ops.strings import as_bytes


def check_names(program: Program, names: Iterable[str], purpose: str) -> None:
    with concerning(program.origin):
        for name in names:
            linking.find_named(program.module.main, name, purpose)


def fed_value(program: Program, name: str) -> Value:
    check_names(program, [name], "feed")
    if name.startswith("^") or not program.module.main.nodes[node_name(name)].outputs:
        raise InputError(f"cannot feed {name!r}: it is not a tensor")
    value = linking.find_value(program.module.main, name)
    if value.dtype is dtypes.UNKNOWN:  # The readers of an unknown op say what it gives.
        Inference(program.module).refresh(value.node)
    return value


def converted(program: Program, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """An array that has its tensor's type already is passed on as it is."""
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
