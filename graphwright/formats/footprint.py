"""What a model takes on disk: its graph, its variables and its assets."""

from __future__ import annotations

from pathlib import Path

from graphwright.formats import bundle, checkpoints, loading, wire
from graphwright.formats.model import Kind, Model


def of_input(model: Model) -> int:
    """Measure a model as it was read. A Keras file holds its variables itself."""
    stated = _size(model.path) if model.path else 0
    if model.export and stated:
        return stated
    return of(model, stated or wire.size(model.encode(model.kind)))


def of(model: Model, graph_bytes: int) -> int:
    """Add to the size of a graph those of the files that go with it, written yet or not."""
    files = {file: stamp[0] for file, stamp in model.stamps.items() if stamp}
    if model.kept_keys is None:
        return graph_bytes + sum(files.values()) + sum(map(_size, checkpoints.files_apart(model)))
    sizes = [size for file, size in files.items() if file.parts[0] == "assets"]
    sizes += (tensor.stored_bytes for tensor in model.stored.values())
    if model.kept_keys and (prefix := checkpoints.prefix_of(model)):
        sizes += map(bundle.Bundle(prefix).size, model.kept_keys)
    return graph_bytes + sum(sizes)


def of_output(model: Model, path: Path, kind: Kind) -> int:
    """Measure what was written there. A pipe has no size, so its graph is measured instead."""
    if kind is not Kind.SAVED_MODEL:
        return of(model, _size(path) or wire.size(model.encode(kind)))
    data = (file for name in loading.DATA_FOLDERS for file in (path / name).rglob("*"))
    return sum(map(_size, [path / loading.SAVED_MODEL_FILES[0], *data]))


def _size(path: Path) -> int:
    return (loading.stamp(path) or (0,))[0]
