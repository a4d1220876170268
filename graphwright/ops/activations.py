"""Activation functions and their gradients, softmax, and the losses built on it."""

from __future__ import annotations

from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, ShapeError, TensorType, shapes, traits
from graphwright.ir.traits import CLEAR, DENY, INFER, SMOOTH, THRESHOLD, Ports
from graphwright.ops import numeric
from graphwright.ops.elementwise import Gradient, Row, Unary
from graphwright.ops.families import KeepsShape
from graphwright.ops.numeric import FLOAT, FULL_FLOAT, INTEGER, REAL, Numeric
from graphwright.ops.registry import register
from graphwright.ops.strict import decline

SELU_SCALE = 1.0507009873554805
SELU_SCALED_ALPHA = 1.7580993408473769
_RAMP: dict[str, Any] = {"sign": traits.NOT_NEGATIVE, "is_idempotent": True, "is_increasing": True}
_RAMP |= {"precision": CLEAR, "zero_sign_varies": True}
_GATED: dict[str, Any] = {"conditioning": THRESHOLD, "critical_operands": (1,)}
_RAMP_GRADIENT: dict[str, Any] = {"precision": CLEAR, "ports": Ports(None), **_GATED}


def _relu(x: Array) -> Any:
    numeric.require_total_order(x)
    return np.maximum(x, np.zeros((), x.dtype))


def _relu6(x: Array) -> Any:
    return np.minimum(_relu(x), np.asarray(6, x.dtype))


def _selu(x: Array) -> Any:
    return np.where(x < 0, SELU_SCALED_ALPHA * np.expm1(x), SELU_SCALE * x)


def _selu_grad(dy: Array, y: Array) -> Any:
    return dy * np.where(y >= 0, SELU_SCALE, y + SELU_SCALED_ALPHA)


Unary.define(
    Relu=Row(_relu, REAL, REAL, **_RAMP),
    Relu6=Row(_relu6, REAL, REAL, **_RAMP),
    Elu=Row(lambda x: np.where(x < 0, np.expm1(x), x), FLOAT, precision=INFER),
    Selu=Row(_selu, FLOAT, precision=INFER),
    Softplus=Row(
        lambda x: np.logaddexp(x, 0),
        FLOAT,
        precision=INFER,
        sign=traits.POSITIVE,
        is_increasing=True,
    ),
    Softsign=Row(lambda x: x / (np.abs(x) + 1), FLOAT, precision=INFER),
)

# Each takes the arriving gradient, and the activation's operand `x` or its result `y`.
# Kernels either multiply by ReLU's gate or select with it, so the sign of a zero may differ.
Gradient.define(
    ReluGrad=Row(lambda dy, x: dy * (x > 0), REAL, INTEGER, **_RAMP_GRADIENT),
    Relu6Grad=Row(lambda dy, x: dy * ((x > 0) & (x < 6)), REAL, INTEGER, **_RAMP_GRADIENT),
    EluGrad=Row(lambda dy, y: np.where(y < 0, dy * (y + 1), dy), FLOAT),
    SeluGrad=Row(_selu_grad, FLOAT, **_GATED),
    SoftplusGrad=Row(lambda dy, x: dy / (1 + np.exp(-x)), FLOAT),
    SoftsignGrad=Row(lambda dy, x: dy / np.square(np.abs(x) + 1), FLOAT),
)


class Leaky(Numeric):
    """LeakyRelu or its gradient."""

    exact_for = FULL_FLOAT
    precision = INFER
    may_overwrite_operand = True
    alpha: float

    def leak(self, values: Array, x: Array) -> Array:
        """Keep `values` where `x` is positive, and scale them by `alpha` elsewhere."""
        self.require_kernel()
        if values.shape != x.shape:
            raise ShapeError("the operands must have one shape")
        return np.where(x > 0, values, values * self.rounded(np.float32(self.alpha)))


@register()
class LeakyRelu(Leaky, KeepsShape):
    elementwise = True

    def compute(self, x: Array) -> Computed:
        return self.leak(x, x)


@register()
class LeakyReluGrad(Leaky):
    is_backward = True
    conditioning, critical_operands = THRESHOLD, (1,)
    ports = Ports(None)

    def infer(self, dy: TensorType, x: TensorType) -> Inferred:
        return x.with_shape(shapes.merge_shapes(dy.shape, x.shape))

    def compute(self, dy: Array, x: Array) -> Computed:
        return self.leak(dy, x)


class OverClasses(Numeric):
    """An op whose last axis holds the logit of each class."""

    precision = DENY
    flops_per_element = 5

    def log_softmax(self, logits: Array) -> Any:
        """Compute the log-probabilities, in the working precision."""
        self.require_kernel()
        if not logits.ndim:
            raise ShapeError("the logits must have an axis")
        self.require_short_sum(logits.shape[-1])
        x = self.working(logits)
        shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
        numeric.require_finite(self.rounded(shifted))
        return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


class Normalizing(OverClasses, KeepsShape):
    """Softmax or its logarithm."""

    conditioning = SMOOTH
    may_overwrite_operand = is_row_wise = True


@register()
class LogSoftmax(Normalizing):
    def compute(self, logits: Array) -> Computed:
        return self.rounded(self.log_softmax(logits))


@register()
class Softmax(Normalizing):
    precision, sign, saturates = INFER, traits.POSITIVE, True

    def compute(self, logits: Array) -> Computed:
        return self.rounded(np.exp(self.log_softmax(logits)))


@register()
class SoftmaxCrossEntropyWithLogits(OverClasses):
    """Gives the loss of each row, and its gradient."""

    def infer(self, logits: TensorType, labels: TensorType) -> Inferred:
        shape = logits.with_shape(shapes.broadcast(logits.shape, labels.shape)).dims(2)
        return [logits.with_shape(shape[:1]), logits.with_shape(shape)]

    def compute(self, logits: Array, labels: Array) -> Computed:
        if logits.ndim != 2 or logits.shape != labels.shape or not logits.size:
            decline("the operands are not two matrices of one shape, or are empty")
            logits, labels = np.broadcast_arrays(logits, labels)
        numeric.require_finite(labels)
        logs, labels = self.log_softmax(logits), self.working(labels)
        return [self.rounded((labels * -logs).sum(1)), self.rounded(np.exp(logs) - labels, 1)]


@register()
class SparseSoftmaxCrossEntropyWithLogits(OverClasses):
    checks_values = True
    flops_per_element = 1

    def infer(self, logits: TensorType, labels: TensorType) -> Inferred:
        rows, classes = logits.dims(2)
        rows = shapes.merge(rows, labels.dims(1)[0])
        return [logits.with_shape((rows,)), logits.with_shape((rows, classes))]

    def compute(self, logits: Array, labels: Array) -> Computed:
        if logits.ndim != 2 or labels.shape != logits.shape[:1] or not logits.shape[1]:
            raise ShapeError("the logits must be a matrix with columns, and a label for each row")
        if ((labels < 0) | (labels >= logits.shape[1])).any():
            raise IndexError("a label names no class")
        logs = self.log_softmax(logits)
        chosen = labels[:, None] == np.arange(logits.shape[1])
        return [self.rounded(0 - logs[chosen]), self.rounded(np.exp(logs) - chosen, 1)]
