"""The sharding rules of While, If and Case, which follow from those of the nodes in their bodies.

A predicate is always replicated, so all replicas take the same way and reach the same collectives.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from graphwright.ir import Function, Graph, Node, Value
from graphwright.ops.control_flow import While
from graphwright.passes.sharding.batches import dim_of
from graphwright.passes.sharding.containers import is_container
from graphwright.passes.sharding.nest import Port
from graphwright.passes.sharding.plan import ShardingPlan
from graphwright.passes.sharding.rules import strategies_of
from graphwright.passes.sharding.shardings import (
    HOST,
    PARTIAL_SUM,
    REPLICATED,
    Sharded,
    Sharding,
    ShardShape,
    Strategy,
)

Sweep = Callable[[Graph], None]


def strategy(plan: ShardingPlan, node: Node, sweep: Sweep) -> Strategy:
    """Plan a node's bodies with `sweep`, and find the node's own strategy."""
    return (_loop if isinstance(node.op, While) else _conditional)(plan, node, sweep)


def _loop(plan: ShardingPlan, node: Node, sweep: Sweep) -> Strategy:
    """Find shardings of the loop's variables that one more iteration keeps."""
    (cond, body), ports = plan.nest.bodies(node), plan.nest.ports(node)
    plan.sums.update(value for port in ports for value in _running_sum(port))
    carried, before = [_entering(plan, port) for port in ports], None
    given_up: set[int] = set()

    def following(index: int, port: Port, sharding: Sharding) -> Sharding:
        (returned,), operand = port.returned, port.values[0]
        if returned.is_handle or is_container(returned):
            return _entering(plan, port)
        if sharding != REPLICATED and not plan.can_become(returned, sharding):
            given_up.add(index)
        if index in given_up:
            return REPLICATED
        found = plan.seen(returned)
        is_better = sharding == REPLICATED and _fits(plan, port, found)
        return found if is_better and plan.can_become(operand, found) else sharding

    while carried != before:
        _enter(plan, node, body, carried, sweep)
        before, carried = carried, list(map(following, range(len(ports)), ports, carried))
    _enter(plan, node, cond, carried, sweep)
    _return(plan, body, carried)
    _return(plan, cond, [REPLICATED])
    return Strategy(carried, carried)


def _conditional(plan: ShardingPlan, node: Node, sweep: Sweep) -> Strategy:
    bodies, ports = plan.nest.bodies(node), plan.nest.ports(node)
    takes = [_entering(plan, port) for port in ports if port.operand]
    for body in bodies:
        _enter(plan, node, body, takes, sweep)
    gives = [_leaving(plan, port) for port in ports if port.output]
    for body in bodies:
        _return(plan, body, gives)
    return Strategy([REPLICATED, *takes], gives)


def _entering(plan: ShardingPlan, port: Port) -> Sharding:
    operand = port.values[0]
    if operand.is_handle:
        return plan.produced(operand)
    seen = plan.seen(operand)
    return seen if is_container(operand) or _fits(plan, port, seen) else REPLICATED


def _leaving(plan: ShardingPlan, port: Port) -> Sharding:
    """Pick a sharding that some branch gives, and that the others can give."""
    first = port.returned[0]
    if first.is_handle or is_container(first):
        return plan.produced(first) if first.is_handle else plan.seen(first)
    found = list(map(plan.seen, port.returned))
    if PARTIAL_SUM in found and {*found} <= {PARTIAL_SUM, REPLICATED}:
        return PARTIAL_SUM
    for sharding in (each for each in found if each != REPLICATED and _fits(plan, port, each)):
        if all(plan.can_become(value, sharding) for value in port.returned):
            return sharding
    return REPLICATED


def _fits(plan: ShardingPlan, port: Port, sharding: Sharding) -> bool:
    """Whether a sharding means the same for all values of a port."""
    match sharding:
        case Sharded(axis):
            sizes = {dim_of(value, axis) for value in port.values}
        case ShardShape(axis):
            sizes = {x.type.items[axis] if x.type.items else None for x in port.values}
        case _:
            return sharding == PARTIAL_SUM and not plan.sums.isdisjoint(port.arguments)
    return len(sizes) == 1 and None not in sizes


def _running_sum(port: Port) -> list[Value]:
    """List the values of a loop variable that is only added to, as a weight's gradient is."""
    (tested, value), (returned,) = port.arguments, port.returned
    chain = [port.values[0], value]
    if not value.dtype.is_float or tested.users:
        return []
    while value.users and value is not returned:
        user = next(iter(value.users))
        is_sum = any({*each.takes} == {PARTIAL_SUM} for each in strategies_of(user))
        if sum(value.users.values()) > 1 or not is_sum:
            return []
        chain.append(value := user.outputs[0])
    return chain if sum(value.users.values()) <= 1 else []


def _enter(
    plan: ShardingPlan, node: Node, body: Function, given: Sequence[Sharding], sweep: Sweep
) -> None:
    operands = node.inputs[len(node.inputs) - len(given) :]
    for argument, sharding, operand in zip(body.arguments, given, operands, strict=True):
        plan.strategies[argument] = Strategy([], [sharding])
        if sharding == HOST:
            plan.hosted.add(argument)
        if operand.node in plan.from_batch or (node in plan.from_batch and sharding != REPLICATED):
            plan.from_batch.add(argument)
    sweep(body.graph)


def _return(plan: ShardingPlan, body: Function, wanted: Sequence[Sharding]) -> None:
    for result, sharding in zip(body.results, wanted, strict=True):
        plan.strategies[result] = Strategy([sharding], [])
        seen = plan.seen(result.inputs[0])
        if sharding == REPLICATED and isinstance(seen, Sharded):
            plan.skipped[result.inputs[0].node] = (
                "its result leaves a body in another size or sharding"
            )
