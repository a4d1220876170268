"""Each collective op, on our executors. TensorFlow is the reference where it can run the op."""

import numpy as np
import pytest
import tensorflow as tf

import graphwright
from tests.support.collectives import all_reduce, first_all_reduce, keys, on_each, raw
from tests.support.executors import assert_agree
from tests.support.graphs import feed, noise
from tests.support.networks import built
from tests.support.replicas import steps

X = noise(0, 4, 8, 2)
FOUR = keys(size=4)


def in_subgroups(x, i):
    size, key = raw.CollectiveAssignGroupV2(
        group_assignment=[[0, 2], [1, 3]], device_index=i, base_key=5
    )
    return all_reduce(x, size=size, group=key)


def with_token(x, _):
    token = raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name="token")
    return all_reduce(x, size=4, tokens=[token], communication_hint="ring", timeout_seconds=30)


IN_TENSORFLOW = {
    **{
        f"{merge}_{final}": lambda x, _, m=merge, f=final: all_reduce(x, size=4, merge=m, final=f)
        for merge in ("Add", "Mul", "Min", "Max")
        for final in ("Id", "Div")
    },
    "first_reduce": lambda x, _: first_all_reduce(x, size=4, final="Div"),
    "integer_mean": lambda x, _: all_reduce(tf.cast(x * 50, tf.int64), size=4, final="Div"),
    "scalar": lambda x, _: all_reduce(x[0, 0], size=4),
    "chained": lambda x, i: all_reduce(all_reduce(x, size=4) * i, 2, size=4),
    "first_gather": lambda x, _: raw.CollectiveGather(input=x, shape=[32, 2], **FOUR),
    "gather": lambda x, _: raw.CollectiveGatherV2(input=x, ordering_token=[], **FOUR),
    "first_broadcast": lambda x, i: (
        raw.CollectiveBcastSend(input=x, shape=[8, 2], **FOUR)
        if i == 2
        else raw.CollectiveBcastRecv(T=x.dtype, shape=[8, 2], **FOUR)
    ),
    "broadcast": lambda x, i: (
        raw.CollectiveBcastSendV2(input=x, **FOUR)
        if i == 1
        else raw.CollectiveBcastRecvV2(T=x.dtype, shape=[8, 2], **FOUR)
    ),
    "subgroups": in_subgroups,
    "token": with_token,
}


def third(op, assignment=(), **attrs):
    def replica(x, i):
        handle = raw.CollectiveInitializeCommunicator(group_key=1, rank=3 - i, group_size=4)
        return op(input=x, communicator=handle, group_assignment=np.int32(assignment), **attrs)

    return replica


SHUFFLED = X.reshape(4, 4, 2, 2).swapaxes(0, 1).reshape(X.shape)
BY_DEFINITION = {
    "reduce_scatter": (
        lambda x, _: raw.CollectiveReduceScatterV2(
            input=x, ordering_token=[], merge_op="Add", final_op="Div", **FOUR
        ),
        X.mean(0).reshape(4, 2, 2),
    ),
    "max_scatter": (
        lambda x, _: raw.CollectiveReduceScatterV2(
            input=x, ordering_token=[], merge_op="Max", final_op="Id", **FOUR
        ),
        X.max(0).reshape(4, 2, 2),
    ),
    "all_to_all": (
        lambda x, _: raw.CollectiveAllToAllV2(input=x, ordering_token=[], **FOUR),
        SHUFFLED,
    ),
    "third_reduce": (third(raw.CollectiveReduceV3, reduction="Max"), [X.max(0)] * 4),
    "third_in_groups": (
        third(raw.CollectiveReduceV3, [[0, 1], [2, 3]], reduction="Add"),
        X.reshape(2, 2, 8, 2).sum(1).repeat(2, 0),
    ),
    "third_all_to_all": (
        third(raw.CollectiveAllToAllV3),
        X[::-1].reshape(4, 4, 2, 2).swapaxes(0, 1).reshape(X.shape)[::-1],
    ),
}


def on_four(replica):
    def build():
        x = feed("x", X)
        return on_each(lambda i: replica(x[i], i), 4)

    return built(build)


def on_absent_devices(network):
    """All members then run on one device."""
    moved = type(network.graph_def)()
    moved.CopyFrom(network.graph_def)
    for node in moved.node:
        node.device = node.device.replace("CPU", "GPU")
    return moved


@pytest.mark.parametrize("executor", ["numpy", "xla"])
@pytest.mark.parametrize("name", IN_TENSORFLOW)
def test_it_agrees_with_tensorflow(name, executor):
    network = on_four(IN_TENSORFLOW[name])
    want = steps("stock", network.graph_def, network)
    for graph_def in network.graph_def, on_absent_devices(network):
        assert_agree(steps(executor, graph_def, network), want)


@pytest.mark.parametrize("executor", ["numpy", "xla"])
@pytest.mark.parametrize("name", BY_DEFINITION)
def test_what_a_tensorflow_session_cannot_run(name, executor):
    replica, want = BY_DEFINITION[name]
    network = on_four(replica)
    for graph_def in network.graph_def, on_absent_devices(network):
        assert_agree(steps(executor, graph_def, network, 1), list(want))
    with pytest.raises(graphwright.InputError, match="use the numpy or xla executor"):
        steps("tensorflow", network.graph_def, network)


def test_xla_runs_each_replica_on_its_own_device():
    network, placed = on_four(IN_TENSORFLOW["Add_Id"]), {}
    with graphwright.Runtime("xla", log_placement=placed.__setitem__).load(
        network.graph_def
    ) as session:
        session.run(network.feeds, network.fetches)
    assert {placed[name] for name in placed if "Reduce" in name and "/" not in name} == {
        f"cpu:{i}" for i in range(4)
    }


def test_members_in_calls_and_loops_rendezvous_on_numpy():
    @tf.function
    def replica(x):
        return tf.while_loop(
            lambda i, _: i < 3, lambda i, y: (i + 1, all_reduce(y * x, 1 + i)), (0, x)
        )[1]

    network = built(lambda: on_each(lambda i: replica(tf.constant(X[i]))))
    want = X[0] * X[0] + X[1] * X[1]
    assert_agree(steps("numpy", network.graph_def, network, 1), [want * (X[0] + X[1]) ** 2] * 2)
    with pytest.raises(graphwright.InputError, match="cannot find all members"):
        steps("xla", network.graph_def, network)


@pytest.mark.parametrize("executor", ["numpy", "xla", "tensorflow"])
def test_fetching_one_member_fails_at_once(executor):
    network = on_four(IN_TENSORFLOW["Add_Id"])
    with pytest.raises(graphwright.GraphwrightError, match=r"has 1 of (its|the) 4 members"):
        steps(executor, network.graph_def, network._replace(fetches=network.fetches[:1]))
