"""The table of lowerings: functions that express an op in JAX."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from graphwright.executors.xla.arrays import as_traced, ints, known, opaque
from graphwright.executors.xla.sizes import are_symbolic
from graphwright.executors.xla.values import Operand, Traced
from graphwright.ir import Node
from graphwright.ops.strict import relaxed

if TYPE_CHECKING:
    from graphwright.executors.xla.tracing import Trace

LoweringFunction = TypeVar("LoweringFunction", bound=Callable[..., Any])

PRECISION = "highest"
"""By default a GPU or TPU would round the operands of a float32 product to fewer bits."""

NO_ROW = 2**31 - 1
"""An index that reads zero and writes nothing."""

_CANCELLING = {
    "Log": ("Exp", "Pow", "Sqrt", "Rsqrt"),
    "Mul": ("Exp",),
    "Pow": ("Exp",),
    "RealDiv": ("Exp", "Pow", "RealDiv"),
    "Sqrt": ("Mul", "Square"),
}
"""XLA would merge each op with these producers, and then overflow elsewhere than TensorFlow."""

_CONVERSIONS: dict[Any, Callable[[Operand], Any]] = {
    inspect.Parameter.empty: as_traced,
    "Traced": as_traced,
    "Array": known,
    "Ints": ints,
    "int": lambda x: known(x).item(),
}


class Site:
    """The node that is being lowered. `at["name"]` is one of its attributes."""

    def __init__(self, trace: Trace, node: Node) -> None:
        self.trace, self.node = trace, node
        self.op: Any = node.op

    def __getitem__(self, name: str) -> Any:
        return self.op.attr(name)

    def dtype(self, output: int = 0) -> np.dtype[Any]:
        """Return the type of an output."""
        dtype: np.dtype[Any] = self.op.output_dtypes[output].base.numpy
        return dtype

    def require(self, holds: Operand, otherwise: str) -> None:
        """Fail when the graph runs, as TensorFlow's kernel would, unless all of `holds` is true."""
        if self.trace.context.options.checks_operands:
            self.trace.check(self.node, holds, otherwise)

    def within(self, indices: Operand, size: Any) -> Traced:
        """Require `0 <= indices < size`, and make others `NO_ROW`: JAX wraps negative ones."""
        indices = indices.astype(np.int32) if indices.dtype.itemsize < 4 else indices
        valid = (indices >= 0) & (indices < (jnp.asarray(size) if are_symbolic([size]) else size))
        is_padded = any(value.node.op.name == "Unique" for value in self.node.inputs)
        message = f"an index is not in [0, {size if type(size) is int else 'size'})"
        self.require(valid | (is_padded & (indices == NO_ROW)), message)
        return jnp.where(valid, indices, np.int32(NO_ROW))


class Lowering(NamedTuple):
    """A registered function, and how to convert its operands."""

    function: Callable[..., Any]
    conversions: list[Callable[[Operand], Any] | None]
    """One for each parameter. The last also serves the operands after it."""

    def __call__(self, at: Site, operands: Sequence[Operand]) -> list[Operand]:
        if producers := _CANCELLING.get(at.op.name):
            merges = {i for i, v in enumerate(at.node.inputs) if v.node.op.name in producers}
            operands = [opaque(x) if i in merges else x for i, x in enumerate(operands)]
        spare = self.conversions[-1:] * len(operands)
        pairs = zip(self.conversions + spare, operands, strict=False)
        result = self.function(at, *(x if convert is None else convert(x) for convert, x in pairs))
        if result is None:
            return []
        return list(result) if isinstance(result, list | tuple) else [result]


LOWERINGS: dict[str, Lowering] = {}


def lowers(*names: str) -> Callable[[LoweringFunction], LoweringFunction]:
    """Register a function of a `Site` and the operands, whose annotations say how they arrive.

    `Traced`, or no annotation, is a JAX array. `Array`, `Ints` and `int` must be known at compile
    time. Any other operand comes as it is.
    """

    def register(function: LoweringFunction) -> LoweringFunction:
        parameters = list(inspect.signature(function).parameters.values())[1:]
        conversions = (_CONVERSIONS.get(parameter.annotation) for parameter in parameters)
        rows(*conversions, **dict.fromkeys(names, function))
        return function

    return register


def rows(*conversions: Callable[[Operand], Any] | None, **functions: Callable[..., Any]) -> None:
    """Register short functions of a `Site` and the operands, which arrive converted, or as is."""
    assert LOWERINGS.keys().isdisjoint(functions), f"one of {list(functions)} is lowered twice"
    LOWERINGS.update({k: Lowering(f, [*conversions] or [None]) for k, f in functions.items()})


def define(**functions: Callable[..., Any]) -> None:
    """Register ops that are plain functions of arrays, and read no attribute."""
    rows(as_traced, **{name: lambda _, *xs, f=f: f(*xs) for name, f in functions.items()})


def share(*names: str, static: Container[int] = ()) -> None:
    """Register ops whose own `run` takes JAX's arrays, but for the operands at these positions."""

    def function(at: Site, *operands: Operand) -> Any:
        arrays = (known(x) if i in static else as_traced(x) for i, x in enumerate(operands))
        with relaxed(), jax.default_matmul_precision(PRECISION):
            result = at.op.run(*arrays)
        listed = result if isinstance(result, list) else [result]
        return [jnp.asarray(x, at.dtype(output)) for output, x in enumerate(listed)]

    lowers(*names)(function)
