"""Partitions a step whose nodes lie on several devices into programs that each run on one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from graphwright.executors.xla.op_groups import Rendezvous
from graphwright.executors.xla.schedule import TraceSchedule
from graphwright.executors.xla.transfers import Location
from graphwright.ir import Node


class Segment(NamedTuple):
    """Nodes that become one program on one device."""

    location: Location
    schedule: TraceSchedule


def cut(schedule: TraceSchedule, locations: Mapping[Node, Location]) -> list[Segment | Rendezvous]:
    """List segments and collectives in running order. A segment ends at a cross-device edge."""
    levels: dict[Node, int] = {}
    reached: dict[Location, int] = defaultdict(int)
    members_at: dict[tuple[int, Location], list[Node]] = defaultdict(list)
    all_rendezvous: dict[int, list[Rendezvous]] = defaultdict(list)
    # Segments have even levels, and the collectives between them odd ones.
    for node in schedule.order:
        group = schedule.groups.get(node)
        if group is not None and node is not group.nodes[0]:
            continue
        members, location = group.nodes if group else [node], locations[node]
        sources = [s for member in members for s in member.predecessors() if s in levels]
        if isinstance(group, Rendezvous):
            level = max((levels[source] + 1 for source in sources), default=0) | 1
            all_rendezvous[level].append(group)
            levels.update(dict.fromkeys(members, level))
            continue
        after = (
            levels[s] + (1 if s in schedule.groups else 2 * (locations[s] != location))
            for s in sources
        )
        # A device keeps the schedule's order, in which reads come before the writes that they race.
        reached[location] = levels[node] = max([reached[location], *after])
        members_at[levels[node], location].append(node)
    units: list[tuple[int, Segment | Rendezvous]] = [
        (level, rendezvous) for level, each in all_rendezvous.items() for rendezvous in each
    ]
    results = set(schedule.results)
    for (level, location), nodes in members_at.items():
        inside, given = set(nodes), set(schedule.parameters)
        taken = (x for node in nodes for x in node.inputs if x.node not in inside or x in given)
        made = (x for node in nodes for x in node.outputs if x not in given)
        passed = (
            x for x in made if x in results or any(u in levels and u not in inside for u in x.users)
        )
        units.append(
            (
                level,
                Segment(location, TraceSchedule(tuple(dict.fromkeys(taken)), tuple(passed), nodes)),
            )
        )
    return [unit for _, unit in sorted(units, key=lambda entry: entry[0])]
