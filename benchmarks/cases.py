"""A benchmark model on disk: a GraphDef, and the names of its feeds and fetches."""

import json
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Case:
    path: Path
    feeds: list[str]
    fetches: list[str]

    @classmethod
    def save(cls, path, graph_def, feeds, fetches):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(graph_def.SerializeToString())
        path.with_suffix(".json").write_text(json.dumps({"feeds": feeds, "fetches": fetches}))
        return cls(path, feeds, fetches)

    @classmethod
    def load(cls, path):
        names = path.with_suffix(".json")
        return cls(path, **json.loads(names.read_text())) if names.exists() else None
