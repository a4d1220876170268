"""TensorFlow's graph optimizer as a tool of its own. The names below are its public surface."""

from graphwright.api import Result, optimize
from graphwright.errors import GraphwrightError, InputError, OptimizationError
from graphwright.optimizer.custom import CustomPass, PassContext, register_pass
from graphwright.optimizer.outcome import PassReport, Report
from graphwright.version import VERSION

__version__ = VERSION

__all__ = [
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
