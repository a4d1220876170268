"""The options as keyword arguments of the Python API."""

from __future__ import annotations

import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import numpy as np

from graphwright.errors import InputError, suggestion
from graphwright.formats.config import read_config
from graphwright.formats.hardware import read_hardware
from graphwright.options import Options
from graphwright.settings import notation
from graphwright.settings.table import SETTINGS, Form, Setting


class Arguments(TypedDict, total=False):
    fetches: Iterable[str]
    feeds: Iterable[str]
    shapes: Mapping[str, Sequence[int | None]]
    trust_shapes: bool
    exact: bool
    fold_limit: int | str
    disabled_rules: Iterable[str]
    inference_only: bool
    freeze: bool
    signatures: Iterable[str]
    tags: Iterable[str]
    bindings: Mapping[str, Any]
    renames: Mapping[str, str]
    clear_devices: bool
    devices: Mapping[str, str]
    store_weights: str
    target: str
    hardware: str | os.PathLike[str] | Mapping[str, Any]
    memory_limit: int | str
    precision_classes: Mapping[str, str]
    to_float32: bool
    onednn: bool
    xla: str
    shards: Mapping[str, int]
    shard_optimizer: bool
    bucket_size: int | str


def options_of(config: Any, arguments: Mapping[str, Any]) -> Options:
    """None stands for the default."""
    for name in arguments.keys() - SETTINGS.keys():
        raise TypeError(f"unexpected keyword argument {name!r}.{suggestion(name, SETTINGS)}")
    given = {name: value for name, value in arguments.items() if value is not None}
    checked = {name: _checked(SETTINGS[name], value) for name, value in given.items()}
    rewriter, optimizer_options = read_config(config)
    options = Options(config=rewriter, optimizer_options=optimizer_options, **checked)
    return options.using(config=config, hardware=given.get("hardware"))


def _checked(setting: Setting, value: Any) -> Any:
    match setting.form:
        case Form.SWITCH:
            return bool(value)
        case Form.SIZE:
            return value if isinstance(value, int) else notation.size(value)
        case Form.HARDWARE:
            return read_hardware(value)
        case Form.NAMES:
            return names(value, setting.name)
        case Form.PAIRS if not isinstance(value, Mapping):
            raise InputError(f"{setting.name} must be a dict, not {value!r}")
        case Form.PAIRS:
            return {key: _entry(setting, key, value[key]) for key in names(value, setting.name)}
    return value


def names(given: Iterable[str], argument: str) -> tuple[str, ...]:
    listed = (
        tuple(given) if isinstance(given, Iterable) and not isinstance(given, str) else (given,)
    )
    if not all(isinstance(name, str) for name in listed):
        raise InputError(f"{argument} must be names, such as 'logits' or 'logits:0'")
    return listed


def _entry(setting: Setting, key: str, value: Any) -> Any:
    if setting.name == "shapes":
        return _dims(key, value)
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    return setting.parse_pair(f"{key}={value}")[1]


def _dims(name: str, shape: Sequence[int | None]) -> tuple[int | None, ...]:
    try:
        return tuple(None if n is None or n == -1 else operator.index(n) for n in shape)
    except (TypeError, ValueError):
        raise InputError(f"the shape of {name!r} must hold sizes or None, not {shape!r}") from None
