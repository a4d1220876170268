import pytest
from tensorflow.core.framework import node_def_pb2
from tensorflow.python.util import _pywrap_kernel_registry

from graphwright.ir import Op, dtypes
from graphwright.ops import make, signatures
from graphwright.ops.tables.kernels import has_kernel, kernel, kind_of

OPS = "AddV2 AvgPool Conv2D Erf Identity LRN MatMul Relu6 Reshape Softmax Switch Tile Unique"


@pytest.mark.parametrize("name", OPS.split())
def test_the_table_agrees_with_tensorflow(name):
    defaults = signatures.op_def(name).attr
    for dtype in (dtypes.FLOAT16, dtypes.BFLOAT16, dtypes.FLOAT32, dtypes.INT32, dtypes.STRING):
        node = node_def_pb2.NodeDef(name="n", op=name, device="/device:CPU:0")
        for attr in defaults:
            if attr.HasField("default_value"):
                node.attr[attr.name].ParseFromString(attr.default_value.SerializeToString())
        node.attr["T"].type = dtype.code
        found = _pywrap_kernel_registry.TryFindKernelClass(node.SerializeToString())
        op = Op(name, {"T": dtype})  # `make` would ask for the other attributes too.
        op.signature = signatures.signature(name)
        assert has_kernel(op, "cpu") == bool(found), dtype


def test_devices_differ():
    join = make("StringJoin", {"N": 2})
    assert [has_kernel(join, kind) for kind in ("cpu", "gpu", "tpu")] == [True, False, False]
    assert has_kernel(make("MatMul", {"T": dtypes.BFLOAT16}), "tpu")
    assert not has_kernel(make("NoSuchOp", {}), "cpu")


def test_a_gpu_keeps_some_arguments_on_the_host():
    assert kernel(make("Reshape", {"T": dtypes.FLOAT32}), "gpu").host_arguments == {"shape"}
    assert "tensor" in kernel(make("Reshape", {"T": dtypes.INT32}), "gpu").host_arguments


def test_the_kind_in_a_device_name():
    names = ["/gpu:0", "/job:gpu/device:CPU:1", "TPU:0", "/job:cpu_worker/task:0", ""]
    assert list(map(kind_of, names)) == ["gpu", "cpu", "tpu", None, None]
