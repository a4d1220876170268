"""Switch/Merge control flow, and the ops that hold functions: calls, If, Case and While."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

from graphwright.ir import (
    Attrs,
    Bodies,
    Effect,
    FunctionRef,
    Inferred,
    Op,
    Signature,
    TensorType,
    dtypes,
)
from graphwright.ops.registry import DIRECT_CALL, register


@register("ControlTrigger", "LoopCond", "NextIteration", "RefNextIteration", "RefSelect")
class Flow(Op):
    declared_effect: ClassVar = Effect.FLOW


@register("Switch", "RefSwitch", "_SwitchN")
class Switch(Flow):
    def infer(self, x: TensorType, _: TensorType) -> Inferred:
        return [x] * len(self.output_dtypes)


@register("Merge", "RefMerge")
class Merge(Flow):
    """In a loop the back edge has no shape rule, so nothing is claimed of a loop variable."""

    def infer(self, *inputs: TensorType) -> Inferred:
        return [functools.reduce(TensorType.join, inputs), TensorType(dtypes.INT32, ())]


@register("Enter", "RefEnter")
class Enter(Flow):
    frame_name: str
    is_constant: bool

    def infer(self, x: TensorType) -> Inferred:
        return x


@register("Exit", "RefExit")
class Exit(Flow):
    pass


class Functional(Op):
    """Its effect is that of its functions: graphwright.analysis.effects fills it in."""

    declared_effect: ClassVar = Effect.WRITES

    def invocations(
        self, bodies: Bodies, inputs: Sequence[TensorType]
    ) -> list[tuple[FunctionRef, Sequence[TensorType]]]:
        """Each function that may run, with types that hold of its arguments every time."""
        raise NotImplementedError

    def infer_through(self, bodies: Bodies, inputs: Sequence[TensorType]) -> Inferred:
        results = [bodies.result_types(*call) for call in self.invocations(bodies, inputs)]
        known = [r for r in results if r is not None and len(r) == len(self.output_dtypes)]
        if len(known) < len(results):
            return None
        return [functools.reduce(TensorType.join, types) for types in zip(*known, strict=True)]


@register("PartitionedCall", "StatefulPartitionedCall")
class Call(Functional):
    @property
    def callee(self) -> FunctionRef:
        function: FunctionRef = self.attrs["f"]
        return function

    def invocations(
        self, bodies: Bodies, inputs: Sequence[TensorType]
    ) -> list[tuple[FunctionRef, Sequence[TensorType]]]:
        return [(self.callee, inputs)]


@register(DIRECT_CALL)
class DirectCall(Call):
    """A node whose op is the name of a function."""

    def __init__(self, name: str, attrs: Attrs, signature: Signature | None = None) -> None:
        super().__init__(name, attrs, signature)
        self.functions = (name, *self.functions)

    @property
    def callee(self) -> FunctionRef:
        bound = sorted(item for item in self.attrs.items() if not item[0].startswith("_"))
        return FunctionRef(self.name, tuple(bound))


class Conditional(Functional):
    @property
    def alternatives(self) -> tuple[FunctionRef, ...]:
        raise NotImplementedError

    def chosen(self, selector: int) -> FunctionRef:
        raise NotImplementedError

    def invocations(
        self, bodies: Bodies, inputs: Sequence[TensorType]
    ) -> list[tuple[FunctionRef, Sequence[TensorType]]]:
        return [(branch, inputs[1:]) for branch in self.alternatives]


@register("If", "StatelessIf")
class If(Conditional):
    then_branch: FunctionRef
    else_branch: FunctionRef

    @property
    def alternatives(self) -> tuple[FunctionRef, ...]:
        return self.then_branch, self.else_branch

    def chosen(self, selector: int) -> FunctionRef:
        return self.then_branch if selector else self.else_branch


@register("Case", "StatelessCase")
class Case(Conditional):
    branches: tuple[FunctionRef, ...]

    @property
    def alternatives(self) -> tuple[FunctionRef, ...]:
        return self.branches

    def chosen(self, selector: int) -> FunctionRef:
        return self.branches[selector if 0 <= selector < len(self.branches) else -1]


@register("While", "StatelessWhile")
class While(Functional):
    cond: FunctionRef
    body: FunctionRef

    def invariants(self, bodies: Bodies, inputs: Sequence[TensorType]) -> list[TensorType]:
        """Weaken the initial types until one more iteration keeps them."""
        types = list(inputs)
        while True:
            results = bodies.result_types(self.body, types)
            if results is None or len(results) != len(types):
                return [TensorType(t.dtype) for t in types]
            joined = list(map(TensorType.join, types, results))
            if joined == types:
                return types
            types = joined

    def invocations(
        self, bodies: Bodies, inputs: Sequence[TensorType]
    ) -> list[tuple[FunctionRef, Sequence[TensorType]]]:
        types = self.invariants(bodies, inputs)
        return [(self.cond, types), (self.body, types)]

    def infer_through(self, bodies: Bodies, inputs: Sequence[TensorType]) -> Inferred:
        return self.invariants(bodies, inputs)
