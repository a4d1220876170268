"""Values written as text, as flags and job files give them."""

from __future__ import annotations

import re

from graphwright.errors import InputError

_UNITS = {"": 1, "k": 1000, "m": 1000**2, "g": 1000**3, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([kmg]i?|)b?", str(text).strip().lower())
    if match is None:
        raise InputError(f"{text!r} is not a size such as 4096, 100KiB or 2MB")
    return int(float(match[1]) * _UNITS[match[2]])


def shape(text: str) -> tuple[str, tuple[int | None, ...]]:
    name, _, sizes = text.rpartition("=")
    dims = [size.strip() for size in sizes.strip("[]() ").split(",") if sizes.strip("[]() ")]
    if not name or not all(re.fullmatch(r"\?|-1|None|[0-9]{1,18}", dim) for dim in dims):
        raise InputError(f"{text!r} is not of the form NAME=1,?,?,3")
    return name, tuple(int(dim) if dim.isdigit() else None for dim in dims)


def pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"{text!r} is not of the form NAME=VALUE")
    return name, value


def axis(text: str) -> tuple[str, int]:
    name, _, number = text.rpartition("=")
    if not name or not re.fullmatch(r"-?[0-9]{1,3}", number.strip()):
        raise InputError(f"{text!r} is not of the form NAME=AXIS")
    return name, int(number)


def spell_pair(name: str, value: object) -> str:
    """The inverse of `shape`, `axis` and `pair`."""
    if isinstance(value, tuple):
        value = ",".join("?" if dim is None else str(dim) for dim in value)
    return f"{name}={value}"
