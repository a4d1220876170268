"""Our messages are interchangeable with TensorFlow's, and can live in one process with them."""

import importlib
import pkgutil
import subprocess
import sys

import pytest
import tensorflow  # noqa: F401  (fills the descriptor pool)
from google.protobuf import descriptor_pool
from tensorflow.core.protobuf import tensor_bundle_pb2  # noqa: F401

import graphwright.protos
from graphwright.protos.rewriter_config_pb2 import RewriterConfig

PACKAGE = "graphwright.tf"
MODULES = [
    importlib.import_module(f"graphwright.protos.{module.name}")
    for module in pkgutil.iter_modules(graphwright.protos.__path__)
    if module.name.endswith("_pb2")
]
FILES = [module.DESCRIPTOR for module in MODULES if module.DESCRIPTOR.package == PACKAGE]


def with_nested(messages):
    for message in messages:
        yield message
        yield from with_nested(message.nested_types)


MESSAGES = [m for file in FILES for m in with_nested(file.message_types_by_name.values())]
ENUMS = [enum for scope in FILES + MESSAGES for enum in scope.enum_types_by_name.values()]


def tensorflow_name(descriptor):
    return descriptor.full_name.replace(PACKAGE, "tensorflow")


def fields(message):
    return {
        field.name: {
            "number": field.number,
            "type": field.type,
            "type name": (kind := field.message_type or field.enum_type) and tensorflow_name(kind),
            "repeated": field.is_repeated,
            "required": field.is_required,
            # In a map's entries, proto2 and proto3 differ on presence to no effect.
            "has presence": field.has_presence or message.GetOptions().map_entry,
            "oneof": real_oneof(field),
        }
        for field in message.fields
    }


def real_oneof(field):
    """`optional` is a one-field oneof in proto3 but not in proto2, and means the same in both."""
    oneof = field.containing_oneof
    return oneof.name if oneof and oneof.name != f"_{field.name}" else None


def values(enum):
    return {value.name: value.number for value in enum.values}


@pytest.mark.parametrize("ours", MESSAGES, ids=tensorflow_name)
def test_message_equals_tensorflows(ours):
    theirs = descriptor_pool.Default().FindMessageTypeByName(tensorflow_name(ours))
    assert fields(ours) == fields(theirs)
    assert ours.GetOptions().map_entry == theirs.GetOptions().map_entry


@pytest.mark.parametrize("ours", ENUMS, ids=tensorflow_name)
def test_enum_equals_tensorflows(ours):
    theirs = descriptor_pool.Default().FindEnumTypeByName(tensorflow_name(ours))
    assert values(ours) == values(theirs)


def test_the_comparison_reaches_every_file_format():
    formats = {"GraphDef", "OpDef", "MetaGraphDef", "SavedModel", "ConfigProto", "VerifierConfig"}
    assert formats <= {message.name for message in MESSAGES}


def test_rewriter_config_has_all_37_fields():
    assert len(RewriterConfig.DESCRIPTOR.fields) == 37


@pytest.mark.parametrize("order", ["{ours}, tensorflow", "tensorflow, {ours}"])
def test_graphwright_and_tensorflow_import_in_either_order(order):
    ours = ", ".join(["graphwright", *(module.__name__ for module in MODULES)])
    program = f"""
import {order.format(ours=ours)}
graph = graphwright.protos.graph_pb2.GraphDef(node=[dict(name="a", op="NoOp")])
print(tensorflow.compat.v1.GraphDef.FromString(graph.SerializeToString()).node[0].op)
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (run.returncode, run.stdout) == (0, "NoOp\n"), run.stderr
