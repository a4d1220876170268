"""Runs graphs. Each executor's module is imported only when it is asked for."""

from __future__ import annotations

import importlib
import importlib.util

from graphwright.executors.interface import Executor
from graphwright.support.errors import InputError, check_choice

_NEEDS = {"numpy": "numpy", "tensorflow": "tensorflow", "xla": "jax"}
NAMES = tuple(_NEEDS)


def is_installed(name: str) -> bool:
    """Whether the package that an executor needs is installed."""
    return importlib.util.find_spec(_NEEDS[name]) is not None


def require(name: str) -> None:
    """Raise an `InputError` unless the executor exists and is installed."""
    check_choice("executor", name, NAMES)
    if not is_installed(name):
        raise InputError(f"the {name} executor needs `pip install 'graphwright[{_NEEDS[name]}]'`")


def load(name: str) -> Executor:
    """Import an executor."""
    require(name)
    executor: Executor = importlib.import_module(f"{__name__}.{name}").EXECUTOR
    return executor
