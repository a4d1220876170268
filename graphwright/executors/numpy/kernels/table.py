"""Kernels that only an executor needs, by the name of their op.

A kernel gets arrays that it must not change, and gives a value, a list of values or None. The
interpreter converts what it gives to the outputs' element types.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from graphwright.ir import DType

Function = TypeVar("Function", bound=Callable[..., Any])


class KernelEntry(NamedTuple):
    """A registered kernel."""

    function: Callable[..., Any]
    takes_context: bool
    only: DType | None


KERNELS: dict[str, KernelEntry] = {}


def kernel(
    *names: str, only: DType | None = None, takes_context: bool = False
) -> Callable[[Function], Function]:
    """Register `function(op, *operands)`; with `only`, just for nodes whose T is that type."""

    def register(function: Function) -> Function:
        assert KERNELS.keys().isdisjoint(names), f"one of {names} has two kernels"
        KERNELS.update(dict.fromkeys(names, KernelEntry(function, takes_context, only)))
        return function

    return register


def stateful_kernel(*names: str) -> Callable[[Function], Function]:
    """Register `function(context, *operands)`, which may use the session's state.

    A generator is called as `function(context, operands)`, and is a `Suspendable`: while it is
    blocked, on other devices say, every instruction that does not depend on it runs.
    """
    return kernel(*names, takes_context=True)


def define(**functions: Callable[..., Any]) -> None:
    """Register a table of short kernels, by the name of their op."""
    for name, function in functions.items():
        kernel(name)(function)
