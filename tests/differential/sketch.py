"""A random graph under construction, and the registry of the motifs that it is made of."""

import contextlib
import enum
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1

WIDE_FLOATS = (tf.float32, tf.float64)
FLOATS = (*WIDE_FLOATS, tf.float16, tf.bfloat16)
WIDE_INTS = (tf.int32, tf.int64)
INTS = (*WIDE_INTS, tf.int8, tf.int16, tf.uint8)
SIGNED = (*FLOATS, *WIDE_INTS)
REALS = (*FLOATS, *INTS)
NUMBERS = (*REALS, tf.complex64)
ALL = (*NUMBERS, tf.bool)

_EXTREMES = (np.nan, np.inf, -np.inf, -0.0, 0.0, -0.0, 1.0, -1.0, 6e4)


class Term(NamedTuple):
    tensor: tf.Tensor
    dims: tuple | None
    """Sizes, or the names of sizes that differ between runs. None: only fetch this."""

    @property
    def dtype(self):
        return self.tensor.dtype

    @property
    def rank(self):
        return len(self.dims)

    def holding(self, tensor):
        return Term(tensor, self.dims)


class Texture(enum.IntEnum):
    """How a motif passes on a rounding error in its floating-point operand."""

    SMOOTH = 0
    KINKED = 1
    """The value is continuous, but not the gradient, if there is one."""
    JUMPY = 2


SMOOTH, KINKED, JUMPY = Texture


class Motif(NamedTuple):
    build: Callable
    dtypes: tuple
    texture: Texture
    when: Callable
    weight: float


MOTIFS = {}


def motif(dtypes=ALL, texture=SMOOTH, when=lambda g, x: True, weight=1):
    """`build(sketch, x)` returns a Term, or just a tensor if it has the shape of x."""

    def register(build):
        MOTIFS[build.__name__] = Motif(build, dtypes, texture, when, weight)
        return build

    return register


def ranked(g, x):
    return x.rank > 0


def outermost(g, x):
    return g.depth == 0


@dataclass
class Scope:
    """The main graph, a branch, or the body of a loop or function."""

    terms: list
    variables: list
    pending: list
    """What the next use of a variable must wait for, so that no two of them race."""
    roughest: Texture


class Sketch:
    """If not `exact`, values stay small and no motif turns a rounding error into a large one."""

    def __init__(self, seed, exact):
        self.random = random.Random(seed)
        self.numbers = np.random.default_rng(seed)
        self.exact = exact
        self.graph = tf.Graph()
        self.scopes = [Scope([], [], [], JUMPY if exact else KINKED)]
        self.feeds = {}
        """For each fed tensor's name, a function from the named sizes to a value."""
        self.fetches = []
        self.initializers = []
        # Each graph favours a few motifs, so that these meet each other often.
        self.weights = {m: m.weight * self.pick(0.2, 0.2, 0.2, 1, 1, 6) for m in MOTIFS.values()}
        if self.chance(0.4):
            self.weights |= {m: 4 * m.weight for m in MOTIFS.values() if m.weight >= 4}

    @property
    def scope(self):
        return self.scopes[-1]

    @property
    def depth(self):
        return len(self.scopes) - 1

    def pick(self, *options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def axis(self, rank):
        return self.random.randrange(-rank, rank)

    def permutation(self, rank):
        return self.random.sample(range(rank), rank)

    def dims(self):
        return tuple(self.pick(1, 2, 3, 4, "n", "m") for _ in range(self.pick(0, 1, 2, 2, 3, 4)))

    def array(self, dtype, shape):
        draw, kind = self.numbers, dtype.as_numpy_dtype
        if dtype.is_bool:
            return np.asarray(draw.random(shape) < 0.5)
        if dtype.is_complex:
            parts = self.array(tf.float32, (*shape, 2))
            return parts.view(kind).reshape(shape)
        if dtype.is_integer:
            values, extremes = draw.integers(-4, 5, shape), (dtype.min, dtype.max, 0)
        else:
            values, extremes = draw.uniform(-1.5, 1.5, shape), _EXTREMES
        if self.exact and self.chance(0.5):
            values = np.where(draw.random(shape) < 0.4, draw.choice(extremes, shape), values)
        return np.asarray(values).astype(kind)

    def broadcastable(self, dims, static=False):
        """A shape that broadcasts to `dims`."""
        kept = dims[self.random.randint(0, len(dims)) :]
        return tuple(1 if self.chance(0.3) or (static and type(d) is str) else d for d in kept)

    def constant(self, dtype, shape):
        return tf.constant(self.array(dtype, shape), dtype)

    def literal(self, x, *values):
        """One of these values, in a shape that broadcasts to x. Sometimes one element is off."""
        array = np.full(self.broadcastable(x.dims, static=True), self.pick(*values))
        if array.size > 1 and self.chance(0.15):
            array.flat[-1] = 2
        return tf.constant(array.astype(x.dtype.as_numpy_dtype), x.dtype)

    def placeholder(self, dtype, declared, value):
        with self.graph.as_default(), self.graph.control_dependencies(None):
            tensor = v1.placeholder(dtype, declared)
        self.feeds[tensor.name] = value
        return tensor

    def values(self, dtype, dims):
        return lambda sizes: self.array(dtype, [sizes.get(d, d) for d in dims])

    def input(self, dtype, dims):
        declared = [None if type(d) is str or self.chance(0.1) else d for d in dims]
        declared = None if self.chance(0.12) else declared
        return Term(self.placeholder(dtype, declared, self.values(dtype, dims)), dims)

    def twin(self, x):
        """A tensor with the type and shape of x."""
        known = [t for t in self.scope.terms if (t.dtype, t.dims) == (x.dtype, x.dims)]
        if known and self.chance(0.6):
            return self.pick(*known).tensor
        if str not in map(type, x.dims) and self.chance(0.5):
            return self.constant(x.dtype, x.dims)
        return self.input(x.dtype, x.dims).tensor

    def operand(self, x):
        """A tensor that broadcasts to x."""
        if self.chance(0.35):
            return self.constant(x.dtype, self.broadcastable(x.dims, static=True))
        return self.twin(x if self.chance(0.5) else Term(x.tensor, self.broadcastable(x.dims)))

    def either_way(self, op, x, y):
        return op(x, y) if self.chance(0.5) else op(y, x)

    def inner(self, tensor):
        """Marks the inside of a pattern, which a rule may have to leave for someone else."""
        if self.depth == 0 and self.chance(0.15):
            self.fetches.append(tensor)
        elif self.chance(0.06):
            with tf.control_dependencies([*self.scope.pending, self.pick(*self.scope.terms)[0]]):
                return tf.identity(tensor)
        return tensor

    def after_pending(self):
        return tf.control_dependencies(self.scope.pending)

    @contextlib.contextmanager
    def nested(self, *terms, stateful=False, roughest=JUMPY):
        outer = self.scope
        variables = outer.variables if stateful else []
        self.scopes.append(
            Scope([*outer.terms, *terms], variables, [], min(roughest, outer.roughest))
        )
        yield
        self.scopes.pop()

    def step(self, x):
        """Apply one motif."""
        fitting = [
            m
            for m in self.weights
            if x.dtype in m.dtypes
            and (m.texture <= self.scope.roughest or x.dtype not in (*FLOATS, tf.complex64))
            and m.when(self, x)
        ]
        (chosen,) = self.random.choices(fitting, [self.weights[m] for m in fitting])
        waits = [self.pick(*self.scope.terms).tensor] if self.chance(0.08) else []
        if self.scope.pending and self.chance(0.15):
            waits += self.scope.pending
        device = tf.device("/device:CPU:0") if self.chance(0.05) else contextlib.nullcontext()
        with tf.name_scope(chosen.build.__name__), tf.control_dependencies(waits), device:
            result = chosen.build(self, x)
            result = result if isinstance(result, Term) else x.holding(result)
            result = result.holding(self.tamed(result.tensor))
        if result.dims is not None and result.rank <= 4:
            self.scope.terms.append(result)
        elif self.depth == 0:
            self.fetches.append(result.tensor)
        return result

    def tamed(self, tensor):
        """Sin would do as well, but makes its operand sensitive, and so keeps rules from it."""
        return tf.asinh(tensor) if tensor.dtype.is_floating and not self.exact else tensor

    def chain(self, x, most=3):
        """A tensor with the type and shape of x, some motifs later."""
        for _ in range(self.random.randint(0, most)):
            y = self.step(x)
            if (y.dtype, y.dims) == (x.dtype, x.dims):
                x = y
            elif y.dtype == x.dtype != tf.bool:
                x = x.holding(self.tamed(x.tensor + tf.reduce_sum(y.tensor)))
        return x.tensor
