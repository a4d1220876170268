"""Reads a device's description from whatever form the user has it in."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graphwright import limits
from graphwright.errors import InputError
from graphwright.formats import config_fields, text
from graphwright.hardware import PRESETS
from graphwright.protos.hardware_pb2 import Hardware


def read_hardware(source: Any) -> Hardware:
    """From a preset's name, a text or JSON file, a dict or a message."""
    if isinstance(source, Hardware):
        return Hardware.FromString(source.SerializeToString())
    if isinstance(source, Mapping):
        return _from_mapping(source, "the hardware")
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"the hardware must be a name, a path or a dict, not {source!r}")
    is_name = isinstance(source, str) and re.fullmatch(r"[\w-]{1,40}", source)
    if is_name and (source in PRESETS or not Path(source).exists()):
        return Hardware(name=str(source))
    return _from_file(Path(source))


def _from_file(path: Path) -> Hardware:
    try:
        with path.open("rb") as file:
            content = text.decode(file.read(limits.MAX_CONFIG_BYTES))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', error)}") from None
    if content is None or not content.strip():
        raise InputError(f"{path}: is not a description of hardware in text format or JSON")
    if not content.lstrip().startswith("{"):
        return text.parse(content, Hardware(), str(path))
    try:
        return _from_mapping(json.loads(content), str(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: invalid JSON: {error}") from None


def _from_mapping(fields: Mapping[str, Any], origin: str) -> Hardware:
    hardware = Hardware()
    config_fields.merge(fields, hardware, origin)
    return hardware
