"""Training updates. One formula serves the dense and the sparse op, on either kind of variable.

A formula names its operands as the op does, and gives the new value of each variable in order.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from graphwright.executors.numpy.kernels.table import kernel
from graphwright.executors.numpy.kernels.variables import updated
from graphwright.executors.numpy.state import Variable
from graphwright.ir import Array, Op, shapes
from graphwright.ops import indices, signatures

New = tuple[Any, ...]
Formula = Callable[..., New]


def _rounds(rows: Array) -> list[Any]:
    """Selections without a repeated row. TensorFlow updates a row once for each mention."""
    order = np.argsort(rows, kind="stable")
    ranks = np.empty(len(rows), np.intp)
    ranks[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return [ranks == rank for rank in range(ranks.max(initial=-1) + 1)]


def _apply(formula: Formula, op: Op, operands: tuple[Any, ...]) -> Variable | None:
    assert op.signature is not None
    named = {arg.name: x for arg, x in zip(op.signature.inputs, operands, strict=True)}
    named["grad"] = named.pop("delta", named.get("grad"))
    variables = {name: x for name, x in named.items() if type(x) is Variable}
    if (rows := named.pop("indices", None)) is None:
        named |= {name: variable.read() for name, variable in variables.items()}
        for name in variables:
            shapes.merge_shapes(named[name].shape, named["grad"].shape)
        for variable, value in zip(variables.values(), formula(op, **named), strict=True):
            variable.assign(np.asarray(value, named["var"].dtype))
    else:
        tables, gradient = {name: v.writable() for name, v in variables.items()}, named["grad"]
        indices.require_within(rows, len(tables["var"]))
        shapes.merge_shapes(gradient.shape, (*rows.shape, *tables["var"].shape[1:]))
        for chosen in _rounds(rows):
            named |= {name: table[rows[chosen]] for name, table in tables.items()}
            named["grad"] = gradient[chosen]
            for table, value in zip(tables.values(), formula(op, **named), strict=True):
                table[rows[chosen]] = value
    return updated(op, variables["var"])


def optimizer(*stems: str) -> Callable[[Formula], Formula]:
    def decorate(formula: Formula) -> Formula:
        prefixes = ("Apply", "SparseApply", "ResourceApply", "ResourceSparseApply")
        names = {prefix + stem for prefix in prefixes for stem in stems} & {*signatures.names()}
        kernel(*names)(lambda op, *operands: _apply(formula, op, operands))
        return formula

    return decorate


def _shrunk(x: Any, rate: Any, l1: Any, l2: Any) -> Any:
    return np.sign(x) * np.maximum(np.abs(x) - rate * l1, 0) / (1 + rate * l2)


@optimizer("GradientDescent")
def descent(_: Op, var: Array, alpha: Array, grad: Array) -> New:
    return (var - alpha * grad,)


@optimizer("ProximalGradientDescent")
def proximal_descent(_: Op, var: Array, alpha: Array, l1: Array, l2: Array, grad: Array) -> New:
    return (_shrunk(var - alpha * grad, alpha, l1, l2),)


@optimizer("Momentum")
def with_momentum(op: Op, var: Array, accum: Array, lr: Array, grad: Array, momentum: Array) -> New:
    accum = accum * momentum + grad
    return var - lr * (grad + accum * momentum if op.attr("use_nesterov") else accum), accum


@optimizer("KerasMomentum")
def keras_momentum(
    op: Op, var: Array, accum: Array, lr: Array, grad: Array, momentum: Array
) -> New:
    accum = accum * momentum - lr * grad
    return var + (accum * momentum - lr * grad if op.attr("use_nesterov") else accum), accum


@optimizer("Adagrad", "AdagradV2")
def adagrad(op: Op, var: Array, accum: Array, lr: Array, grad: Array, epsilon: Any = 0) -> New:
    accum = accum + grad * grad if op.attr("update_slots") else accum
    return var - lr * grad / (np.sqrt(accum) + epsilon), accum


@optimizer("ProximalAdagrad")
def proximal_adagrad(
    _: Op, var: Array, accum: Array, lr: Array, l1: Array, l2: Array, grad: Array
) -> New:
    accum = accum + grad * grad
    rate = lr / np.sqrt(accum)
    return _shrunk(var - rate * grad, rate, l1, l2), accum


@optimizer("Adadelta")
def adadelta(
    _: Op,
    var: Array,
    accum: Array,
    accum_update: Array,
    lr: Array,
    rho: Array,
    epsilon: Array,
    grad: Array,
) -> New:
    accum = accum * rho + grad * grad * (1 - rho)
    step = np.sqrt(accum_update + epsilon) / np.sqrt(accum + epsilon) * grad
    return var - lr * step, accum, accum_update * rho + step * step * (1 - rho)


@optimizer("Adam", "AdamWithAmsgrad")
def adam(
    op: Op, var: Array, m: Array, v: Array, grad: Array, vhat: Array | None = None, **k: Array
) -> New:
    rate = k["lr"] * np.sqrt(1 - k["beta2_power"]) / (1 - k["beta1_power"])
    m, v = m + (grad - m) * (1 - k["beta1"]), v + (grad * grad - v) * (1 - k["beta2"])
    slots = (m, v) if vhat is None else (m, v, np.maximum(vhat, v))
    step = grad * (1 - k["beta1"]) + k["beta1"] * m if op.attr("use_nesterov") else m
    return var - step * rate / (np.sqrt(slots[-1]) + k["epsilon"]), *slots


@optimizer("AdaMax")
def adamax(_: Op, var: Array, m: Array, v: Array, grad: Array, **k: Array) -> New:
    m, v = m + (grad - m) * (1 - k["beta1"]), np.maximum(k["beta2"] * v, np.abs(grad))
    return var - k["lr"] / (1 - k["beta1_power"]) * (m / (v + k["epsilon"])), m, v


@optimizer("RMSProp", "CenteredRMSProp")
def rms_prop(
    _: Op, var: Array, ms: Array, mom: Array, grad: Array, mg: Array | None = None, **k: Array
) -> New:
    ms = ms + (grad * grad - ms) * (1 - k["rho"])
    means = () if mg is None else (mg + (grad - mg) * (1 - k["rho"]),)
    spread = ms - np.square(means[0]) if means else ms
    mom = mom * k["momentum"] + grad * k["lr"] / np.sqrt(spread + k["epsilon"])
    return var - mom, *means, ms, mom


@optimizer("Ftrl", "FtrlV2")
def ftrl(
    op: Op,
    var: Array,
    accum: Array,
    linear: Array,
    grad: Array,
    lr: Array,
    l2_shrinkage: Any = 0,
    **k: Array,
) -> New:
    scale = lr if op.attr("multiply_linear_by_lr") else 1
    grown = accum + grad * grad
    before, after = accum ** -k["lr_power"], grown ** -k["lr_power"]
    linear = linear + (grad + 2 * l2_shrinkage * var - (after - before) / lr * var) * scale
    excess = np.clip(linear, -k["l1"] * scale, k["l1"] * scale) - linear
    return np.where(excess == 0, 0, excess / ((after / lr + 2 * k["l2"]) * scale)), grown, linear
