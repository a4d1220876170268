"""Places boxes and edges with Graphviz. It is given sizes only, and never a model's names."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import pygraphviz

Edges: TypeAlias = tuple[tuple[int, int], ...]

HEIGHT = 38
_POINTS_PER_INCH = 72
_MOST_CURVED_EDGES = 150
_MOST_RANKING_EDGES_INTO_A_BOX = 3


class Layouts:
    """Layers repeat, so most views have the layout of an earlier one."""

    def __init__(self) -> None:
        self.all: list[dict[str, Any]] = []
        self._numbers: dict[tuple[tuple[int, ...], Edges], int] = {}

    def number(self, widths: tuple[int, ...], edges: Edges) -> int:
        if (widths, edges) not in self._numbers:
            self._numbers[widths, edges] = len(self.all)
            self.all.append(_laid_out(widths, edges))
        return self._numbers[widths, edges]


def _laid_out(widths: Sequence[int], edges: Edges) -> dict[str, Any]:
    """An edge is its two boxes, and then the points of its curve if it has one."""
    routed = edges if len(edges) <= _MOST_CURVED_EDGES else _nearest(edges)
    output = pygraphviz.AGraph(string=_dot(widths, routed)).draw(format="plain", prog="dot")
    rows = [line.split() for line in output.decode().replace("\\\n", "").splitlines()]
    width, height = (round(float(inches) * _POINTS_PER_INCH) for inches in rows[0][2:4])

    def points(numbers: list[str]) -> list[int]:
        scaled = (round(float(inches) * _POINTS_PER_INCH) for inches in numbers)
        return [height - value if i % 2 else value for i, value in enumerate(scaled)]

    centres = {int(row[1]): points(row[2:4]) for row in rows if row[0] == "node"}
    curves = {
        (int(row[1]), int(row[2])): points(row[4 : 4 + 2 * int(row[3])])
        for row in rows
        if row[0] == "edge"
    }
    return {
        "size": [width, height],
        "boxes": [[*centres[index], each] for index, each in enumerate(widths)],
        "edges": [[*ends, *curves.get(ends, ())] for ends in edges],
    }


def _nearest(edges: Edges) -> Edges:
    """Routing many long edges takes minutes. Boxes are in order of running, so the edges between
    near numbers give the shape, and the others are drawn straight."""
    into: dict[int, list[tuple[int, int]]] = {}
    for edge in sorted(edges, key=lambda ends: abs(ends[0] - ends[1])):
        kept = into.setdefault(edge[1], [])
        if not kept or (len(kept) < _MOST_RANKING_EDGES_INTO_A_BOX and abs(edge[0] - edge[1]) < 8):
            kept.append(edge)
    return tuple(edge for kept in into.values() for edge in kept)


def _dot(widths: Sequence[int], edges: Edges) -> str:
    lines = [
        "digraph { nodesep=0.2; ranksep=0.3; nslimit=4; mclimit=0.5; edge [arrowhead=none];",
        f'node [shape=box, fixedsize=true, label="", height={HEIGHT / _POINTS_PER_INCH}];',
        *(f"{index} [width={width / _POINTS_PER_INCH}];" for index, width in enumerate(widths)),
        *(f"{tail} -> {head};" for tail, head in edges),
    ]
    return "\n".join([*lines, "}"])
