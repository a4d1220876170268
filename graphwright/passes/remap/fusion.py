"""Merges a layer with its bias and its activation."""

from __future__ import annotations

from typing import Any

from graphwright.ir import Node, Op, Tensor, Value, dtypes, shapes
from graphwright.ops import signatures
from graphwright.ops.tables import releases
from graphwright.passes.arithmetic import activations, layers
from graphwright.passes.arithmetic.composites import gelu, norms
from graphwright.passes.remap import kernels, placement
from graphwright.rewrite import (
    EXACT,
    ROUNDING,
    Builder,
    Feature,
    Replacement,
    constant,
    edits,
    rule,
)
from graphwright.support import limits

_BIASED = f"BiasAdd(once({layers.FORWARD}(_, _)), _)"
_NORM_TYPES = {"gpu": (dtypes.FLOAT32, dtypes.FLOAT16), "onednn": (dtypes.FLOAT32,)}


@rule(
    f"maybe(activation := _(once(maybe(Add(x := once({_BIASED}), residual)))))",
    ROUNDING,
    needs=Feature.FUSED_KERNELS,
)
def fuse_layer(
    b: Builder, activation: Value | None, x: Value, residual: Value | None
) -> Replacement:
    """A layer, its bias, and a residual Add or an activation become one fused kernel."""
    steps = (activation.node.op.name,) if activation else ()
    if residual is None:
        return _fused_layer(b, x, steps)
    is_alike = shapes.same(residual.type.shape, x.type.shape)
    if not is_alike:
        return b.decline("what is added after the bias is not known to have the layer's shape")
    return _fused_layer(b, x, ("Add", *steps), residual)


@fuse_layer.also(f"Mul(x := {_BIASED}, once(Sigmoid(x)))")
def fuse_swish(b: Builder, x: Value) -> Replacement:
    """The same for swish."""
    return _fused_layer(b, x, ("_MklSwish",)) if activations.only_feeds(x, b.root) else None


@fuse_layer.also(gelu.pattern(_BIASED))
def fuse_gelu(b: Builder, x: Value, **numbers: Any) -> Replacement:
    """The same for GELU. The kernels lose its negative tail, as the forms without Erfc do."""
    found = gelu.recognize(b, x, **numbers)
    if found is None:
        return None
    if not found.op.is_standard or found.op.keeps_tail:
        return b.decline("the kernels' GELU has other numbers, or loses its negative tail")
    return _fused_layer(b, x, ("GeluApproximate" if found.op.cubic else "GeluExact",))


@rule(norms.PATTERN, ROUNDING, needs=Feature.ONEDNN)
def fuse_layer_norm(b: Builder, **captures: Any) -> Replacement:
    """A layer norm becomes oneDNN's kernel."""
    found = norms.recognize(b, **captures)
    if found is None or not (norms.suits_kernel(b, found) and _may_merge(b)):
        return None
    return b.build("_MklLayerNorm", *found.operands, epsilon=found.op.epsilon)


@rule("BiasAdd(product := MatMul(*_), const(bias))", EXACT, needs=Feature.CPU_KERNELS)
def keep_bias_apart(b: Builder, product: Value, bias: Tensor) -> Replacement:
    """A MatMul whose weights go into a checkpoint subtracts its negated bias.

    TensorFlow would fuse an addition, and the plain kernel is the faster one for such weights.
    """
    if not kernels.engine(b.context, b.root) or not layers.is_faster_alone(b.context, product.node):
        return None
    return b.Sub(product, b.const(-bias.array))


@rule("Conv2D(_, const(filters))", ROUNDING, needs=Feature.CPU_KERNELS)
def fuse_stored_filter(b: Builder, filters: Tensor) -> Replacement:
    """A Conv2D whose filter goes into a checkpoint becomes a fused one, with a bias of zero.

    Only a fused one can state that its filter is constant, without which oneDNN is far slower.
    """
    layer = b.root
    if filters.stored_bytes < limits.SMALLEST_STORED_BYTES or not layers.stores_weights(b.context):
        return None
    if () not in kernels.accepted(b.context, layer) or not _may_merge(b, layer):
        return None
    bias = b.const(Tensor.full(filters.shape[-1:], -0.0, filters.dtype))
    return b.apply(_layer_op(b, layer, (), 0), *layer.inputs, bias)


@rule(
    "Relu(x := once(FusedBatchNorm(*operands, is_training=False)))",
    ROUNDING,
    needs=Feature.FUSED_KERNELS,
)
def fuse_batch_norm(b: Builder, x: Value, operands: list[Value]) -> Replacement:
    """An inference batch norm and its Relu become one kernel, on a GPU or with oneDNN."""
    norm = x.node
    if x.dtype not in _NORM_TYPES.get(kernels.engine(b.context, norm) or "", ()):
        return None
    is_read_whole = b.root.role or any(value.users for value in norm.outputs[1:])
    if is_read_whole or len(norm.op.attr("data_format")) != 4 or not _may_merge(b, norm):
        return None
    op = _fused(b, "_FusedBatchNormEx", norm, activation_mode="Relu", U=dtypes.FLOAT32)
    return b.apply(op, *operands).node.outputs


def _may_merge(b: Builder, *inner: Node) -> bool:
    """Whether these nodes may become part of the root, and that runs on the target."""
    root, context = b.root, b.context
    if any(n.device != root.device or (n.control_successors and n is not root) for n in inner):
        return bool(b.decline("its nodes are on different devices, or a control edge leaves one"))
    if root in placement.bound_by_colocation(context) or not kernels.engine(context, root):
        return bool(b.decline("XLA compiles it, or it may run on another device than the target"))
    return True


def _fused_layer(b: Builder, biased: Value, steps: tuple[str, ...], *others: Value) -> Replacement:
    (product, bias), workspace = biased.node.inputs, b.context.workspace
    layer = product.node
    if not _may_merge(b, layer, biased.node):
        return None
    if steps not in kernels.accepted(b.context, layer):
        lacking = f"no fused {layer.op.name} has {' and '.join(steps) or 'nothing'} after its bias"
        return b.decline(kernels.obstacle(b.context, layer) or lacking)
    if biased.node.op.attr("data_format") != layers.bias_format(layer):
        return b.decline("the bias does not go along the layer's channels")
    if constant(bias) and layers.is_faster_alone(b.context, layer):
        return b.decline(layers.FASTER_ALONE)
    op, plainest = _layer_op(b, layer, steps, len(others)), _layer_op(b, layer, (), 0)
    own, least = (releases.first_version(x, b.context.target.likely_device) for x in (op, plainest))
    # Fusing an activation saves too little to ask for a newer TensorFlow than the input's.
    if own > max(least, workspace.module.producer) and not b.context.target.has(Feature.ONEDNN):
        return b.decline("the kernel needs a newer TensorFlow than the one that wrote the model")
    return b.apply(op, *layer.inputs, bias, *others)


def _layer_op(b: Builder, layer: Node, steps: tuple[str, ...], addends: int) -> Op:
    name = f"_Fused{layer.op.name}"
    attrs = {"fused_ops": ("BiasAdd", *steps), "num_args": 1 + addends, "epsilon": 0.0}
    if name == "_FusedConv2D":
        attrs["TArgs"] = (layer.outputs[0].dtype,) * (1 + addends)
    if steps == ("LeakyRelu",):
        attrs["leakyrelu_alpha"] = b.attr("alpha")
    return _fused(b, name, layer, **attrs)


def _fused(b: Builder, name: str, first: Node, **attrs: Any) -> Op:
    signature = signatures.signature(name)
    assert signature is not None
    own = {key: value for key, value in first.op.attrs.items() if key in signature.attr_kinds}
    return b.context.workspace.ops.get(name, edits.inherited_attrs(b.root.op) | own | attrs)
