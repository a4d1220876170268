"""Traits over the whole registry, and the families that have no NumPy kernel."""

import functools
import re
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright import ops
from graphwright.executors.numpy import kernels as numpy_kernels
from graphwright.executors.xla import lowerings  # noqa: F401 (it fills the table)
from graphwright.executors.xla.table import LOWERINGS
from graphwright.ir import FunctionRef, Op, ShapeAttr, Tensor, TensorType, dtypes
from graphwright.ops import signatures
from graphwright.ops.control_flow import Merge, NextIteration, Recv
from graphwright.ops.random import STATELESS
from graphwright.ops.registry import Misfit
from graphwright.ops.sources import RequiredInput
from graphwright.passes.sharding.rules import rule_of


def unversioned(name):
    return re.sub(r"V\d$", "", name)


def typical(name):
    """The op, in float32 where it can be, with some value for each attribute that needs one."""
    signature, attrs = signatures.signature(name), {}
    for key, kind in signature.attr_kinds.items():
        allowed, least = signature.allowed.get(key) or (), signature.minimums.get(key, 1)
        item = {
            "type": dtypes.FLOAT32 if dtypes.FLOAT32 in allowed or not allowed else allowed[0],
            "string": allowed[0] if allowed else "ab,bc->ac",
            "int": 1 if kind.startswith("list") else max(least, 2),
            "float": 1.0,
            "bool": False,
            "shape": ShapeAttr((2,)),
            "tensor": Tensor.of(1.0),
            "func": FunctionRef("f"),
        }[kind.removeprefix("list(").removesuffix(")")]
        length = max(least, (5 if "3D" in name else 4) if kind == "list(int)" else 1)
        if key not in signature.defaults:
            attrs[key] = (item,) * length if kind.startswith("list") else item
    return ops.make(name, attrs)


@functools.cache
def versions_by_name():
    groups = defaultdict(list)
    for name in signatures.names():
        groups[unversioned(name)].append(name)
    return {stem: list(map(typical, names)) for stem, names in groups.items() if len(names) > 1}


# These say how an op is written, or what this project's own kernel for it promises.
NOT_TRAITS = {
    *("fields", "input_dtypes", "colocation_groups", "float32_attrs", "callees", "ports"),
    *("declared_effect", "declared_harmless", "has_kernel", "can_run", "exact", "bounded"),
    "equivalent",
}
PROPERTIES = {
    name: lambda op, name=name: getattr(op, name)
    for name in vars(Op)
    if not (name.startswith("_") or name in NOT_TRAITS or callable(getattr(Op, name)))
} | {
    "effect": lambda op: op.effect,
    "layout": lambda op: op.ports is not None,
    "xla": lambda op: op.name in LOWERINGS,
    "numpy": numpy_kernels.has_kernel,
    "sharding": lambda op: rule_of(SimpleNamespace(op=op)) is not None,
}

RUN = "xla numpy"
TENSOR_ARRAYS = "Close Concat Gather Grad Read Scatter Size Split Write"
EXCEPTIONS = {
    "the first has no data_format": {"BiasAdd": "layout"},
    "the first does not broadcast": {"Select": "elementwise is_row_wise may_alias_operand"},
    "the second takes an axis, and runs on the host": {"Unique": "xla"},
    "the first takes seeds, and has no counter by which to skip": dict.fromkeys(
        STATELESS, "sharding"
    ),
    "the first takes a mask of axes": {"Reverse": f"layout {RUN} sharding"},
    "one takes the forward operand for its shape, and no current release writes it": {
        f"Conv{rank}DBackprop{what}": f"layout {RUN} sharding"
        for rank in (2, 3)
        for what in ("Input", "Filter")
    },
    "the second takes its window as operands": {
        "MaxPool": f"{RUN} sharding",
        "MaxPoolGrad": f"{RUN} sharding",
    },
    "only one takes a handle, through which the error passes unchanged": dict.fromkeys(
        ("FinalizeTPUEmbedding", "GetSessionHandle", "XlaLaunch"), "conditioning"
    ),
    "the older ones name their container by strings, and have been replaced since 1.0": {
        **{f"Stack{what}": "numpy" for what in ("", "Close", "Pop", "Push")},
        **{f"TensorArray{what}": "numpy" for what in ("", *TENSOR_ARRAYS.split())},
    },
    "no current release writes the older ones": {"SelfAdjointEig": RUN, "TopK": RUN},
    "the last does more, and has no kernel or no lowering here yet": {
        **{f"Segment{how}": RUN for how in ("Max", "Min", "Sum")},
        **{f"SparseSegment{how}Grad": "xla" for how in ("Mean", "SqrtN", "Sum")},
    },
}


def test_all_versions_of_an_op_have_the_same_traits_and_back_ends():
    differing = {
        (stem, name)
        for stem, versions in versions_by_name().items()
        for name, of in PROPERTIES.items()
        if len(set(map(of, versions))) > 1
    }
    excused = {
        (stem, name)
        for stems in EXCEPTIONS.values()
        for stem, names in stems.items()
        for name in names.split()
    }
    assert all(op.signature for versions in versions_by_name().values() for op in versions)
    assert differing == excused


def test_interchangeable_ops_have_the_same_operands_and_attributes():
    def form(name):
        signature = signatures.signature(name)
        return len(signature.inputs), {k for k, v in signature.attr_kinds.items() if v != "type"}

    for name in signatures.names():
        for other in ops.versions(name) - {name}:
            assert unversioned(other) == unversioned(name) and form(other) == form(name)
    assert ops.versions("BatchMatMulV2") == {"BatchMatMul", "BatchMatMulV2", "BatchMatMulV3"}
    assert (ops.versions("Concat"), ops.versions("Select")) == ({"Concat"}, {"Select"})


@pytest.mark.parametrize(
    ("name", "family", "trait"),
    [
        ("RefMerge", Merge, "takes_back_edge"),
        ("NextIteration", NextIteration, "gives_back_edge"),
        ("_HostRecv", Recv, "blocks"),
        ("Placeholder", RequiredInput, "is_harmless"),
    ],
)
def test_precautions_hold_for_a_misfit(name, family, trait):
    op = ops.make(name, {"from_the_future": 1})
    assert isinstance(op, Misfit) and not isinstance(op, family)
    assert op.is_written_as(family) and getattr(op, trait)


@pytest.mark.parametrize("name", ["Unheard", "MatMul", "WriteFile"])
def test_nothing_is_assumed_of_an_opaque_op(name):
    op = ops.make(name, {"T": dtypes.FLOAT32, "from_the_future": 1})
    assert (op.precision, op.ports, op.float32_attrs) == (None, None, ())
    assert op.may_alias_operand and not op.forwarded_operands()
    assert op.is_harmless == (name == "MatMul")


def test_conv_costs_what_conv2d_does():
    x, filters = TensorType(dtypes.FLOAT32, (2, 8, 8, 3)), TensorType(dtypes.FLOAT32, (3, 3, 3, 4))
    for name in "Conv", "Conv2D":
        op = ops.make(name, {"T": dtypes.FLOAT32, "strides": (1, 2, 2, 1), "padding": "SAME"})
        y = op.infer(x, filters)
        assert (y.shape, op.flops([x, filters], [y])) == ((2, 4, 4, 4), 2 * 128 * 27)


@pytest.mark.parametrize("attrs", [{"batch_dims": 2}, {"groups": 2}, {"strides": (1, 1, 1)}])
def test_an_unusual_conv_is_opaque(attrs):
    usual = {"T": dtypes.FLOAT32, "strides": (1, 1, 1, 1), "padding": "SAME"}
    assert isinstance(ops.make("Conv", usual | attrs), Misfit)


@pytest.mark.parametrize("dtype", [tf.qint8, tf.quint8, tf.qint16, tf.quint16, tf.qint32])
def test_a_quantized_type_has_a_width_but_no_arithmetic(dtype):
    own = dtypes.from_code(dtype.as_datatype_enum)
    assert (own.width, own.storage) == (dtype.size, np.dtype(dtype.as_numpy_dtype)[0])
    assert own.is_quantized and own.numpy is None and not own.is_integer


def test_shapes_pass_through_quantization_and_its_large_constants_stay():
    with tf.Graph().as_default() as graph:
        x = tf.compat.v1.placeholder(tf.float32, (2, 3), "x")
        rounded = tf.quantization.quantize_and_dequantize_v2(x, -1.0, 1.0)
        levels = tf.quantization.quantize(rounded, -1.0, 1.0, tf.quint8)
        tf.raw_ops.Shape(input=tf.quantization.dequantize(*levels), name="shape")
        weights = tf.constant(np.arange(6, dtype=np.uint8), tf.quint8, name="weights")
        tf.quantization.dequantize(weights, -1.0, 1.0, name="y")
    before = graph.as_graph_def()
    result = graphwright.optimize(before, fetches=["shape", "y"], trust_shapes=True, fold_limit=16)
    after = tf.compat.v1.GraphDef.FromString(result.serialize())
    old, new = ({node.name: node for node in each.node} for each in (before, after))
    assert tf.make_ndarray(new["shape"].attr["value"].tensor).tolist() == [2, 3]
    assert (new["weights"], new["y"].op) == (old["weights"], "Dequantize")


def test_xla_is_not_given_an_op_whose_random_numbers_it_would_change():
    def draw(seed):
        return tf.random.stateless_truncated_normal([64], seed)

    compiled = tf.function(draw, jit_compile=True)
    assert not np.allclose(draw([1, 2]), compiled([1, 2]))
    with tf.Graph().as_default() as graph:
        tf.exp(draw(tf.compat.v1.placeholder(tf.int32, (2,))), name="y")
    result = graphwright.optimize(graph.as_graph_def(), fetches=["y"], xla="graph")
    nodes = tf.compat.v1.GraphDef.FromString(result.serialize()).node
    marked = {node.op for node in nodes if "_XlaCompile" in node.attr}
    assert "Exp" in marked and "StatelessTruncatedNormalV2" not in marked
