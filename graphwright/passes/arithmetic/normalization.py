"""The cheapest form of a normalization that is spelled out, such as a layer norm."""

from __future__ import annotations

from graphwright.ir import Tensor, Value, shapes
from graphwright.passes.arithmetic import layers
from graphwright.rewrite import EXACT, ROUNDING, UNSAFE, Builder, Replacement, algebra, constant

_ADDING = ("Add", "AddV2", "BiasAdd", "Reshape", "Identity")
_MOST_TERMS, _LARGEST_BIAS = 12, 32


def _mean_of(b: Builder, value: Value, x: Value, like: Value) -> Value | None:
    """The mean of x over the axes that `like` reduces, if the value is that, stopped or not."""
    if value.node.op.name == "StopGradient" and b.may_look_through(value.node):
        value = value.node.inputs[0]
    mean, axes = value.node, like.node.inputs[1].type.ints
    if mean.op.name != "Mean" or not b.may_look_through(mean) or not mean.op.attr("keep_dims"):
        return None
    return value if mean.inputs[0] is x and axes and mean.inputs[1].type.ints == axes else None


@algebra("Mean(once(SquaredDifference(x, stopped := StopGradient(_))), axes)", EXACT)
def variance_without_stop(b: Builder, x: Value, stopped: Value, axes: Value) -> Replacement:
    """A variance has no gradient with respect to its mean, so there is none to stop."""
    mean = _mean_of(b, stopped, x, b.root.outputs[0])
    return None if mean is None else b.apply(b.root.op, b.SquaredDifference(x, mean), axes)


@algebra(
    "Sub(squares := once(Mean(once(Square(deviation := Sub(x, stopped := StopGradient(_)))),"
    " axes)), once(Square(drift := once(Mean(deviation, _)))))",
    EXACT,
)
def corrected_variance_without_stop(
    b: Builder,
    squares: Value,
    deviation: Value,
    x: Value,
    stopped: Value,
    axes: Value,
    drift: Value,
) -> Replacement:
    """The same for `tf.nn.moments`, whose x - mean a normalization can then share."""
    mean = _mean_of(b, stopped, x, squares)
    if mean is None or not _reduce_alike(squares, drift) or len(deviation.users) > 2:
        return None
    centered = b.Sub(x, mean)
    second, first = (b.apply(squares.node.op, y, axes) for y in (b.Square(centered), centered))
    return b.Sub(second, b.Square(first))


def _reduce_alike(a: Value, b: Value) -> bool:
    is_same_op = a.node.op.equivalent is b.node.op.equivalent
    return is_same_op and a.node.inputs[1].type.ints == b.node.inputs[1].type.ints


@algebra(
    "Rsqrt(once((Add | AddV2)(once(Maximum(once(Sub(squares := once(Mean(Square(deviation), axes)),"
    " once(Square(drift := once(Mean(deviation, _)))))), const(floor))), const(epsilon))))",
    UNSAFE,
)
def variance_without_drift(
    b: Builder,
    squares: Value,
    deviation: Value,
    axes: Value,
    drift: Value,
    floor: Tensor,
    epsilon: Tensor,
) -> Replacement:
    """`tf.nn.moments` subtracts mean(x - mean(x)) squared: the mean's rounding error, which
    matters in a row of nearly equal values."""
    node = deviation.node
    if (
        node.op.name != "Sub"
        or not b.may_look_through(node)
        or deviation.dtype not in layers.FLOATS
    ):
        return None
    x, center = node.inputs
    mean = _mean_of(b, center, x, squares)
    if (
        mean is None
        or not _reduce_alike(squares, drift)
        or floor.shape
        or not floor.is_all(0)
        or not epsilon.all(lambda e: e > 0)
    ):
        return None
    variance = b.apply(squares.node.op, b.SquaredDifference(x, mean), axes)
    return b.Rsqrt(b.AddV2(variance, b.const(epsilon)))


@algebra("Mul(centered := Sub(_, Mean(*_)), once(Mul(inverse := Rsqrt(_), const(gain))))", ROUNDING)
def gain_last(b: Builder, centered: Value, inverse: Value, gain: Tensor) -> Replacement:
    """This saves a tensor of products of the two, and lets a layer after it take the gain."""
    if not _is_per_row(inverse, gain):
        return None
    return b.Mul(b.Mul(centered, inverse), b.const(gain))


@algebra(
    "(Add | AddV2)(once(Mul(x, factor := Mul(inverse := Rsqrt(_), const(gain)))),"
    " once(Sub(const(offset), once(Mul(mean := Mean(x, _), factor)))))",
    ROUNDING,
)
def center_first(
    b: Builder, x: Value, factor: Value, inverse: Value, gain: Tensor, offset: Tensor, mean: Value
) -> Replacement:
    """`tf.nn.batch_normalization` suits a mean for each channel, and is dear with one per row.

    Its two products cancel where the mean is large, which gives other digits than this form does.
    """
    if (
        not _is_per_row(inverse, gain)
        or len(factor.users) != 2
        or not shapes.same(mean.type.shape, inverse.type.shape)
        or not _is_spread_out(b, x)
    ):
        return None
    return b.AddV2(b.Mul(b.Mul(b.Sub(x, mean), inverse), b.const(gain)), b.const(offset))


def _is_spread_out(b: Builder, x: Value) -> bool:
    """Whether its rows cannot be flat or far from zero: a trained layer's result is a term of it,
    and the others are activations or small biases that differ by channel."""
    origins, terms, sums = b.context.origins, list[Value](), [x]
    for value in sums:
        is_sum = value.node.op.name in _ADDING and len(sums) < _MOST_TERMS
        if is_sum and b.may_look_through(value.node):
            sums += (operand for operand in value.node.inputs if operand.dtype.is_float)
        else:
            terms.append(value)
    biases = [constant(term) for term in terms if not origins.is_activation(term)]
    return any(origins.is_trained_layer(term.node) for term in terms) and all(
        bias is not None and _is_mild(bias) for bias in biases
    )


def _is_mild(bias: Tensor) -> bool:
    is_flat = bias.all(lambda v: v == v[0]) and not bias.is_all(0)
    return not is_flat and bias.all(lambda v: abs(v) <= _LARGEST_BIAS)


def _is_per_row(inverse: Value, gain: Tensor) -> bool:
    shape = inverse.type.shape
    is_vector = gain.size > 1 and gain.shape[-1] == gain.size and gain.dtype in layers.FLOATS
    return is_vector and shape is not None and shape[-1:] == (1,)
