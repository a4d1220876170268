"""The forms that an option's value takes, and how each converts between its spellings."""

from __future__ import annotations

import math
import numbers
import operator
import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from graphwright.config import hardware
from graphwright.support.errors import InputError, check_choice

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 2**10, "mi": 2**20, "gi": 2**30}


class OptionForm:
    """The type of an option as a keyword argument, as a flag and as a message field."""

    keyword_type: str
    field_type: str
    metavar = ""
    default_text = ""
    """The default as users write it, if the help should state it."""

    def default(self) -> Any:
        """Makes the value of an option that is not given."""
        return None

    def from_keyword(self, name: str, value: Any) -> Any:
        """Converts a keyword argument to the value that `Options` holds."""
        return value

    def check(self, name: str, value: Any) -> None:
        """Raises `InputError` if `Options` may not hold the value."""

    def to_field(self, value: Any) -> Any:
        """Converts a value to its message field."""
        return value

    def from_field(self, field: Any) -> Any:
        """Converts a message field to a keyword argument."""
        return field


class OnOff(OptionForm):
    """On or off."""

    keyword_type, field_type = "bool", "optional bool"

    def default(self) -> bool:
        return False

    def from_keyword(self, name: str, value: Any) -> bool:
        return bool(value)


class OneOf(OptionForm):
    """One of a few words, of which the first is the default. Errors call it by `noun`."""

    keyword_type, field_type = "str", "optional string"

    def __init__(self, noun: str, *choices: str) -> None:
        self.noun, self.choices = noun, choices
        self.metavar, self.default_text = "|".join(choices), choices[0]

    def default(self) -> str:
        return self.choices[0]

    def check(self, name: str, value: str) -> None:
        check_choice(self.noun, value, self.choices)


class Number(OptionForm):
    """A whole number from a range."""

    keyword_type, field_type, metavar = "int", "optional int32", "N"

    def __init__(self, default: int, allowed: range) -> None:
        self.default_text, self._allowed = str(default), allowed

    def default(self) -> int:
        return int(self.default_text)

    def check(self, name: str, value: int) -> None:
        if type(value) is not int or value not in self._allowed:
            first, last = self._allowed[0], self._allowed[-1]
            raise InputError(f"the {name} must be {first} to {last}, not {value!r}")


class ByteSize(OptionForm):
    """A number of bytes, which may be written with a unit."""

    keyword_type, field_type, metavar = "int | str", "optional int64", "SIZE"

    def __init__(self, default: str = "") -> None:
        self.default_text = default

    def default(self) -> int | None:
        return parse_size(self.default_text) if self.default_text else None

    def from_keyword(self, name: str, value: Any) -> int:
        return value if isinstance(value, int) else parse_size(value)

    def check(self, name: str, value: int | None) -> None:
        if value is not None and value < 0:
            raise InputError(f"the {name.replace('_', ' ')} must not be negative, but is {value}")

    def to_field(self, value: int | None) -> int | None:
        return None if value is None else min(value, 2**63 - 1)


class HardwareSpec(OptionForm):
    """A hardware preset, or a description of a device."""

    keyword_type = "str | os.PathLike[str] | Mapping[str, Any]"
    field_type, metavar = "Hardware", "NAME|FILE"

    def from_keyword(self, name: str, value: Any) -> Any:
        return hardware.read_hardware(value)


class Fraction(OptionForm):
    """A number above 0."""

    keyword_type, field_type, metavar = "float", "optional double", "E"

    def check(self, name: str, value: float | None) -> None:
        if value is not None and not (isinstance(value, numbers.Real) and 0 < value < math.inf):
            raise InputError(f"the {name.replace('_', ' ')} must be above 0, not {value!r}")


class SampleSource(OptionForm):
    """A file or a folder of arrays, or in Python the arrays themselves."""

    keyword_type = "str | os.PathLike[str] | Mapping[str, Any]"
    field_type, metavar = "optional string", "PATH"

    def from_keyword(self, name: str, value: Any) -> Any:
        if not isinstance(value, str | os.PathLike | Mapping):
            raise InputError(
                f"{name} must be a path or a dict of arrays, not {type(value).__name__}"
            )
        return value if isinstance(value, Mapping) else Path(value)

    def to_field(self, value: Path | None) -> str | None:
        return value and os.fspath(value)  # type: ignore[return-value]


class NameList(OptionForm):
    """A list of names, for which the flag is repeated."""

    keyword_type, field_type = "Iterable[str]", "repeated string"

    def __init__(self, metavar: str = "NAME") -> None:
        self.metavar = metavar

    def default(self) -> tuple[str, ...]:
        return ()

    def from_keyword(self, name: str, value: Any) -> tuple[str, ...]:
        return names(value, name)


class Pairs(OptionForm):
    """A dict, whose entries flags and messages spell as KEY=VALUE."""

    field_type = "repeated string"

    def __init__(
        self, metavar: str, value_type: str = "str", check: Callable[[Any], None] = lambda _: None
    ) -> None:
        self.metavar, self.keyword_type = metavar, f"Mapping[str, {value_type}]"
        self._check_value = check

    def parse(self, text: str) -> tuple[str, Any]:
        """Splits one entry into its key and its value."""
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"{text!r} is not of the form NAME=VALUE")
        return key, value

    def default(self) -> dict[str, Any]:
        return {}

    def from_keyword(self, name: str, value: Any) -> dict[str, Any]:
        if not isinstance(value, Mapping):
            raise InputError(f"{name} must be a dict, not {value!r}")
        return {key: self._entry(key, value[key]) for key in names(value, name)}

    def _entry(self, key: str, value: Any) -> Any:
        if isinstance(value, bytes):
            value = value.decode(errors="surrogateescape")
        elif isinstance(value, np.ndarray):
            value = value.tolist()
        return self.parse(f"{key}={value}")[1]

    def check(self, name: str, value: Mapping[str, Any]) -> None:
        for entry in value.values():
            self._check_value(entry)

    def to_field(self, value: Mapping[str, Any]) -> list[str]:
        return [f"{key}={entry}" for key, entry in value.items()]

    def from_field(self, field: Iterable[str]) -> dict[str, Any]:
        return dict(map(self.parse, field))


class AxisPairs(Pairs):
    """A dict from tensor names to axes."""

    def __init__(self) -> None:
        super().__init__("NAME=AXIS", "int")

    def parse(self, text: str) -> tuple[str, int]:
        name, _, number = text.rpartition("=")
        if not name or not re.fullmatch(r"-?[0-9]{1,3}", number.strip()):
            raise InputError(f"{text!r} is not of the form {self.metavar}")
        return name, int(number)


class ShapePairs(Pairs):
    """A dict from tensor names to shapes, in which None or `?` is an unknown size."""

    def __init__(self) -> None:
        super().__init__("NAME=1,?,?,3", "Sequence[int | None]")

    def parse(self, text: str) -> tuple[str, tuple[int | None, ...]]:
        name, _, sizes = text.rpartition("=")
        dims = [size.strip() for size in sizes.strip("[]() ").split(",") if sizes.strip("[]() ")]
        if not name or not all(re.fullmatch(r"\?|-1|None|[0-9]{1,18}", dim) for dim in dims):
            raise InputError(f"{text!r} is not of the form {self.metavar}")
        return name, tuple(int(dim) if dim.isdigit() else None for dim in dims)

    def _entry(self, key: str, value: Any) -> Any:
        try:
            return tuple(None if n is None or n == -1 else operator.index(n) for n in value)
        except (TypeError, ValueError):
            raise _bad_shape(key, value) from None

    def check(self, name: str, value: Mapping[str, Any]) -> None:
        for key, dims in value.items():
            if not all(dim is None or (type(dim) is int and 0 <= dim < 2**63) for dim in dims):
                raise _bad_shape(key, dims)

    def to_field(self, value: Mapping[str, Any]) -> list[str]:
        spelled = (",".join("?" if n is None else str(n) for n in dims) for dims in value.values())
        return super().to_field(dict(zip(value, spelled, strict=True)))


def _bad_shape(name: str, shape: object) -> InputError:
    return InputError(f"the shape of {name!r} must hold sizes or None, not {shape!r}")


def parse_size(text: str) -> int:
    """Reads a number of bytes, such as `4096`, `100KiB` or `2MB`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([kmg]i?|)b?", str(text).strip().lower())
    if match is None:
        raise InputError(f"{text!r} is not a size such as 4096, 100KiB or 2MB")
    return int(float(match[1]) * _UNITS[match[2]])


def names(given: Iterable[str], argument: str) -> tuple[str, ...]:
    """Converts one name or several to a tuple. Errors name the `argument`."""
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    listed: tuple[Any, ...] = tuple(given) if is_list else (given,)
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"{argument} must be names, such as 'logits' or 'logits:0'")
    return listed
