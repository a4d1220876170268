"""Training updates. One formula serves the dense and the sparse op, on either kind of variable.

A formula names its operands as the op does, and gives the new value of each variable in order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from graphwright.ir import Array, Op
from graphwright.ops import signatures
from graphwright.ops.numeric import namespace

New = tuple[Any, ...]
Formula = Callable[..., New]

FORMULAS: dict[str, Formula] = {}


def named_operands(op: Op, operands: Sequence[Any]) -> dict[str, Any]:
    """Map the names of an update's operands to their values. The gradient is always `grad`."""
    assert op.signature is not None
    named = {arg.name: x for arg, x in zip(op.signature.inputs, operands, strict=True)}
    named["grad"] = named.pop("delta", named.get("grad"))
    return named


def _optimizer(*stems: str) -> Callable[[Formula], Formula]:
    def decorate(formula: Formula) -> Formula:
        prefixes = ("Apply", "SparseApply", "ResourceApply", "ResourceSparseApply")
        names = {prefix + stem for prefix in prefixes for stem in stems}
        FORMULAS.update(dict.fromkeys(names.intersection(signatures.names()), formula))
        return formula

    return decorate


def _sqrt(x: Any) -> Any:
    return namespace(x).sqrt(x)


def _maximum(x: Any, y: Any) -> Any:
    return namespace(x, y).maximum(x, y)


def _shrunk(x: Any, rate: Any, l1: Any, l2: Any) -> Any:
    return namespace(x).sign(x) * _maximum(abs(x) - rate * l1, 0) / (1 + rate * l2)


@_optimizer("GradientDescent")
def _descent(_: Op, var: Array, alpha: Array, grad: Array) -> New:
    return (var - alpha * grad,)


@_optimizer("ProximalGradientDescent")
def _proximal_descent(_: Op, var: Array, alpha: Array, l1: Array, l2: Array, grad: Array) -> New:
    return (_shrunk(var - alpha * grad, alpha, l1, l2),)


@_optimizer("Momentum")
def _momentum(op: Op, var: Array, accum: Array, lr: Array, grad: Array, momentum: Array) -> New:
    accum = accum * momentum + grad
    return var - lr * (grad + accum * momentum if op.attr("use_nesterov") else accum), accum


@_optimizer("KerasMomentum")
def _keras(op: Op, var: Array, accum: Array, lr: Array, grad: Array, momentum: Array) -> New:
    accum = accum * momentum - lr * grad
    return var + (accum * momentum - lr * grad if op.attr("use_nesterov") else accum), accum


@_optimizer("Adagrad", "AdagradV2")
def _adagrad(op: Op, var: Array, accum: Array, lr: Array, grad: Array, epsilon: Any = 0) -> New:
    accum = accum + grad * grad if op.attr("update_slots") else accum
    return var - lr * grad / (_sqrt(accum) + epsilon), accum


@_optimizer("ProximalAdagrad")
def _proximal_adagrad(_: Op, var: Array, accum: Array, grad: Array, **k: Array) -> New:
    accum = accum + grad * grad
    rate = k["lr"] / _sqrt(accum)
    return _shrunk(var - rate * grad, rate, k["l1"], k["l2"]), accum


@_optimizer("Adadelta")
def _adadelta(_: Op, var: Array, accum: Array, accum_update: Array, grad: Array, **k: Array) -> New:
    lr, rho, epsilon = k["lr"], k["rho"], k["epsilon"]
    accum = accum * rho + grad * grad * (1 - rho)
    step = _sqrt(accum_update + epsilon) / _sqrt(accum + epsilon) * grad
    return var - lr * step, accum, accum_update * rho + step * step * (1 - rho)


@_optimizer("Adam", "AdamWithAmsgrad")
def _adam(
    op: Op, var: Array, m: Array, v: Array, grad: Array, vhat: Array | None = None, **k: Array
) -> New:
    rate = k["lr"] * _sqrt(1 - k["beta2_power"]) / (1 - k["beta1_power"])
    m, v = m + (grad - m) * (1 - k["beta1"]), v + (grad * grad - v) * (1 - k["beta2"])
    slots = (m, v) if vhat is None else (m, v, _maximum(vhat, v))
    step = grad * (1 - k["beta1"]) + k["beta1"] * m if op.attr("use_nesterov") else m
    return var - step * rate / (_sqrt(slots[-1]) + k["epsilon"]), *slots


@_optimizer("AdaMax")
def _adamax(_: Op, var: Array, m: Array, v: Array, grad: Array, **k: Array) -> New:
    m, v = m + (grad - m) * (1 - k["beta1"]), _maximum(k["beta2"] * v, abs(grad))
    return var - k["lr"] / (1 - k["beta1_power"]) * (m / (v + k["epsilon"])), m, v


@_optimizer("RMSProp", "CenteredRMSProp")
def _rms_prop(
    _: Op, var: Array, ms: Array, mom: Array, grad: Array, mg: Array | None = None, **k: Array
) -> New:
    ms = ms + (grad * grad - ms) * (1 - k["rho"])
    means = () if mg is None else (mg + (grad - mg) * (1 - k["rho"]),)
    spread = ms - means[0] * means[0] if means else ms
    mom = mom * k["momentum"] + grad * k["lr"] / _sqrt(spread + k["epsilon"])
    return var - mom, *means, ms, mom


@_optimizer("Ftrl", "FtrlV2")
def _ftrl(op: Op, var: Array, accum: Array, linear: Array, grad: Array, **k: Array) -> New:
    lr, l2_shrinkage = k["lr"], k.get("l2_shrinkage", 0)
    scale = lr if op.attr("multiply_linear_by_lr") else 1
    grown = accum + grad * grad
    before, after = accum ** -k["lr_power"], grown ** -k["lr_power"]
    linear = linear + (grad + 2 * l2_shrinkage * var - (after - before) / lr * var) * scale
    excess = namespace(linear).clip(linear, -k["l1"] * scale, k["l1"] * scale) - linear
    quadratic = (after / lr + 2 * k["l2"]) * scale
    return namespace(excess).where(excess == 0, 0, excess / quadratic), grown, linear
