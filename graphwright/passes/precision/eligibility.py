"""Which nodes must work in 16 bits, and which may."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import numpy as np

from graphwright.analysis.calibration import OVER_BUDGET, Choice
from graphwright.analysis.effects import reads_mutable
from graphwright.analysis.traversal import closure
from graphwright.ir import DType, Effect, Node, Op, Role, Tensor, dtypes
from graphwright.ir.traits import ALLOW, CLEAR, DENY, INFER, PrecisionClass
from graphwright.ops.registry import disallowed_type
from graphwright.ops.tables import kernels
from graphwright.passes.precision import retyping
from graphwright.rewrite import Context, Feature, Workspace, constant

_OVERFLOW = "its constants would overflow"
_VANISH = "its constants would lose their meaning in 16 bits"
_LIMITS = {
    dtypes.FLOAT16: (65504, 2.0**-14, 2.0**-10),
    dtypes.BFLOAT16: ((2 - 2.0**-7) * 2.0**127, 2.0**-126, 2.0**-7),
}
"""The largest number, the smallest normal one, and epsilon."""


class Narrowing:
    """Finds the 16-bit version of each op, where its device has a kernel for it."""

    def __init__(self, workspace: Workspace, dtype: DType, emulated: bool = False) -> None:
        self.dtype = dtype
        self._workspace = workspace
        self._device = "gpu" if emulated else workspace.target.device
        self._emulated = emulated
        self._narrow = functools.cache(self._narrow_on)
        self.why_unfit = functools.cache(self._why_unfit)

    def class_of(self, node: Node) -> PrecisionClass | None:
        """Give a node's precision class, or the one that the user stated for its op."""
        stated = self._workspace.options.precision_classes.get(node.op.name)
        return PrecisionClass(stated) if stated else node.op.precision

    def narrowed(self, node: Node) -> Op | str:
        """Give a node's 16-bit op, or the reason why it has none."""
        if retyping.is_pinned(self._workspace, node):
            return "it is fed, or marked to stay as it is"
        if (calibration := self._workspace.calibration) and self.class_of(node) is ALLOW:
            if Choice.of(node, self.dtype) in calibration.withdrawn:
                return OVER_BUDGET
            is_quantized = Choice.of(node, dtypes.INT8) in calibration.offered
            if is_quantized and self._workspace.target.has(Feature.ONNX):
                return "the back end will quantize it"
        return self._narrow(node.op, None if self._emulated else kernels.kind_of(node.device))

    def _narrow_on(self, op: Op, placed: str | None) -> Op | str:
        if not op.float32_attrs or op.functions or op.effect not in (Effect.NONE, Effect.FLOW):
            return "it does not work in float32 alone"
        if placed == "cpu" and self._device not in (None, "cpu"):
            return "it is placed on the CPU"
        narrowed = self._workspace.ops.get(*op.with_precision(self.dtype))
        if disallowed_type(narrowed):
            return f"the op does not take {self.dtype}"
        # A portable graph must still run wherever it ran.
        for kind in (self._device,) if self._device else ("cpu", "gpu"):
            is_needed = self._device or kernels.has_kernel(op, kind)
            if is_needed and not kernels.has_kernel(narrowed, kind):
                return f"a {kind} has no {self.dtype} kernel for it"
        return narrowed

    def _why_unfit(self, tensor: Tensor) -> str | None:
        """Say why this constant cannot be stored in 16 bits, if it cannot."""
        numbers, (most, smallest_normal, epsilon) = tensor.stored, _LIMITS[self.dtype]
        if tensor.dtype is not dtypes.FLOAT32 or numbers is None:
            return None
        largest = float(np.abs(numbers).max(initial=0, where=np.isfinite(numbers)))
        if largest > most:
            return _OVERFLOW
        # An epsilon, or the 1 - epsilon to which a probability is clipped.
        is_nearly_one = len(numbers) == 1 and 0 < abs(largest - 1) < epsilon / 2
        return _VANISH if is_nearly_one or 0 < largest < smallest_normal else None


class Eligibility:
    """Sorts the nodes into those that must work in 16 bits, those that may, and the rest."""

    def __init__(self, context: Context, narrowing: Narrowing) -> None:
        self._narrowing = narrowing
        self.order = order = context.graph.ordered()
        self._classes = {node: narrowing.class_of(node) for node in order}
        self.required: dict[Node, Op] = {}
        self.optional: dict[Node, Op] = {}
        if not any(self._is_float32(node, ALLOW) for node in order):
            return
        unfit = self._unfit_readers()
        for node in order:
            if self._is_float32(node, ALLOW):
                narrowed = unfit.get(node) or narrowing.narrowed(node)
                if isinstance(narrowed, str):
                    context.skip(node, narrowed)
                else:
                    self.required[node] = narrowed
        self._admit_others(unfit)

    def _is_float32(self, node: Node, kind: PrecisionClass) -> bool:
        return self._classes[node] is kind and bool(node.op.float32_attrs)

    def _unfit_readers(self) -> dict[Node, str]:
        """Find the nodes that read a constant which needs float32, each with the reason."""
        found: dict[Node, str] = {}
        for node in self.order:
            tensor = constant(node.outputs[0]) if node.op.name == "Const" and node.outputs else None
            if reason := tensor and self._narrowing.why_unfit(tensor):
                found.update((n, reason) for n in node.readers() if found.get(n) != _OVERFLOW)

        def passes_it_on(node: Node) -> bool:
            # To a Maximum, a huge constant is only a bound, and does not show in the result.
            return self._classes[node] is CLEAR and not node.op.clamps

        huge = [node for node, why in found.items() if why == _OVERFLOW and passes_it_on(node)]
        for node in _downstream(huge, passes_it_on):
            found.update(dict.fromkeys(_float32_readers(node), _OVERFLOW))
        return found

    def _admit_others(self, unfit: dict[Node, str]) -> None:
        denied = [node for node in self.order if self._classes[node] is DENY or node in unfit]
        after_denied = _downstream(denied, lambda node: node not in self.required)
        narrow_ops = {}
        for node in reversed(self.order):
            kind = self._classes[node]
            if kind not in (INFER, CLEAR) or node.role & Role.KEPT or node in unfit:
                continue
            if kind is CLEAR and reads_mutable(node):
                continue  # It may hand on the variable's own buffer, which a cast would not.
            # What follows a denied op may be rounded early only if all its readers round anyway.
            rounders = (n in self.required or n in narrow_ops for n in _float32_readers(node))
            if node in after_denied and (kind is INFER or not all(rounders)):
                continue
            if isinstance(narrowed := self._narrowing.narrowed(node), Op):
                narrow_ops[node] = narrowed
        reached = _downstream(self.required, narrow_ops.__contains__)
        for node, narrowed in reversed(narrow_ops.items()):
            if node in reached or self._classes[node] is CLEAR:
                self.optional[node] = narrowed


def _float32_readers(node: Node) -> list[Node]:
    return [user for v in node.outputs if v.dtype is dtypes.FLOAT32 for user in v.users]


def _downstream(starts: Iterable[Node], passes: Callable[[Node], bool]) -> set[Node]:
    return set(closure(starts, lambda node: filter(passes, _float32_readers(node))))
