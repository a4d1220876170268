"""Small graphs written without TensorFlow, and the command run on them."""

import subprocess
import sys

import numpy as np
from google.protobuf import text_format

import graphwright
from graphwright.protos.graph_pb2 import GraphDef

_FLOAT = 'attr { key: "T" value { type: DT_FLOAT } }'


def node(name, op, *inputs, more=_FLOAT):
    listed = "".join(f'input: "{text}" ' for text in inputs)
    return f'node {{ name: "{name}" op: "{op}" {listed}{more} }}\n'


def _dims(shape):
    return " ".join(f"dim {{ size: {size} }}" for size in shape)


def placeholder(name, shape=(2, 3)):
    dtype = 'attr { key: "dtype" value { type: DT_FLOAT } }'
    declared = f'attr {{ key: "shape" value {{ shape {{ {_dims(shape)} }} }} }}'
    return node(name, "Placeholder", more=f"{dtype} {declared}")


def const(name, values, shape=(), dtype="FLOAT"):
    field = "float_val" if dtype == "FLOAT" else "int_val"
    content = values if isinstance(values, str) else f"{field}: {np.ravel(values).tolist()}"
    tensor = f"tensor {{ dtype: DT_{dtype} tensor_shape {{ {_dims(shape)} }} {content} }}"
    declared = f'attr {{ key: "dtype" value {{ type: DT_{dtype} }} }}'
    return node(name, "Const", more=f'{declared} attr {{ key: "value" value {{ {tensor} }} }}')


SAMPLE = (
    placeholder("x")
    + const("two", 2)
    + const("three", 3)
    + node("five", "AddV2", "two", "three")
    + node("copy", "Identity", "x")
    + node("scaled", "Mul", "copy", "five")
    + node("logits", "Relu", "scaled")
    + "versions { producer: 1000 }\n"
)
"""relu(identity(x) * (2 + 3)): seven nodes, of which four are needed."""


def parse(text):
    return text_format.Parse(text, GraphDef())


def optimize(source=SAMPLE, config=None, **options):
    """The optimized GraphDef and the report."""
    result = graphwright.optimize(
        parse(source) if isinstance(source, str) else source, config, **options
    )
    return GraphDef.FromString(result.serialize()), result.report


def ops(graph):
    return {item.name: item.op for item in graph.node}


def command(*arguments, **settings):
    """Runs `graphwright` in a process of its own."""
    line = [sys.executable, "-m", "graphwright", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, encoding="utf-8", timeout=120, **settings)
