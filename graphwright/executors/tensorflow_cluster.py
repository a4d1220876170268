"""Reaches running `tf.distribute.Server`s. None is started here: they listen on every address."""

from __future__ import annotations

import socket
import time
from collections.abc import Mapping, Sequence

import tensorflow as tf

from graphwright.analysis.collectives import device_rank
from graphwright.errors import RunError
from graphwright.executors.interface import Device

_RETRY_SECONDS = 0.1


def target(cluster: Mapping[str, Sequence[str]]) -> str:
    """The first task of the first job drives each run."""
    return f"grpc://{cluster[min(cluster)][0]}"


def devices(cluster: Mapping[str, Sequence[str]], timeout: float) -> list[Device]:
    """Numbered through all tasks. Each one's description is its full name."""
    deadline = time.monotonic() + timeout
    for address in (address for tasks in cluster.values() for address in tasks):
        _wait_for(address, deadline)
    config = tf.compat.v1.ConfigProto(operation_timeout_in_ms=int(timeout * 1000))
    try:
        with tf.compat.v1.Session(target(cluster), tf.Graph(), config) as session:
            listed = sorted(session.list_devices(), key=lambda device: device_rank(device.name))
    except tf.errors.OpError as error:
        raise RunError(f"the cluster does not answer: {error.message}") from None
    return [
        Device(kind, number, device.name, device.memory_limit_bytes)
        for kind in ("cpu", "gpu")
        for number, device in enumerate(d for d in listed if d.device_type == kind.upper())
    ]


def _wait_for(address: str, deadline: float) -> None:
    """TensorFlow would wait for a missing task without end."""
    host, _, port = address.rpartition(":")
    while True:
        try:
            seconds = max(deadline - time.monotonic(), _RETRY_SECONDS)
            socket.create_connection((host.strip("[]"), int(port)), seconds).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise RunError(f"no task of the cluster answers at {address}: {error}") from None
            time.sleep(_RETRY_SECONDS)
