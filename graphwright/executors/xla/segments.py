"""Cuts a step whose nodes lie on several devices into programs that each run on one."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from graphwright.executors.xla.joints import Meeting
from graphwright.executors.xla.links import Home
from graphwright.executors.xla.schedule import Plan
from graphwright.ir import Node


class Segment(NamedTuple):
    home: Home
    plan: Plan


def cut(plan: Plan, homes: Mapping[Node, Home]) -> list[Segment | Meeting]:
    """In an order in which they can run. A segment ends where it needs another device's work."""
    levels: dict[Node, int] = {}
    reached: dict[Home, int] = defaultdict(int)
    groups: dict[tuple[int, Home], list[Node]] = defaultdict(list)
    meetings: dict[int, list[Meeting]] = defaultdict(list)
    # Segments have even levels, and the collectives between them odd ones.
    for node in plan.order:
        joint = plan.joints.get(node)
        if joint is not None and node is not joint.nodes[0]:
            continue
        members, home = joint.nodes if joint else [node], homes[node]
        sources = [s for member in members for s in member.predecessors() if s in levels]
        if isinstance(joint, Meeting):
            level = max((levels[source] + 1 for source in sources), default=0) | 1
            meetings[level].append(joint)
            levels.update(dict.fromkeys(members, level))
            continue
        after = (levels[s] + (1 if s in plan.joints else 2 * (homes[s] != home)) for s in sources)
        # A device keeps the plan's order, in which reads come before the writes that they race.
        reached[home] = levels[node] = max([reached[home], *after])
        groups[levels[node], home].append(node)
    units: list[tuple[int, Segment | Meeting]] = [
        (level, meeting) for level, each in meetings.items() for meeting in each
    ]
    results = set(plan.results)
    for (level, home), nodes in groups.items():
        inside, given = set(nodes), set(plan.parameters)
        taken = (x for node in nodes for x in node.inputs if x.node not in inside or x in given)
        made = (x for node in nodes for x in node.outputs if x not in given)
        passed = (
            x for x in made if x in results or any(u in levels and u not in inside for u in x.users)
        )
        units.append(
            (level, Segment(home, Plan(tuple(dict.fromkeys(taken)), tuple(passed), nodes)))
        )
    return [unit for _, unit in sorted(units, key=lambda entry: entry[0])]
