"""Small pieces from which the tests of calls, branches, loops and ordering build their graphs."""

import numpy as np
import tensorflow as tf

from tests.support.graphs import feed, noise, v1

INIT = ["init"]


def only(*passes, **settings):
    return {"optimizers": list(passes), **settings}


def vector(name="x", seed=0):
    return feed(name, noise(seed, 3))


def flag(value, name="p"):
    return feed(name, value, np.bool_)


def variable(value=1.0, *, resource=True):
    """A variable "v", and the op "init" that sets it."""
    made = v1.Variable(value, name="v", use_resource=resource)
    tf.group(made.initializer, name="init")
    return made


def after(controls, value, name=None):
    with tf.control_dependencies(tf.nest.flatten(controls)):
        return tf.identity(value, name=name)


def mark(op, **attrs):
    for key, value in attrs.items():
        kind = "b" if isinstance(value, bool) else "s"
        op._set_attr(key, v1.AttrValue(**{kind: value}))


def not_inlined(function):
    return tf.function(function, autograph=False, experimental_attributes={"_noinline": True})


def traced(function, **options):
    return tf.function(function, autograph=False, **options)


def calls(result):
    return result.ops["PartitionedCall"] + result.ops["StatefulPartitionedCall"]


def controls(result, name):
    return sorted(text[1:] for text in result.nodes[name].input if text.startswith("^"))


def body_ops(result, node, attr="f"):
    """The ops of the function that a node holds."""
    return [n.op for n in result.functions[node.attr[attr].func.name].node_def]


def nodes_of(result, *ops):
    return [node for node in result.nodes.values() if node.op in ops]
