"""The ops that start and stop a TPU system."""

from __future__ import annotations

import re
from typing import Any

from graphwright.ir import Attrs, Node, dtypes
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.support.errors import InputError
from graphwright.tpu import options
from graphwright.tpu.editing import GraphEditor

_EMBEDDING_CONFIG = "TPUEmbeddingConfiguration"


def initialize_system(
    graph: Any = None,
    embedding_config: Any = None,
    job: str | None = None,
    compilation_failure_closes_chips: bool = True,
    tpu_cancellation_closes_chips: bool | None = None,
) -> GraphDef:
    """Add the node `ConfigureDistributedTPU`, which is to be run once, before any computation.

    With an `embedding_config`, run `tpu_init_identity` instead. Both give the topology.
    """
    editor, device = GraphEditor(graph), _system_device(job)
    attrs: dict[str, Any] = {}  # Defaults are left out, as older releases refuse the attributes.
    if not compilation_failure_closes_chips:
        attrs["compilation_failure_closes_chips"] = False
    if tpu_cancellation_closes_chips is not None:
        attrs["tpu_cancellation_closes_chips"] = 1 if tpu_cancellation_closes_chips else 2
    topology = _add_once(editor, "ConfigureDistributedTPU", attrs, device)
    if embedding_config is not None:
        attrs = {"config": _serialized(embedding_config).decode(errors="surrogateescape")}
        embedding = _add_once(editor, "ConfigureTPUEmbedding", attrs, device, topology)
        if not embedding.control_successors:
            identity = editor.ops.identity((dtypes.STRING,))
            editor.graph.add("tpu_init_identity", identity, topology.outputs, [embedding], device)
    return editor.finished()


def shutdown_system(graph: Any = None, job: str | None = None) -> GraphDef:
    """Add the node `ShutdownDistributedTPU`."""
    editor = GraphEditor(graph)
    _add_once(editor, "ShutdownDistributedTPU", {}, _system_device(job))
    return editor.finished()


def _system_device(job: str | None) -> str:
    if job is not None and not (isinstance(job, str) and re.fullmatch(r"[a-zA-Z]\w*", job, re.A)):
        raise InputError(f"job must be a name such as 'worker', not {job!r}")
    return f"{f'/job:{job}' if job else ''}/device:TPU_SYSTEM:0"


def _serialized(config: Any) -> bytes:
    if isinstance(config, bytes):
        return config
    if getattr(getattr(config, "DESCRIPTOR", None), "name", None) != _EMBEDDING_CONFIG:
        raise options.wrong_kind("embedding_config", f"a {_EMBEDDING_CONFIG} or its bytes", config)
    return bytes(config.SerializeToString())


def _add_once(editor: GraphEditor, name: str, attrs: Attrs, device: str, *controls: Node) -> Node:
    """Add a node, unless the device has it already. It cannot have one with other settings."""
    op = editor.ops.get(name, attrs)
    for node in editor.graph.nodes.values():
        if node.op.name == name and node.device == device:
            if node.op.equivalent is not op.equivalent:
                raise InputError(f"the graph has {node.name!r} already, with other settings")
            return node
    return editor.graph.add(name, op, (), controls, device)
