"""Joins the processes of one run, through JAX's coordination service."""

from __future__ import annotations

import functools
import ipaddress
import math
from typing import Any

import jax
from jax.extend import backend

from graphwright.errors import InputError, RunError
from graphwright.executors.hosts import Hosts

_joined: list[Hosts] = []


def join(hosts: Hosts, cpu_devices: int) -> None:
    """Wait for all processes. JAX can do this once, and only before it has computed anything."""
    if hosts.coordinator is None:
        raise InputError("the xla executor takes a coordinator, not a cluster spec")
    if _joined:
        if _joined[0] != hosts:
            raise InputError(f"this process has joined {_joined[0].coordinator} already")
        return
    seconds = math.ceil(hosts.timeout)
    try:
        jax.config.update("jax_num_cpu_devices", cpu_devices)
    except RuntimeError:
        raise InputError("JAX has started already, so it cannot join other processes") from None
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    host = hosts.coordinator.rpartition(":")[0].strip("[]")
    if _is_loopback(host):
        backend.register_backend_factory(
            "cpu", functools.partial(_cpu_client, host), fail_quietly=False
        )
    try:
        jax.distributed.initialize(
            hosts.coordinator,
            hosts.num_processes,
            hosts.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=hosts.coordinator,
            initialization_timeout=seconds,
            heartbeat_timeout_seconds=seconds,
            shutdown_timeout_seconds=seconds,
        )
    except RuntimeError as error:
        raise RunError(f"cannot join the processes at {hosts.coordinator}: {error}") from None
    _joined.append(hosts)


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _cpu_client(host: str) -> Any:
    """Collectives would listen on the machine's own address, and JAX has no option for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    client = distributed.global_state.client
    return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname=host))
