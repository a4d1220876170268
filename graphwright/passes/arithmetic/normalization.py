"""The cheapest form of a normalization that is spelled out, such as a layer norm."""

from __future__ import annotations

from graphwright.ir import Tensor, Value, shapes
from graphwright.ops.families import Summation
from graphwright.ops.numeric import FULL_FLOAT
from graphwright.ops.shaping import Reshaping
from graphwright.ops.sources import Identity
from graphwright.rewrite import EXACT, ROUNDING, UNSAFE, Builder, Replacement, algebra, constant

_MEAN = "mean := Mean(x, own_axes, keep_dims=True)"
_MOST_TERMS, _LARGEST_BIAS = 12, 32


def _are_same(*axes: Value) -> bool:
    listed = {each.type.ints for each in axes}
    return len(listed) == 1 and bool(listed.pop())


@algebra(f"Mean(once(SquaredDifference(x, StopGradient({_MEAN}))), axes)", EXACT)
def variance_without_stop(
    b: Builder, x: Value, mean: Value, own_axes: Value, axes: Value
) -> Replacement:
    """A variance loses the StopGradient on its mean, as it has no gradient there to stop."""
    if not _are_same(axes, own_axes):
        return None
    return b.apply(b.root.op, b.SquaredDifference(x, mean), axes)


def _corrected_variance(center: str) -> str:
    """The pattern of `tf.nn.moments`, which subtracts the square of mean(x - mean(x))."""
    return f"""Sub(
        squares := once(Mean(once(Square(deviation := Sub(x, {center}))), axes, keep_dims=keeps)),
        once(Square(once(Mean(deviation, drift_axes, keep_dims=keeps)))))"""


@algebra(_corrected_variance(f"StopGradient({_MEAN})"), EXACT)
def corrected_variance_without_stop(
    b: Builder, squares: Value, deviation: Value, x: Value, mean: Value, keeps: bool, **axes: Value
) -> Replacement:
    """The same for `tf.nn.moments`, whose x - mean a normalization can then share."""
    if not _are_same(*axes.values()) or len(deviation.users) > 2:
        return None
    centered, op = b.Sub(x, mean), squares.node.op
    second, first = (b.apply(op, y, axes["axes"]) for y in (b.Square(centered), centered))
    return b.Sub(second, b.Square(first))


_VARIANCE = _corrected_variance(f"maybe(StopGradient({_MEAN}))")


@algebra(f"Rsqrt(once(Add(once(Maximum(once({_VARIANCE}), 0)), const(epsilon))))", UNSAFE)
def variance_without_drift(
    b: Builder,
    squares: Value,
    deviation: Value,
    x: Value,
    mean: Value,
    epsilon: Tensor,
    keeps: bool,
    **axes: Value,
) -> Replacement:
    """A variance drops the correction that `tf.nn.moments` makes for the rounding of its mean.

    That matters in a row of nearly equal values.
    """
    is_plain = deviation.dtype in FULL_FLOAT and epsilon.all(lambda e: e > 0)
    if not (is_plain and _are_same(*axes.values())):
        return None
    variance = b.apply(squares.node.op, b.SquaredDifference(x, mean), axes["axes"])
    return b.Rsqrt(b.AddV2(variance, b.const(epsilon)))


@algebra("Mul(centered := Sub(_, Mean(*_)), once(Mul(inverse := Rsqrt(_), const(gain))))", ROUNDING)
def gain_last(b: Builder, centered: Value, inverse: Value, gain: Tensor) -> Replacement:
    """A layer norm applies its gain last.

    This saves a tensor of products of the two, and lets a layer after it take the gain.
    """
    if not _is_per_row(inverse, gain):
        return None
    return b.Mul(b.Mul(centered, inverse), b.const(gain))


@algebra(
    "Add(once(Mul(x, factor := Mul(inverse := Rsqrt(_), const(gain)))),"
    " once(Sub(const(offset), once(Mul(mean := Mean(x, _), factor)))))",
    ROUNDING,
)
def center_first(
    b: Builder, x: Value, factor: Value, inverse: Value, gain: Tensor, offset: Tensor, mean: Value
) -> Replacement:
    """A layer norm that is spelled as a batch norm subtracts its mean first.

    `tf.nn.batch_normalization` suits a mean for each channel, and is dear with one per row.

    Its two products cancel where the mean is large, which gives other digits than this form does.
    """
    is_per_row = _is_per_row(inverse, gain) and shapes.same(mean.type.shape, inverse.type.shape)
    if not is_per_row or len(factor.users) != 2 or not _is_spread_out(b, x):
        return None
    return b.AddV2(b.Mul(b.Mul(b.Sub(x, mean), inverse), b.const(gain)), b.const(offset))


def _is_spread_out(b: Builder, x: Value) -> bool:
    """Whether its rows cannot be flat or far from zero: a trained layer's result is a term of it,
    and the others are activations or small biases that differ by channel."""
    origins, terms, sums = b.context.origins, list[Value](), [x]
    for value in sums:
        is_sum = isinstance(value.node.op, Summation | Reshaping | Identity)
        if is_sum and len(sums) < _MOST_TERMS and b.may_look_through(value.node):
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
    is_vector = gain.size > 1 and gain.shape[-1] == gain.size and gain.dtype in FULL_FLOAT
    return is_vector and shape is not None and shape[-1:] == (1,)
