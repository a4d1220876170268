"""Passes written by users. They see a GraphDef, so they do not depend on graphwright's IR."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from graphwright.errors import InputError
from graphwright.protos.graph_pb2 import AttrValue, GraphDef

if TYPE_CHECKING:
    from importlib.metadata import EntryPoints

PASSES_GROUP = "graphwright.passes"
"""Entry points that run when a config names them."""
PLUGINS_GROUP = "graphwright.plugins"
"""Entry points that run unless `use_plugin_optimizers` is OFF."""


@dataclass(frozen=True)
class PassContext:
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
def _entry_points() -> EntryPoints:
    from importlib.metadata import entry_points

    return entry_points().select()


def plugin_names() -> list[str]:
    return sorted(_entry_points().select(group=PLUGINS_GROUP).names)


def names() -> list[str]:
    return [
        *_registered,
        *sorted(_entry_points().select(group=PASSES_GROUP).names),
        *plugin_names(),
    ]


def load(name: str) -> type[CustomPass]:
    if name in _registered:
        return _registered[name]
    groups = (PASSES_GROUP, PLUGINS_GROUP)
    entry = next(e for e in _entry_points().select(name=name) if e.group in groups)
    return _checked(name, entry.load())


def _checked(name: str, cls: Any) -> type[CustomPass]:
    if not (isinstance(cls, type) and issubclass(cls, CustomPass)):
        raise InputError(f"the pass {name!r} is not a subclass of graphwright.CustomPass")
    return cls
