"""Graphs that are written with collective ops."""

import tensorflow as tf

raw = tf.raw_ops


def on_each(function, count=2):
    results = []
    for i in range(count):
        with tf.device(f"/device:CPU:{i}"):
            results.append(function(i))
    return results


def keys(instance=1, size=2, group=1):
    return {"group_size": size, "group_key": group, "instance_key": instance}


def all_reduce(x, instance=1, size=2, group=1, merge="Add", final="Id", tokens=(), **attrs):
    return raw.CollectiveReduceV2(
        input=x,
        ordering_token=tokens,
        merge_op=merge,
        final_op=final,
        **keys(instance, size, group),
        **attrs,
    )


def first_all_reduce(x, instance=1, size=2, merge="Add", final="Id"):
    return raw.CollectiveReduce(
        input=x, merge_op=merge, final_op=final, subdiv_offsets=[0], **keys(instance, size)
    )
