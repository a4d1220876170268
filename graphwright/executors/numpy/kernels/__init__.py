"""Finds the kernel of a node: in this package's table, or else in the op itself."""

from __future__ import annotations

import functools
import importlib
import inspect
import pkgutil

from graphwright.executors.host_arrays import constant
from graphwright.executors.numpy.interpreter import Instruction
from graphwright.executors.numpy.kernels.in_place import in_place_kernel
from graphwright.executors.numpy.kernels.table import KERNELS, KernelEntry
from graphwright.executors.numpy.state import KernelContext
from graphwright.ir import Op
from graphwright.ops.control_flow import DirectCall, Routing
from graphwright.ops.sources import Identity


def _listed(op: Op) -> KernelEntry | None:
    found = KERNELS.get("PartitionedCall" if isinstance(op, DirectCall) else op.name)
    return found if found and found.only in (None, op.attr("T")) else None


def has_kernel(op: Op) -> bool:
    """Whether this executor can run the op."""
    if op.signature is None:
        return False
    if op.name == "Const":
        return op.output_dtypes[0].storage is not None
    return op.can_run or _listed(op) is not None


def bind(context: KernelContext, label: str) -> Instruction:
    """Make a node's instruction, which has a kernel but no slots yet."""
    op = context.node.op
    # Whatever their type says, these may pass on a reference or a dead value.
    forwards = isinstance(op, Routing | Identity)
    dtypes = [None if forwards else dtype.storage for dtype in op.output_dtypes]
    if op.name == "Const":
        value = constant(op)
        return Instruction(label, lambda: value, dtypes)
    if listed := _listed(op):
        function = functools.partial(listed.function, context if listed.takes_context else op)
        return Instruction(label, function, dtypes, suspends=inspect.isgeneratorfunction(function))
    if fast := in_place_kernel(op):
        return Instruction(label, fast, dtypes, in_place=True)
    return Instruction(label, op.compute if type(op).run is Op.run else op.run, dtypes)


for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
