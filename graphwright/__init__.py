"""TensorFlow's graph optimizer as a tool of its own. The names below are its public surface."""

from typing import TYPE_CHECKING

from graphwright.api import Result, optimize
from graphwright.errors import GraphwrightError, InputError, OptimizationError
from graphwright.optimizer.custom import CustomPass, PassContext, register_pass
from graphwright.optimizer.outcome import PassReport, Report
from graphwright.version import VERSION

if TYPE_CHECKING:
    from graphwright.service.client import Client
else:

    def __getattr__(name):
        """Only those who use `Client` wait for gRPC to load."""
        if name != "Client":
            raise AttributeError(f"module 'graphwright' has no attribute {name!r}")
        from graphwright.service.client import Client

        return Client


__version__ = VERSION

__all__ = [
    "Client",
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
