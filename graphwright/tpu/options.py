"""The settings of a computation. TensorFlow's own objects are read by their fields."""

from __future__ import annotations

import enum
import numbers
from typing import Any, NamedTuple

import numpy as np

from graphwright.support.errors import InputError, check_choice

Dims = tuple[int | None, ...]


class XLAOptions(NamedTuple):
    """How XLA is to compile a computation."""

    use_spmd_for_xla_partitioning: bool = True
    enable_xla_dynamic_padder: bool = True
    """Whether the computation sees a padded input at its real size."""
    use_shardy_partitioner: bool = False


class PaddingSpec(enum.IntEnum):
    """To what size an axis without a maximum is padded."""

    AUTO = 0
    """The largest among the replicas."""
    POWER_OF_TWO = 1


def xla_options(given: Any) -> XLAOptions:
    """Convert a named tuple of options. One that is not known here is an error."""
    if given is None:
        return XLAOptions()
    if not hasattr(given, "_asdict"):
        raise wrong_kind("xla_options", "an XLAOptions", given)
    for field in given._fields:
        check_choice("XLA option", field, XLAOptions._fields)
    return XLAOptions(**{field: bool(value) for field, value in given._asdict().items()})


def padding_spec(given: int | str | None) -> PaddingSpec:
    """Convert a member of an enum, its number, or its name in lower case."""
    by_name = {spec.name.lower(): spec for spec in PaddingSpec}
    if given is None or given in by_name.values():
        return PaddingSpec(int(given or 0))
    check_choice("padding spec", str(given), by_name)
    return by_name[str(given)]


def metadata(options: XLAOptions, assignment: Any, count: int) -> dict[str, Any]:
    """Give the attributes of a TPUReplicateMetadata for these options and a `DeviceAssignment`."""
    attrs: dict[str, Any] = {"use_spmd_for_xla_partitioning": options.use_spmd_for_xla_partitioning}
    if options.use_shardy_partitioner:  # Older releases refuse the attribute.
        attrs["use_shardy_partitioner"] = True
    if assignment is None:
        return attrs
    if not hasattr(assignment, "core_assignment"):
        raise wrong_kind("device_assignment", "a DeviceAssignment", assignment)
    if (stated := assignment.num_replicas) != count:
        raise InputError(f"the device assignment is for {stated} replicas, not {count}")
    return attrs | {
        "topology": assignment.topology.serialized().decode(errors="surrogateescape"),
        "device_assignment": tuple(np.ravel(assignment.core_assignment).tolist()),
        "num_cores_per_replica": int(assignment.num_cores_per_replica),
    }


def dims(shape: Any) -> Dims | None:
    """Convert a `TensorShape`, or a list of sizes. None is an unknown size, or an unknown rank."""
    if getattr(shape, "rank", 0) is None:
        return None
    if not np.iterable(shape):
        raise wrong_kind("a shape", "a list of sizes", shape)
    sizes = (getattr(size, "value", size) for size in shape)  # A `Dimension` has a value.
    return tuple(None if size is None else at_least(0, size, "a size") for size in sizes)


def at_least(least: int, given: Any, what: str) -> int:
    """Convert a whole number of Python's or NumPy's, or raise `InputError`."""
    if isinstance(given, bool) or not isinstance(given, numbers.Integral) or int(given) < least:
        raise InputError(f"{what} must be a whole number, at least {least}, not {given!r}")
    return int(given)


def either(**spellings: Any) -> Any:
    """Take the value of an argument that has two names; None if neither is given."""
    given = [value for value in spellings.values() if value is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(spellings)} are the same argument: give only one")
    return given[0] if given else None


def wrong_kind(argument: str, wanted: str, given: Any) -> InputError:
    """Make the error for an argument of another type than is wanted."""
    return InputError(f"{argument} must be {wanted}, not {type(given).__name__}")
