"""TensorFlow's graph optimizer as a tool of its own. The names below are its public surface."""

import importlib
from typing import TYPE_CHECKING

from graphwright.api import diff, inspect, optimize, to_networkx, verify
from graphwright.optimizer.custom import CustomPass, PassContext, register_pass
from graphwright.optimizer.outcome import Cost, PassReport, Report
from graphwright.support.errors import GraphwrightError, InputError, OptimizationError, RunError
from graphwright.support.version import VERSION
from graphwright.tools.result import Result
from graphwright.tools.verification import Check, Verdict

_LAZY = {
    "CancelledError": "executors.interface",
    "Client": "service.client",
    "PlacementWarning": "executors.placement",
    "Hosts": "executors.setup",
    "Runtime": "executors.running",
    "to_jax": "executors.running",
    "tune": "tools.tuning",
}

if TYPE_CHECKING:
    from graphwright.executors.interface import CancelledError
    from graphwright.executors.placement import PlacementWarning
    from graphwright.executors.running import Runtime, to_jax
    from graphwright.executors.setup import Hosts
    from graphwright.service.client import Client
    from graphwright.tools.tuning import tune
else:

    def __getattr__(name):
        """Only those who use these wait for gRPC or JAX to load."""
        if name not in _LAZY:
            raise AttributeError(f"module 'graphwright' has no attribute {name!r}")
        return getattr(importlib.import_module(f"graphwright.{_LAZY[name]}"), name)


__version__ = VERSION

__all__ = [
    "CancelledError",
    "Check",
    "Client",
    "Cost",
    "CustomPass",
    "GraphwrightError",
    "Hosts",
    "InputError",
    "OptimizationError",
    "PassContext",
    "PassReport",
    "PlacementWarning",
    "Report",
    "Result",
    "RunError",
    "Runtime",
    "Verdict",
    "diff",
    "inspect",
    "optimize",
    "register_pass",
    "to_jax",
    "to_networkx",
    "tune",
    "verify",
]
