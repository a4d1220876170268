"""Each element-wise op on every combination of a type's edge values."""

import numpy as np
import tensorflow as tf

from graphwright.ops.signatures import signature
from tests.executors.edges.oracle import each
from tests.support.operands import allowed, array

raw = tf.raw_ops

NAMES = """
Neg Abs Sign Square Reciprocal Inv Sqrt Rsqrt Exp Expm1 Log Log1p Sigmoid Erf Erfc Lgamma Digamma
Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Floor Ceil Rint Round IsNan IsInf
IsFinite LogicalNot Invert Real Imag Conj ComplexAbs Angle Relu Relu6 Elu Selu Softplus Softsign
LeakyRelu Add AddV2 Sub Mul RealDiv Div TruncateDiv FloorDiv FloorMod Mod TruncateMod Pow Maximum
Minimum Atan2 SquaredDifference DivNoNan MulNoNan Xdivy Xlogy Xlog1py Equal NotEqual Less LessEqual
Greater GreaterEqual LogicalAnd LogicalOr BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift
Complex ClipByValue ReluGrad Relu6Grad EluGrad SeluGrad SoftplusGrad SoftsignGrad LeakyReluGrad
TanhGrad SigmoidGrad SqrtGrad RsqrtGrad ReciprocalGrad
"""

DIVISIONS = ["RealDiv", "Div", "TruncateDiv", "FloorDiv", "FloorMod", "Mod", "TruncateMod"]


ANY_ZERO = ["Maximum", "Minimum", "ClipByValue", "Relu", "Relu6"]


def _values(x, name):
    if x.dtype[0] == "c":  # On and next to the branch cuts, kernels choose either side.
        return array([0, *(complex(a, b) for a in (0.5, -1.5) for b in (0.25, -2))], x.dtype)
    if name.endswith("Grad") or name == "ClipByValue":
        return x.edges(lambda v: (v == 0) | ((np.abs(v) > 0.1) & (np.abs(v) < 10)))
    return x.edges()


def _case(x, op):
    name, values = op.name, _values(x, op.name)
    axes = [values] * len(signature(name).inputs)
    if name in ANY_ZERO or name.endswith("Grad"):
        x.any_zero()
    if x.dtype[0] in "iuc" and name in DIVISIONS:
        axes[1] = values[(values != 0) & (values != -1)]
    elif x.dtype[0] in "iu" and name == "Pow":
        axes[1] = values[values >= 0]
    elif x.dtype[0] == "c" and "qrt" in name:
        axes[0] = values[values != 0]
    if "Tout" in signature(name).attr_kinds and x.dtype in ("f64", "c128"):
        return op(*x.grid(*axes), Tout=tf.complex128 if name == "Complex" else tf.float64)
    return op(*x.grid(*axes))


def _cast(target, **attrs):
    def build(x):
        is_defined = not (target.is_integer and x.dtype[0] in "fbc") or x.dtype == "bool"
        values = x.edges(None if is_defined else lambda v: (v.real >= 0) & (np.abs(v) <= 100))
        return raw.Cast(x=x.grid(values)[0], DstT=target, **attrs)

    return build


OF_COMPLEX = {
    **each("Real Imag Conj ComplexAbs Angle SquaredDifference RealDiv Sign Sqrt Rsqrt", _case),
    **each(
        "SqrtGrad RsqrtGrad ReciprocalGrad ClipByValue", lambda x, op: _case(x.forward_only(), op)
    ),
    "Pow": lambda x: tf.pow(x(x.n), x.given(2.5, x.dtype)),
    "SegmentMean": lambda x: tf.math.segment_mean(x(x.n), np.int32([0, 2, 2])[: x.n]),
}


def cases(dtype):
    types = tf.bool, tf.uint8, tf.int32, tf.int64, tf.float16, tf.bfloat16, tf.float32, tf.complex64
    casts = {f"Cast_{target.name}": _cast(target) for target in types}
    return (
        each(" ".join(name for name in NAMES.split() if dtype in allowed(name, [dtype])), _case)
        | casts
    )
