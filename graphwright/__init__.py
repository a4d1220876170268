"""TensorFlow's graph optimizer as a tool of its own. The names below are its public surface."""

import importlib
from typing import TYPE_CHECKING

from graphwright.api import Result, optimize
from graphwright.errors import GraphwrightError, InputError, OptimizationError
from graphwright.optimizer.custom import CustomPass, PassContext, register_pass
from graphwright.optimizer.outcome import Cost, PassReport, Report
from graphwright.version import VERSION

_LAZY = {"Client": "service.client"}

if TYPE_CHECKING:
    from graphwright.service.client import Client
else:

    def __getattr__(name):
        """Only those who use these wait for gRPC or JAX to load."""
        if name not in _LAZY:
            raise AttributeError(f"module 'graphwright' has no attribute {name!r}")
        return getattr(importlib.import_module(f"graphwright.{_LAZY[name]}"), name)


__version__ = VERSION

__all__ = [
    "Client",
    "Cost",
    "CustomPass",
    "GraphwrightError",
    "InputError",
    "OptimizationError",
    "PassContext",
    "PassReport",
    "Report",
    "Result",
    "optimize",
    "register_pass",
]
