"""The marks by which a graph has TensorFlow compile a node or a function with XLA."""

from __future__ import annotations

from graphwright.ir import Attrs, Function, Node
from graphwright.ops.control_flow import Call
from graphwright.ops.tables.kernels import kind_of

MUST_COMPILE = "_XlaMustCompile"
_MARKS = (MUST_COMPILE, "_XlaCompile", "_xla_compile_id", "_tpu_replicate")


def is_compiled(node: Node) -> bool:
    """Whether the node itself is marked for XLA, or is on a device that runs nothing else."""
    op = node.op
    if "XLA_" in node.device.upper() or kind_of(node.device) == "tpu":
        return True
    return _is_marked(op.attrs) or (isinstance(op, Call) and _is_marked(dict(op.callee.attrs)))


def is_compiled_function(function: Function) -> bool:
    """Whether every call of it is compiled, as `tf.function(jit_compile=True)` asks."""
    return _is_marked(function.attrs)


def _is_marked(attrs: Attrs) -> bool:
    return any(attrs.get(mark) for mark in _MARKS)
