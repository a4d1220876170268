"""A benchmark model on disk: a GraphDef, and the names of its feeds and fetches."""

import json
from dataclasses import dataclass
from pathlib import Path

FOLDER = Path("build/bench")
# Listed apart from their builders, as some tables run without TensorFlow.
NAMES = (
    "resnet50",
    "mobilenet_v2",
    "efficientnet_b0",
    "densenet121_keras2",
    "inception_v3_keras2",
    "keras_encoder",
    "plain_decoder",
    "lstm",
    "recommender",
    "training_4_layers",
    "training_40_layers",
)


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
