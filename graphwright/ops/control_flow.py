"""Switch/Merge control flow, and the ops that hold functions: calls, If, Case and While."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import ClassVar

from graphwright.ir import Attrs, Bodies, Effect, FunctionRef, Inferred, Op, Signature, dtypes
from graphwright.ir.shapes import TensorType
from graphwright.ir.sizes import Types
from graphwright.ir.traits import CLEAR, Outputs, Ports, PrecisionClass
from graphwright.ops import signatures
from graphwright.ops.families import Forwarding
from graphwright.ops.registry import DIRECT_CALL, derive, register


class Flow(Op):
    """An op of Switch/Merge control flow."""

    declared_effect, declared_harmless = Effect.FLOW, True


derive(Flow, "ControlTrigger", runs_when_dead=True)
derive(Flow, "RefSelect")


class Routing(Forwarding, Flow):
    """An op that forwards a value into or out of a branch or a loop."""

    is_view = True
    precision: ClassVar[PrecisionClass | None] = CLEAR
    ports: ClassVar[Ports | None] = Ports()


@register()
class Switch(Routing):
    """Forwards its operand to one of its outputs; the others are dead."""

    ports = Ports(outputs=Outputs.EACH)

    def infer(self, x: TensorType, _: TensorType) -> Inferred:
        return [x] * len(self.output_dtypes)


@register()
class Merge(Routing):
    """Forwards the operand that is not dead.

    In a loop the back edge has no shape rule, so nothing is claimed of a loop variable.
    """

    takes_back_edge = True
    ports = Ports(None)

    def forwarded_operands(self, output: int = 0) -> Sequence[int]:
        return () if output else range(self.attr("N"))

    def infer(self, *inputs: TensorType) -> Inferred:
        return [functools.reduce(TensorType.join, inputs), TensorType(dtypes.INT32, ())]

    def likely_types(self, *inputs: TensorType) -> Types:
        ranked = next((tensor for tensor in inputs if tensor.shape is not None), inputs[0])
        return [ranked, TensorType(dtypes.INT32, ())]


@register()
class Enter(Routing):
    """Forwards its operand into a loop's frame."""

    frame_name: str
    is_constant: bool

    def infer(self, x: TensorType) -> Inferred:
        return x


@register()
class Exit(Routing):
    """Forwards a loop variable's last value out of its frame."""

    blocks = True

    def likely_types(self, x: TensorType) -> Types:
        return [x._replace(items=None)]


@register()
class NextIteration(Routing):
    """Forwards its operand to the Merge of the next iteration."""

    gives_back_edge = True

    def likely_types(self, x: TensorType) -> Types:
        return [x]


@register()
class LoopCond(Routing):
    """Marks the predicate of a loop."""

    precision = ports = None

    def likely_types(self, x: TensorType) -> Types:
        return [x]


# A reference keeps its variable's type and layout.
for _family in (Switch, Merge, Enter, Exit, NextIteration):
    derive(_family, f"Ref{_family.__name__}", precision=None, ports=None)
derive(Switch, "_SwitchN", precision=None, ports=None)


class Transfer(Op):
    """One end of a rendezvous between two devices."""

    blocks = True


@register("_Send", "_HostSend", "Send")
class Send(Transfer):
    """Sends its operand, or the news that it is dead."""

    runs_when_dead = True


@register("_Recv", "_HostRecv", "Recv")
class Recv(Transfer):
    """Receives a tensor, which may be dead."""


class Functional(Op):
    """An op that calls functions. Its effect is theirs, which `analysis.effects` fills in."""

    declared_effect, declared_harmless = Effect.WRITES, True

    def argument_types(self, bodies: Bodies, inputs: Types) -> Types:
        """Infer the types that the arguments of each of its functions always have."""
        return inputs

    def infer_through(self, bodies: Bodies, inputs: Types) -> Inferred:
        """Infer the output types from those of its functions."""
        arguments = self.argument_types(bodies, inputs)
        results = [bodies.result_types(callee, arguments) for callee in self.callees]
        known = [r for r in results if r is not None and len(r) == len(self.output_dtypes)]
        if len(known) < len(results):
            return None
        return [functools.reduce(TensorType.join, types) for types in zip(*known, strict=True)]


@register("PartitionedCall", "StatefulPartitionedCall")
class Call(Functional):
    """A call of one function."""

    @property
    def callee(self) -> FunctionRef:
        """The function that it calls."""
        function: FunctionRef = self.attrs["f"]
        return function

    @property
    def callees(self) -> tuple[FunctionRef, ...]:
        return (self.callee,)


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

    @property
    def is_harmless(self) -> bool:
        # TensorFlow may run an op of the same name in the function's place.
        return signatures.signature(self.name) is None


class Conditional(Functional):
    """An If or a Case, whose first operand selects the branch."""

    def chosen(self, selector: int) -> FunctionRef:
        """Find the branch that runs for this value of the first operand."""
        raise NotImplementedError

    def argument_types(self, bodies: Bodies, inputs: Types) -> Types:
        return inputs[1:]


@register("If", "StatelessIf")
class If(Conditional):
    then_branch: FunctionRef
    else_branch: FunctionRef

    @property
    def callees(self) -> tuple[FunctionRef, ...]:
        return self.then_branch, self.else_branch

    def chosen(self, selector: int) -> FunctionRef:
        return self.then_branch if selector else self.else_branch


@register("Case", "StatelessCase")
class Case(Conditional):
    branches: tuple[FunctionRef, ...]

    @property
    def callees(self) -> tuple[FunctionRef, ...]:
        return self.branches

    def chosen(self, selector: int) -> FunctionRef:
        return self.branches[selector if 0 <= selector < len(self.branches) else -1]


@register("While", "StatelessWhile")
class While(Functional):
    cond: FunctionRef
    body: FunctionRef

    @property
    def callees(self) -> tuple[FunctionRef, ...]:
        return self.cond, self.body

    def argument_types(self, bodies: Bodies, inputs: Types) -> list[TensorType]:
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

    def infer_through(self, bodies: Bodies, inputs: Types) -> Inferred:
        return self.argument_types(bodies, inputs)


derive(Op, "_If _While", declared_harmless=True)
derive(Op, "SymbolicGradient", is_backward=True, keeps_functions=True)
