"""Where a node of a function's body runs once it has been copied out of the function."""

from __future__ import annotations

from collections.abc import Callable

from graphwright.ir import Op
from graphwright.rewrite import Workspace

_TASK_PARTS = ("job:", "replica:", "task:")
_GROUP_PREFIX = "loc:@"


def device(own: str, callers: str) -> str:
    """A node takes the job, replica and task of its caller unless it names them."""
    if not own or "job:" in own:
        return own or callers
    task = [
        part
        for part in callers.split("/")
        if part.startswith(_TASK_PARTS) and part.partition(":")[0] + ":" not in own
    ]
    return "/".join(["", *task, own.lstrip("/")]) if task else own


def recolocated(workspace: Workspace, op: Op, renamed: Callable[[str], str]) -> Op:
    """A colocation group is named after a node, so it follows that node's renaming."""
    if not (groups := op.colocation_groups):
        return op
    moved = tuple(
        _GROUP_PREFIX + renamed(group.removeprefix(_GROUP_PREFIX))
        if group.startswith(_GROUP_PREFIX)
        else group
        for group in groups
    )
    return workspace.op_like(op, _class=moved)
