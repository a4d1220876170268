"""Motifs with state, control flow, calls and gradients. Their bodies are motifs in turn."""

import numpy as np
import tensorflow as tf

from tests.differential.sketch import (
    KINKED,
    SMOOTH,
    WIDE_FLOATS,
    WIDE_INTS,
    Term,
    motif,
    outermost,
    v1,
)

VARIABLE_TYPES = (*WIDE_FLOATS, *WIDE_INTS)


def add_variable(g, dtype):
    """A resource or a reference variable. Its updates are all of its own shape."""
    shape = g.pick((), (), (1,), (2,))
    if g.chance(0.6):
        name = f"variable{len(g.initializers)}"
        handle = tf.raw_ops.VarHandleOp(dtype=dtype, shape=shape, shared_name=name)
        start = tf.raw_ops.AssignVariableOp(resource=handle, value=g.constant(dtype, shape))
    else:
        handle = tf.raw_ops.VariableV2(dtype=dtype, shape=shape)
        start = tf.raw_ops.Assign(ref=handle, value=g.constant(dtype, shape)).op
    g.scope.variables.append((handle, dtype, shape))
    g.initializers.append(start)


def read(handle, dtype):
    if handle.dtype == tf.resource:
        return tf.raw_ops.ReadVariableOp(resource=handle, dtype=dtype)
    return tf.multiply(handle, tf.constant(1, dtype))  # Identity would share the buffer.


def _variables(g, x):
    return [
        (handle, dtype, shape)
        for handle, dtype, shape in g.scope.variables
        if dtype == x.dtype and (handle.dtype == tf.resource or g.depth == 0)
    ]


@motif(VARIABLE_TYPES, KINKED, when=_variables, weight=8)
def variable_read(g, x):
    handle, dtype, shape = g.pick(*_variables(g, x))
    with g.after_pending():
        value = read(handle, dtype)
    g.scope.pending = [value.op]
    return Term(value, shape) if g.chance(0.4) else x.tensor + tf.reduce_sum(value)


@motif(VARIABLE_TYPES, KINKED, when=_variables, weight=8)
def variable_update(g, x):
    handle, dtype, shape = g.pick(*_variables(g, x))
    value = g.constant(dtype, shape)
    if g.chance(0.6):
        value += g.tamed(tf.reduce_sum(x.tensor))
    name = g.pick("Assign", "AssignAdd", "AssignSub")
    with g.after_pending():
        if handle.dtype == tf.resource:
            update = getattr(tf.raw_ops, f"{name}VariableOp")(resource=handle, value=value)
        else:
            update = getattr(tf.raw_ops, name)(ref=handle, value=value).op
    g.scope.pending = [update]
    if g.chance(0.4):
        # The order now hangs on a node that a rule would like to remove.
        with g.after_pending():
            link = g.pick(tf.no_op, lambda: tf.constant(1), lambda: tf.identity(x.tensor))()
        if isinstance(link, tf.Tensor):
            # tf.zeros_like gives a constant that waits for nothing. Whether the update then runs is
            # up to the engine, so the graphs that compare two engines do without.
            zeros = tf.zeros_like if g.exact else lambda y: tf.raw_ops.ZerosLike(x=y)
            link = g.pick(tf.identity, zeros, lambda y: tf.raw_ops.Rank(input=y))(link).op
        g.scope.pending = [link]
    return x


def _ordered(g, tensor):
    if not g.scope.pending:
        return tensor
    with g.after_pending():
        return tf.identity(tensor)


def _body(g, x, stateful, *others):
    with g.nested(x, *others, stateful=stateful):
        return _ordered(g, g.chain(x))


def _finished(g, result, stateful):
    if stateful:
        result = tf.identity(result)
        g.scope.pending = [result.op]
    return result


def _small_number(g, x, most):
    """A constant, a feed, or something that only folding or inference can tell."""
    constant = tf.constant(g.random.randint(0, most))
    return g.pick(
        lambda: constant,
        lambda: constant * 1,
        lambda: g.placeholder(tf.int32, (), lambda _: np.int32(g.random.randint(0, most))),
        lambda: g.placeholder(tf.int32, (), lambda _: np.int32(g.random.randint(0, most))),
        lambda: tf.minimum(tf.raw_ops.Size(input=x.tensor), most),
    )()


def _may_nest(g, x):
    return g.depth < 3 and len(g.feeds) < 25 and len(g.graph.get_operations()) < 250


def _is_stateful(g):
    return bool(g.scope.variables) and g.chance(0.6)


@motif(when=_may_nest, weight=4)
def conditional(g, x):
    stateful = _is_stateful(g)
    truths = [t.tensor for t in g.scope.terms if (t.dtype, t.dims) == (tf.bool, ())]
    predicate = g.pick(tf.constant(g.chance(0.5)), *[_small_number(g, x, 1) > 0] * 2, *truths)
    g.scope.terms.append(Term(predicate, ()))
    predicate = _ordered(g, predicate) if stateful else predicate

    def branch():
        return _body(g, x, stateful), g.constant(tf.int32, ())

    if g.scope.roughest > SMOOTH and g.chance(0.2):
        index = tf.cast(predicate, tf.int32) + _small_number(g, x, 3) - 1
        result, tag = tf.switch_case(index, [branch] * 3)
    else:
        result, tag = v1.cond(predicate, branch, branch)
    g.scope.terms.append(Term(tag, ()))
    return _finished(g, result, stateful)


@motif(when=_may_nest, weight=4)
def loop(g, x):
    stateful, trips, other = _is_stateful(g), _small_number(g, x, 2), g.twin(x)
    # Iterations take turns at the variables by way of either the counter or the carried value.
    by_counter = g.chance(0.5)

    def body(count, carried, spare):
        with g.nested(x.holding(carried), x.holding(spare), Term(count, ()), stateful=stateful):
            if stateful and not by_counter:
                g.scope.pending = [carried.op]
            invariant = g.chain(x, 1)
            g.scope.terms.append(x.holding(invariant))
            result = g.chain(x.holding(carried), 2)
            if x.dtype != tf.bool and g.chance(0.6):
                result = g.tamed(result + invariant)
            if by_counter:
                count = _ordered(g, count)
            else:
                result = _ordered(g, result)
            return count + 1, result, g.pick(spare, spare, carried, invariant)

    start = _ordered(g, tf.constant(0)) if stateful else tf.constant(0)
    shape = tf.TensorShape(None)
    count, *results = v1.while_loop(
        lambda count, *_: count < trips,
        lambda *state: tuple(map(_shaped_like, body(*state), state)),
        (start, x.tensor, other),
        shape_invariants=(tf.TensorShape([]), shape, shape) if g.chance(0.2) else None,
        parallel_iterations=g.pick(1, 10),
    )
    _finished(g, count if by_counter else results[0], stateful)
    g.scope.terms.append(Term(count, ()))
    return g.pick(results[0], *results)


def _shaped_like(tensor, model):
    """Loop bodies keep shapes, even where TensorFlow cannot tell."""
    if not tensor.shape.is_subtype_of(model.shape):
        tensor = tf.identity(tensor)
        tensor.set_shape(model.shape)
    return tensor


@motif(when=_may_nest, weight=4)
def call(g, x):
    stateful = _is_stateful(g)

    def body(first, second):
        return _body(g, x.holding(first), stateful, x.holding(second)), second

    spec = tf.TensorSpec(g.pick(None, [None if type(d) is str else d for d in x.dims]), x.dtype)
    attributes = {"_noinline": True} if g.chance(0.3) else None
    function = tf.function(body, [spec, spec], autograph=False, experimental_attributes=attributes)
    result = x.tensor
    for _ in range(g.pick(1, 1, 2)):
        second = g.twin(x)
        with tf.control_dependencies(g.scope.pending if stateful else []):
            result, echo = function(result, second)
        result = _finished(g, result, stateful)
    g.scope.terms.append(x.holding(echo))
    return result


@motif(WIDE_FLOATS, when=outermost, weight=4)
def gradient(g, x):
    dims = g.pick(x.dims, g.broadcastable(x.dims))
    source = tf.identity(g.twin(Term(x.tensor, dims)))
    with g.nested(roughest=SMOOTH):
        y = g.chain(x.holding(g.either_way(g.pick(tf.add, tf.multiply), x.tensor, source)))
    (slope,) = tf.gradients(y, source, g.twin(x))
    return y if slope is None or g.chance(0.1) else Term(tf.convert_to_tensor(slope), dims)


@motif(when=outermost, weight=2)
def fed_inner_node(g, x):
    """What the graph computes here says nothing of what its readers get."""
    if str not in map(type, x.dims) and g.chance(0.5):
        fed = tf.constant(np.ones(x.dims, x.dtype.as_numpy_dtype))
    else:
        fed = g.pick(tf.identity, lambda y: tf.raw_ops.ZerosLike(x=y))(x.tensor)
    g.feeds[fed.name] = g.values(x.dtype, x.dims)
    return g.step(x.holding(fed))


@motif(when=outermost)
def default_value(g, x):
    shape = g.pick(None, [None] * x.rank)
    tensor = v1.placeholder_with_default(g.twin(x), shape)
    if g.chance(0.5):
        g.feeds[tensor.name] = g.values(x.dtype, x.dims)
    return tensor


@motif(VARIABLE_TYPES, KINKED, when=outermost, weight=2)
def bare_switch(g, x):
    """Switch and Merge without the Identity nodes and pivots that cond puts round them."""
    predicate = g.pick(tf.constant(g.chance(0.5)), _small_number(g, x, 1) > 0)

    def arm(port):
        live = tf.raw_ops.Switch(data=x.tensor, pred=predicate)[port]
        with tf.control_dependencies([tf.identity(live)]):
            gated = g.pick(g.twin(x), tf.identity_n([x.tensor, x.tensor])[1])
            gated = tf.identity(gated)
        return g.pick(
            lambda: live,
            lambda: gated,
            lambda: gated * g.literal(x, 0, 1),
            lambda: tf.raw_ops.ZerosLike(x=live),
            lambda: tf.reshape(x.tensor, tf.raw_ops.Shape(input=live)),
            lambda: tf.where(g.chance(0.5), live, x.tensor),
            lambda: tf.stack([live, x.tensor])[1],
            lambda: tf.identity_n([live, x.tensor])[1],
        )()

    merged, index = tf.raw_ops.Merge(inputs=[arm(port) for port in g.permutation(2)])
    g.scope.terms.append(Term(index, ()))
    return merged


@motif(WIDE_FLOATS, KINKED, when=lambda g, x: x.rank and type(x.dims[0]) is int and x.dims[0])
def scan(g, x):
    """A loop over TensorArrays or tensor lists."""
    factor = g.constant(x.dtype, ())
    rows = tf.ensure_shape(x.tensor, [None if type(d) is str else d for d in x.dims])
    return tf.scan(lambda total, row: total * tf.tanh(factor) + row, rows)


@motif(VARIABLE_TYPES, KINKED, when=outermost, weight=0.5)
def resized_variable(g, x):
    """TensorFlow lets an assignment change the shape."""
    name = f"variable{len(g.graph.get_operations())}"
    handle = tf.raw_ops.VarHandleOp(dtype=x.dtype, shape=None, shared_name=name)
    with tf.control_dependencies([tf.raw_ops.AssignVariableOp(resource=handle, value=x.tensor)]):
        return read(handle, x.dtype)


@motif()
def identities(g, x):
    return g.pick(*tf.identity_n([x.tensor, g.twin(x)]))
