"""Reaches running `tf.distribute.Server`s. None is started here: they listen on every address."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent import futures
from typing import Any

import tensorflow as tf

from graphwright.analysis.devices import device_rank
from graphwright.executors.setup import Device, Hosts
from graphwright.support.errors import PeerError, RunError

_RETRY_SECONDS = 0.1
_WATCH_SECONDS = 1
_abandoned: list[Any] = []
"""Sessions that lost a task. Closing or collecting one would wait for it."""


def _target(cluster: Mapping[str, Sequence[str]]) -> str:
    """Give the address of the first task of the first job, which drives each run."""
    return f"grpc://{cluster[min(cluster)][0]}"


def devices(cluster: Mapping[str, Sequence[str]], timeout: float) -> list[Device]:
    """List the devices, numbered through all tasks. Each one's description is its full name."""
    deadline = time.monotonic() + timeout
    for address in _addresses(cluster):
        _wait_for(address, deadline)
    config = tf.compat.v1.ConfigProto(operation_timeout_in_ms=int(timeout * 1000))
    try:
        with tf.compat.v1.Session(_target(cluster), tf.Graph(), config) as session:
            listed = sorted(session.list_devices(), key=lambda device: device_rank(device.name))
    except tf.errors.OpError as error:
        raise RunError(f"the cluster does not answer: {error.message}") from None
    return [
        Device(kind, number, device.name, device.memory_limit_bytes)
        for kind in ("cpu", "gpu")
        for number, device in enumerate(d for d in listed if d.device_type == kind.upper())
    ]


class WatchedSession:
    """A session that polls the tasks while it runs, as a step hangs if one of them is gone."""

    def __init__(self, hosts: Hosts, config: Any) -> None:
        assert hosts.cluster is not None
        self._session = tf.compat.v1.Session(_target(hosts.cluster), config=config)
        self._addresses, self._timeout = _addresses(hosts.cluster), hosts.timeout

    def run(self, *arguments: Any, **options: Any) -> Any:
        """Run a step, or raise `PeerError` if a task stops answering."""
        return self._watched(functools.partial(self._session.run, *arguments, **options))

    def close(self) -> None:
        """Close the session, unless it has lost a task."""
        if self._session not in _abandoned:
            with contextlib.suppress(PeerError, tf.errors.OpError):
                self._watched(self._session.close)

    def _watched(self, work: Callable[[], Any]) -> Any:
        result: futures.Future[Any] = futures.Future()

        def run() -> None:
            try:
                result.set_result(work())
            except BaseException as error:
                result.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        while not futures.wait([result], _WATCH_SECONDS).done:
            for address in self._addresses:
                if error := _silence(address, self._timeout):
                    _abandoned.append(self._session)
                    raise PeerError(f"a task has stopped or fallen silent, at {address}: {error}")
        return result.result()


def _addresses(cluster: Mapping[str, Sequence[str]]) -> list[str]:
    return [address for tasks in cluster.values() for address in tasks]


def _silence(address: str, seconds: float) -> OSError | None:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), seconds).close()
    except OSError as error:
        return error
    return None


def _wait_for(address: str, deadline: float) -> None:
    """TensorFlow would wait for a missing task without end."""
    while error := _silence(address, max(deadline - time.monotonic(), _RETRY_SECONDS)):
        if time.monotonic() > deadline:
            raise RunError(f"no task of the cluster answers at {address}: {error}")
        time.sleep(_RETRY_SECONDS)
