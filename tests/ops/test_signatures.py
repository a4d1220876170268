"""The op table and the op classes agree with the installed TensorFlow's registry."""

import pytest
from tensorflow.core.framework import op_def_pb2

from graphwright.ops import signatures
from graphwright.ops.registry import CLASSES, DIRECT_CALL
from scripts.generate_op_table import registered_ops, without_prose


@pytest.fixture(scope="module")
def registry():
    return {op.name: without_prose(op) for op in registered_ops()}


def canonical(op):
    return op_def_pb2.OpDef.FromString(op.SerializeToString()).SerializeToString(deterministic=True)


def test_the_table_covers_the_registry(registry):
    assert {"Conv2D", "_FusedMatMul"} <= registry.keys()
    assert sorted(registry.keys() - signatures.names()) == [], "run `make ops`"


def test_definitions_equal_the_registrys(registry):
    known = registry.keys() & signatures.names()
    stale = [n for n in known if canonical(signatures.op_def(n)) != canonical(registry[n])]
    assert sorted(stale) == [], "run `make ops`"


def test_signatures_say_what_the_definitions_say(registry):
    for name in registry.keys() & signatures.names():
        ours, theirs = signatures.signature(name), registry[name]
        assert ours.is_stateful == theirs.is_stateful, name
        assert list(map(argument, ours.inputs)) == list(map(argument, theirs.input_arg)), name
        assert list(map(argument, ours.outputs)) == list(map(argument, theirs.output_arg)), name
        assert ours.attr_kinds == {attr.name: attr.type for attr in theirs.attr}, name
        defaulted = {attr.name for attr in theirs.attr if attr.HasField("default_value")}
        assert ours.defaults.keys() == defaulted, name


def argument(arg):
    return arg.name, arg.type_attr, arg.number_attr, arg.type_list_attr, arg.is_ref


def test_an_unknown_op_has_no_signature():
    assert signatures.signature("NoSuchOp") is None


def test_every_op_class_names_a_real_op(registry):
    assert "BiasAdd" in CLASSES
    assert sorted(CLASSES.keys() - registry.keys() - {DIRECT_CALL}) == []


def test_every_field_of_an_op_class_is_an_attribute_of_its_op(registry):
    strays = [
        f"{name}.{field}"
        for name in CLASSES.keys() & registry.keys()
        for field in CLASSES[name].fields
        if field not in {attr.name for attr in registry[name].attr}
    ]
    assert sorted(strays) == []
