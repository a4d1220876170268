"""Passes written by users. They see a GraphDef, so they do not depend on graphwright's IR."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from graphwright.protos.graph_pb2 import AttrValue, GraphDef
from graphwright.rewrite import UNSAFE, declare
from graphwright.support.errors import InputError

REWRITE_GRAPH = declare(
    "rewrite_graph",
    UNSAFE,
    "A custom pass changes a node, in a way that graphwright cannot vouch for.",
)
if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

PASSES_GROUP = "graphwright.passes"
"""Entry points that run when a config names them."""
PLUGINS_GROUP = "graphwright.plugins"
"""Entry points that run unless `use_plugin_optimizers` is OFF."""


@dataclass(frozen=True)
class PassContext:
    """What a custom pass is told about the graph."""

    preserved: frozenset[str]
    """Nodes that must keep their names and meaning."""
    feeds: frozenset[str]
    """Nodes whose values may be replaced at run time."""
    target: str


class CustomPass(abc.ABC):
    """Subclass this, and name the class in `custom_optimizers` or `optimizers`."""

    def __init__(self, parameters: Mapping[str, AttrValue]) -> None:
        self.parameters = parameters
        """The config's `parameter_map`."""

    @abc.abstractmethod
    def optimize(self, graph: GraphDef, context: PassContext) -> Any:
        """Return the new GraphDef (ours or TensorFlow's), or edit `graph` and return None."""


PassClass = TypeVar("PassClass", bound=type[CustomPass])

_registered: dict[str, type[CustomPass]] = {}


def register_pass(name: str) -> Callable[[PassClass], PassClass]:
    """A class decorator that makes a `CustomPass` available under this name."""

    def decorate(cls: PassClass) -> PassClass:
        _registered[name] = _checked(name, cls)
        return cls

    return decorate


@functools.cache
def _installed() -> dict[str, dict[str, EntryPoint]]:
    """Entry points by group and name. Finding them reads every installed package, so once only."""
    from importlib.metadata import entry_points

    found = entry_points()
    groups = PASSES_GROUP, PLUGINS_GROUP
    return {group: {entry.name: entry for entry in found.select(group=group)} for group in groups}


def plugin_names() -> list[str]:
    """The installed passes that run without being named."""
    return sorted(_installed()[PLUGINS_GROUP])


def names() -> list[str]:
    """The names of all custom passes."""
    return [*_registered, *sorted(_installed()[PASSES_GROUP]), *plugin_names()]


def load(name: str) -> type[CustomPass]:
    """Import the custom pass of this name."""
    if name in _registered:
        return _registered[name]
    entries = _installed()[PLUGINS_GROUP] | _installed()[PASSES_GROUP]
    return _checked(name, entries[name].load())


def _checked(name: str, cls: Any) -> type[CustomPass]:
    if not (isinstance(cls, type) and issubclass(cls, CustomPass)):
        raise InputError(f"the pass {name!r} is not a subclass of graphwright.CustomPass")
    return cls
