"""Builds a saver for the variables and tables whose contents stay in a checkpoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from graphwright.formats import restoring
from graphwright.formats.restoring import Source
from graphwright.ir import DType, Node, ShapeAttr, Tensor, dtypes
from graphwright.ops.state import Variable
from graphwright.protos.saved_model_pb2 import SaverDef
from graphwright.surgery.context import EditContext


class SavedResource(NamedTuple):
    """A variable and its value, or a mutable table and its keys and values."""

    node: Node
    sources: tuple[Source, ...]
    dtypes: tuple[DType, ...]
    size: int


def add_saver(edit: EditContext, states: Sequence[SavedResource]) -> None:
    """Add the nodes that save and restore just these resources, under their old keys."""
    default = _strings(edit, "save/filename", b"model")
    path = edit.add(
        "save/Const", "PlaceholderWithDefault", default, dtype=dtypes.STRING, shape=ShapeAttr(())
    )
    setters = []
    for state in states:
        where = _keys_and_slices(edit, state.sources)
        restore = edit.add("save/RestoreV2", "RestoreV2", path, *where, dtypes=state.dtypes)
        op = restoring.setter(state.node, state.dtypes, edit.ops)
        inputs = [*state.node.outputs, *restore.outputs]
        name, device = f"{state.node.name}/restore", state.node.device
        setters.append(edit.graph.add(name, op, inputs, (), device))
    restore_all = edit.add("save/restore_all", "NoOp")
    edit.graph.set_controls(restore_all, setters)

    sources = [source for state in states for source in state.sources]
    contents = [_getter(edit, state) for state in states]
    types = tuple(dtype for state in states for dtype in state.dtypes)
    where = _keys_and_slices(edit, sources)
    save = edit.add("save/SaveV2", "SaveV2", path, *where, *contents, dtypes=types)
    saved = edit.add("save/control_dependency", "Identity", path, T=dtypes.STRING)
    edit.graph.set_controls(saved, [save])
    saver = edit.header.saver_def
    saver.filename_tensor_name, saver.save_tensor_name = f"{path.name}:0", f"{saved.name}:0"
    saver.restore_op_name, saver.version = restore_all.name, SaverDef.V2
    edit.kept_keys = sorted({source.key for source in sources})


def _strings(edit: EditContext, name: str, texts: bytes | list[bytes]) -> Node:
    tensor = Tensor.of(np.array(texts, object), dtypes.STRING)
    return edit.graph.add(name, edit.ops.constant(tensor))


def _keys_and_slices(edit: EditContext, sources: Sequence[Source]) -> list[Node]:
    encoded = [[text.encode(errors="surrogateescape") for text in source] for source in sources]
    keys = _strings(edit, "save/tensor_names", [key for key, _ in encoded])
    return [keys, _strings(edit, "save/shape_and_slices", [part for _, part in encoded])]


def _getter(edit: EditContext, state: SavedResource) -> Node:
    node, first, last = state.node, state.dtypes[0], state.dtypes[-1]
    name, is_handle = f"{node.name}/contents", node.op.output_dtypes == (dtypes.RESOURCE,)
    if not isinstance(node.op, Variable):
        op = "LookupTableExport" + "V2" * is_handle
        return edit.add(name, op, node, Tkeys=first, Tvalues=last)
    return edit.add(name, "ReadVariableOp", node, dtype=first) if is_handle else node
