"""Folds a graph by name scope into views, each small enough to draw."""

from __future__ import annotations

import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphwright.ir import Node

_MOST_ITEMS = 120
_ITEMS_IN_A_RUN = 50
_MOST_NEIGHBOURS = 5
_DEEPEST = 40


@dataclass(eq=False)
class View:
    """A scope, or a run of the items of one that has too many."""

    label: str
    scope: str
    items: list[Item]
    size: int
    """All nodes within."""
    parent: View | None = None
    edges: dict[tuple[Item, Item], bool] = field(default_factory=dict)
    """Whether each carries data. One end may lie outside."""
    outside: list[Item] = field(default_factory=list)


Item: TypeAlias = Node | View


def _is_drawn(node: Node) -> bool:
    """Tells whether a node gets a box. Constants would double them, and are listed instead."""
    return node.op.name != "Const" or not node.has_readers


def fold(order: Sequence[Node]) -> tuple[list[View], dict[Node, View]]:
    """Returns the views, outermost first, and the view in which each node is drawn."""
    nodes = list(filter(_is_drawn, order))
    items = _items(nodes, "", 0)
    while len(items) == 1 and isinstance(items[0], View):  # There is nothing to choose yet.
        items = items[0].items
    views, home = [View("", "", items, len(nodes))], dict[Node, View]()
    for view in views:
        for item in view.items:
            if isinstance(item, View):
                item.parent = view
                views.append(item)
            else:
                home[item] = view
    _connect(nodes, views, home)
    return views, home


def _items(nodes: list[Node], scope: str, depth: int) -> list[Item]:
    members: dict[str | Node, list[Node]] = defaultdict(list)
    for node in nodes:
        first, slash, _ = node.name[len(scope) :].partition("/")
        members[first if slash and depth < _DEEPEST else node].append(node)
    items: list[Item] = []
    for head, inner in members.items():
        if len(inner) == 1:
            items.append(inner[0])
            continue
        within = _items(inner, f"{scope}{head}/", depth + 1)
        if len(within) == 1 and isinstance(only := within[0], View):
            only.label = f"{head}/{only.label}"
            items.append(only)
        else:
            items.append(View(str(head), f"{scope}{head}/", within, len(inner)))
    while len(items) > _MOST_ITEMS:
        runs = (items[i : i + _ITEMS_IN_A_RUN] for i in range(0, len(items), _ITEMS_IN_A_RUN))
        items = [_run(run, scope) for run in runs]
    return items


def _run(items: list[Item], scope: str) -> Item:
    first, last = (label(item, scope).split(" … ") for item in (items[0], items[-1]))
    size = sum(item.size if isinstance(item, View) else 1 for item in items)
    return View(f"{first[0]} … {last[-1]}", scope, items, size) if len(items) > 1 else items[0]


def label(item: Item, scope: str) -> str:
    """Names an item as it is shown within a scope."""
    return item.label if isinstance(item, View) else item.name.removeprefix(scope)


def _connect(nodes: list[Node], views: list[View], home: dict[Node, View]) -> None:
    """Adds each edge to the view that holds both its ends, and to the inner views it leaves."""
    trails: dict[View, list[Item]] = {}
    for view in views:
        trails[view] = [*trails[view.parent], view] if view.parent else [view]
    for node in nodes:
        sources = dict.fromkeys(node.controls, False) | {value.node: True for value in node.inputs}
        for source, is_data in sources.items():
            if source not in home or source is node:
                continue
            start, end = [*trails[home[source]], source], [*trails[home[node]], node]
            fork = next(i for i, (a, b) in enumerate(zip(start, end, strict=False)) if a is not b)
            _join(start[fork - 1], (start[fork], end[fork]), is_data)
            for outer, item in itertools.pairwise(start[fork:]):
                _join(outer, (item, end[fork]), is_data)
            for outer, item in itertools.pairwise(end[fork:]):
                _join(outer, (start[fork], item), is_data)
    for view in views:
        _keep_nearest_neighbours(view)


def _join(view: Item, ends: tuple[Item, Item], is_data: bool) -> None:
    assert isinstance(view, View)
    view.edges[ends] = is_data or view.edges.get(ends, False)


def _keep_nearest_neighbours(view: View) -> None:
    inside = set(view.items)
    for side in 0, 1:
        counts = Counter(ends[side] for ends in view.edges if ends[side] not in inside)
        nearest = dict(counts.most_common(_MOST_NEIGHBOURS))
        view.outside += (item for item in nearest if item not in view.outside)
    shown = inside.union(view.outside)
    view.edges = {ends: is_data for ends, is_data in view.edges.items() if shown.issuperset(ends)}
