"""Resource identity: which nodes refer to the same variable, table or queue."""

from __future__ import annotations

from typing import NamedTuple

from graphwright.ir import Node, Op, dtypes
from graphwright.ops.state import ANONYMOUS, Variable

_DEFAULT_CONTAINER = "localhost"


class ResourceKey(NamedTuple):
    """What TensorFlow's resource manager looks a resource up by."""

    kind: str
    """Resource variables, reference variables and all other resources each have their own names."""
    container: str
    name: str | Node
    """The node itself, if the resource is anonymous."""


def is_anonymous(op: Op) -> bool:
    """Whether each run of this op creates a resource that no other node can name."""
    name = op.attr("shared_name")
    return name is None or (name == ANONYMOUS and op.output_dtypes == (dtypes.RESOURCE,))


def shared_name(node: Node) -> str:
    """Name the node's resource. As in `tf.saved_model.load`, the default is the node's name."""
    return str(node.op.attr("shared_name") or node.name)


def resource_key(node: Node) -> ResourceKey:
    """Return a key that two resource-creating nodes share if they refer to the same resource."""
    op, kind = node.op, "other"
    if isinstance(op, Variable):
        kind = "reference variable" if op.output_dtypes[0].is_ref else "resource variable"
    container = str(op.attr("container") or _DEFAULT_CONTAINER)
    return ResourceKey(kind, container, node if is_anonymous(op) else shared_name(node))
