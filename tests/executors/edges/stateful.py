"""Cases for variables, optimizers, random ops, tables, lists and control flow."""

import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from graphwright.ops import random, training
from graphwright.ops.signatures import signature
from tests.executors.edges.oracle import RawOp, each
from tests.executors.edges.tensors import IDS, PLACES
from tests.support.graphs import switch_merge, v1

raw = tf.raw_ops


def variable(value, is_resource=True, op=raw.VariableV2):
    """A handle or a reference, once the variable holds the value."""
    attrs = {"dtype": value.dtype, "shape": value.shape, "shared_name": value.op.name}
    if not is_resource:
        return raw.Assign(ref=op(**attrs), value=value)
    handle = raw.VarHandleOp(**attrs)
    with tf.control_dependencies([raw.AssignVariableOp(resource=handle, value=value)]):
        return tf.identity(handle)


def updated(x, op, values, *operands):
    """The variables that held these values, after the op has taken them and the operands."""
    x.forward_only()
    is_resource = "Resource" in op.name or "Variable" in op.name
    variables = [variable(value, is_resource) for value in values]
    with tf.control_dependencies([op(*variables, *operands)]):
        if is_resource:
            return [raw.ReadVariableOp(resource=v, dtype=values[0].dtype) for v in variables]
        return [raw.DeepCopy(x=raw.RefIdentity(input=v)) for v in variables]


def _read(x, op, *operands, **attrs):
    value = x.forward_only()(x.n, 3)
    return op(variable(value), *operands, dtype=value.dtype, **attrs)


def _scatter(x, op):
    if op.name.endswith(("Min", "Max")):
        x.finite().any_zero()
    where = x.rows(PLACES if "Nd" in op.name else IDS)
    updates = x.rows([[1, -2]] * 3, x.dtype) if "Div" in op.name else x(x.n, 2)
    return updated(x, op, [x(x.n, 2)], where, updates)


def _both(names):
    return " ".join(f"{name} Resource{name}" for name in names.split())


HOLDING = {
    "Variable": lambda x: tf.identity(variable(x.forward_only()(x.n), False, raw.Variable)),
    "ResourceGather": lambda x: _read(x, RawOp("ResourceGather"), x.rows(IDS)),
    "ResourceGather_batched": lambda x: _read(
        x, RawOp("ResourceGather"), x.rows(PLACES), batch_dims=1
    ),
    "ResourceGatherNd": lambda x: _read(x, RawOp("ResourceGatherNd"), x.rows(PLACES)),
    "VariableShape": lambda x: raw.VariableShape(input=variable(x(x.n, 2))),
    "VarIsInitializedOp": lambda x: raw.VarIsInitializedOp(resource=variable(x(x.n))),
    "IsVariableInitialized": lambda x: raw.IsVariableInitialized(ref=variable(x(2), False)),
    **each(_both("ScatterUpdate ScatterNdUpdate"), _scatter),
    **each(
        _both("StridedSliceAssign"),
        lambda x, op: updated(x, op, [x(x.n, 3)], [0, 2], [9, -9], [1, -2], x(x.n, 2)),
    ),
}
UPDATING = {
    **each(
        "AssignAdd AssignSub AssignAddVariableOp AssignSubVariableOp",
        lambda x, op: updated(x, op, [x(x.n, 2)], x(x.n, 2)),
    ),
    **each(_both("ScatterAdd ScatterSub ScatterMul ScatterDiv ScatterMin ScatterMax"), _scatter),
    **each(_both("ScatterNdAdd ScatterNdSub ScatterNdMin ScatterNdMax"), _scatter),
}


def _optimizer(x, op):
    x.finite().any_zero()
    values, operands = [], []
    for arg in signature(op.name).inputs:
        if arg.is_ref or (arg.dtype and arg.dtype.kind == "opaque"):
            values.append(tf.abs(x(x.n, 2)) + (arg.name != "mg") * 9 if values else x(x.n, 2))
        elif arg.name in ("grad", "delta", "indices"):
            operands.append(x.rows(IDS) if arg.name == "indices" else x(x.n, 2))
        else:
            operands.append(x.given(-0.5 if arg.name == "lr_power" else 0.25, "f32"))
    return updated(x, op, values, *operands)


OPTIMIZERS = each(" ".join(sorted(training.FORMULAS)), _optimizer)


def _sample(x, op):
    name, seeds = op.name, x.given([-(2**31), 2**31 - 1])
    attrs = (
        {"minval": x.given(-(2**31)), "maxval": x.given(2**31 - 1)}
        if "Int" in name
        else {"dtype": tf.float32}
    )
    if name.endswith("V2"):
        key, counter = raw.StatelessRandomGetKeyCounter(seed=seeds)
        return op(shape=[x.n, 2], key=key, counter=counter, alg=1, **attrs)
    return op(shape=[x.n, 2], seed=seeds if "Stateless" in name else 7, **attrs)


def _table(fill):
    def build(x):
        name = v1.get_default_graph().unique_name("table")
        table = raw.HashTableV2(key_dtype=tf.int64, value_dtype=tf.int64, shared_name=name)
        with tf.control_dependencies([fill(x, table)]):
            keys = x.rows([2**40, -1, 0], "i64")
            return raw.LookupTableFindV2(table_handle=table, keys=keys, default_value=np.int64(9))

    return build


def _checked(x):
    y = x.finite()(x.n)
    checks = [raw.Assert(condition=tf.reduce_all(y < 9), data=[y]), raw.PrintV2(input="", end="")]
    with tf.control_dependencies([tf.group(checks)]):
        y = raw.Print(input=y, data=[y], first_n=0)
    return raw.CheckNumerics(tensor=y, message=""), raw.CheckNumericsV2(tensor=y, message="")


def _pairs(x, op):
    return lambda table: op(
        table, np.int64([2**40, 0, 5])[: x.n], np.int64([-(2**62), 1, 2])[: x.n]
    )


RANDOM = {
    **each(
        " ".join([*random.STATEFUL, *random.STATELESS, *(f"{k}V2" for k in random.STATELESS)]),
        _sample,
    ),
    "KeyCounterAlg": lambda x: raw.StatelessRandomGetKeyCounterAlg(seed=x(2, dtype="i64"))[:2],
}
ON_THE_HOST = {
    **each(
        "LookupTableImportV2 InitializeTableV2",
        lambda x, op: _table(lambda x, table: _pairs(x, op)(table))(x),
    ),
    "checks": _checked,
    "Unique": lambda x: list(tf.unique(x.finite()(x.n))),
}


def _list(x, rows=None):
    return raw.TensorListFromTensor(tensor=x(x.n if rows is None else rows, 2), element_shape=[2])


def _stacked(held):
    return raw.TensorListStack(input_handle=held, element_shape=[2], element_dtype=tf.float32)


ITEM = {"element_shape": [2], "element_dtype": tf.float32}


def _pushed_and_popped(x):
    held = raw.EmptyTensorList(element_shape=[-1], max_num_elements=-1, element_dtype=tf.float32)
    for _ in range(2):
        held = raw.TensorListPushBack(input_handle=held, tensor=x(x.n))
    held, last = raw.TensorListPopBack(
        input_handle=held, element_shape=[-1], element_dtype=tf.float32
    )
    return last, raw.TensorListLength(input_handle=held)


def _split_and_joined(x):
    sizes = {"element_shape": [-1, 2]}
    even, uneven = (
        raw.TensorListSplit(tensor=x(2 * x.n + 2, 2), lengths=[k, 2 * x.n + 2 - k], **sizes)
        for k in (x.n + 1, 2)
    )
    changed = raw.TensorListSetItem(input_handle=even, index=1, item=x(7, 2))
    sizes["element_dtype"] = tf.float32
    return [
        *raw.TensorListConcatV2(input_handle=even, leading_dims=np.int64([]), **sizes),
        *map(
            tf.stop_gradient, raw.TensorListConcat(input_handle=changed, element_dtype=tf.float32)
        ),
        tf.stop_gradient(raw.TensorListGetItem(input_handle=uneven, index=1, **sizes)),
    ]


def _optional(x):
    held = raw.OptionalFromValue(components=[x(x.n)])
    value = raw.OptionalGetValue(optional=held, output_types=[tf.float32], output_shapes=[[x.n]])
    return value, [raw.OptionalHasValue(optional=each) for each in (held, raw.OptionalNone())]


def _switched(x):
    y = x(x.n)
    with switch_merge():
        return tf.cond(tf.reduce_all(y > 0), lambda: tf.math.log(y), lambda: -y)


def _switched_reference(x):
    sides = raw.RefSwitch(data=variable(x.forward_only()(x.n), False), pred=x(dtype="bool"))
    return list(raw.RefMerge(inputs=list(sides)))


def _flow(is_stateful, case):
    def build(x):
        def function(y):
            if is_stateful:
                y = tf.debugging.check_numerics(y, "")
            return y * -2

        return case(x.finite() if is_stateful else x, function, x(x.n))

    return build


FLOWS = {
    "call": lambda x, f, y: tf.function(f, autograph=False)(y),
    "if": lambda x, f, y: tf.cond(x(dtype="bool"), lambda: f(y), lambda: tf.sqrt(y)),
    "case": lambda x, f, y: tf.switch_case(x(dtype="i32"), [lambda: f(y), lambda: y, lambda: -y]),
    "while": lambda x, f, y: tf.while_loop(
        lambda i, _: i < x.n, lambda i, y: (i + 1, f(y)), (0, y)
    ),
}
LISTS_AND_FLOW = {
    "TensorListReserve": lambda x: _stacked(raw.TensorListReserve(num_elements=x.n, **ITEM)),
    "TensorListElementShape": lambda x: raw.TensorListElementShape(
        input_handle=_list(x), shape_type=tf.int32
    ),
    "TensorListGetItem": lambda x: raw.TensorListGetItem(
        input_handle=_list(x, 2), index=x.given(1), **ITEM
    ),
    "TensorListGather": lambda x: raw.TensorListGather(
        input_handle=_list(x), indices=x.rows([2, 0, 1]), **ITEM
    ),
    "TensorListSetItem": lambda x: _stacked(
        raw.TensorListSetItem(
            input_handle=_list(x), index=1, item=x(2), resize_if_index_out_of_bounds=True
        )
    ),
    "TensorListScatter": lambda x: _stacked(
        raw.TensorListScatter(
            tensor=x(x.n, 2), indices=np.int32([3, 0, 1])[: x.n], element_shape=[2]
        )
    ),
    "TensorListScatterV2": lambda x: _stacked(
        raw.TensorListScatterV2(
            tensor=x(x.n, 2), indices=x.rows([3, 0, 1]), element_shape=[2], num_elements=2 * x.n
        )
    ),
    "TensorListScatterIntoExistingList": lambda x: _stacked(
        raw.TensorListScatterIntoExistingList(
            input_handle=_list(x, x.n + 1), tensor=x(x.n, 2), indices=x.rows([3, 0, 1])
        )
    ),
    "TensorListResize": lambda x: [
        _stacked(raw.TensorListResize(input_handle=_list(x), size=k)) for k in (0, 4)
    ],
    "TensorListPopBack": _pushed_and_popped,
    "TensorListSplit": _split_and_joined,
    "XlaDynamicSlice": lambda x: xla.dynamic_update_slice(
        x.forward_only()(4, 2),
        xla.dynamic_slice(x(4, 2), x.given([3, -1]), [2, 1]),
        x.given([-1, 1]),
    ),
    "Optional": _optional,
    "Switch": _switched,
    "RefSwitch": _switched_reference,
    "DeviceIndex": lambda _: raw.DeviceIndex(device_names=["GPU"]),
    "PreventGradient": lambda x: raw.PreventGradient(input=x(x.n)),
    **{name: _flow(False, case) for name, case in FLOWS.items()},
    **{f"stateful_{name}": _flow(True, case) for name, case in FLOWS.items()},
}
