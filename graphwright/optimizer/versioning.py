"""Makes the result state the oldest TensorFlow that runs it."""

from __future__ import annotations

from graphwright.formats import graph_def
from graphwright.ops.sources import Const
from graphwright.ops.tables import releases
from graphwright.rewrite import Workspace
from graphwright.support.phrases import listing


def requirements(workspace: Workspace) -> dict[str, int]:
    """What the module's ops ask of TensorFlow, each with the first GraphDef version to have it."""
    device = workspace.target.likely_device
    ops = {op for op in workspace.module.ops() if type(op) is not Const}
    return {what: since for op in ops for what, since in releases.requirements(op, device).items()}


def state_min_consumer(workspace: Workspace, of_input: dict[str, int]) -> None:
    """Raises `min_consumer` for what the result adds, and warns if the input's maker lacks that.

    What the input asked does not count: old releases load some of that, by ignoring it.
    """
    module = workspace.module
    asked = requirements(workspace)
    added = {what: since for what, since in asked.items() if what not in of_input}
    needed = max(added.values(), default=0)
    graph_def.raise_min_consumer(module, needed)
    if needed > max([module.producer, *of_input.values()]):
        causes = listing(sorted(what for what, since in added.items() if since == needed), 3)
        maker = releases.name_of(module.producer)
        workspace.warn(
            f"the result needs TensorFlow {releases.name_of(needed)} or later, for {causes}"
            + (f"; the input was made by {maker}" if maker else "")
        )
