"""`graphwright serve`."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any

import click

from graphwright.commands import _flags as flags

_SECONDS = click.FloatRange(0, 10**8, min_open=True)


@click.command(context_settings={"show_default": True})
@flags.option("--listen HOST:PORT", str, "Port 0 picks a free one.", default="127.0.0.1:50051")
@flags.option("--metrics HOST:PORT", str, "Serve Prometheus metrics here, over HTTP.")
@flags.option(
    "--workers N", flags.COUNT, "Worker processes. Default: one a core, as far as the memory goes."
)
@flags.option("--queue N", click.IntRange(0), "Requests that may wait.", default=32)
@flags.option(
    "--worker-memory SIZE",
    flags.SIZE,
    "Stop a worker that holds more. Default: they share 3/4 of the machine's or the cgroup's.",
)
@flags.option("--max-seconds N", _SECONDS, "Stop work that takes longer.", default=1800)
@flags.option(
    "--stall-seconds N",
    _SECONDS,
    "End an upload or a download that makes no progress for so long.",
    default=30,
)
@flags.option("--max-upload SIZE", flags.SIZE, "Of one request.", default="16GiB")
@flags.option("--cache FOLDER", flags.PATH, "Keep results here.")
@flags.option("--cache-size SIZE", flags.SIZE, "Of all cached results.", default="4GiB")
@flags.option(
    "--drain-seconds N",
    click.FloatRange(0, 86_400),
    "How long requests may go on after SIGTERM.",
    default=60,
)
@flags.option("--tls-cert FILE", flags.PATH, "The server's certificate chain.")
@flags.option("--tls-key FILE", flags.PATH, "That certificate's private key.")
@flags.option(
    "--tls-client-ca FILE", flags.PATH, "Require a client certificate from this authority."
)
@flags.option(
    "--token-file FILE", flags.PATH, "Require this bearer token. Default: $GRAPHWRIGHT_TOKEN."
)
@click.option(
    "--allow-unprotected",
    type=click.Choice(["service", "metrics"]),
    multiple=True,
    help="Let it listen beyond loopback without TLS and authentication.",
)
def serve(
    listen: str,
    metrics: str | None,
    tls_cert: Path | None,
    tls_key: Path | None,
    tls_client_ca: Path | None,
    token_file: Path | None,
    **settings: Any,
) -> None:
    """Serve optimization over gRPC."""
    from graphwright.service import server  # `graphwright --help` need not wait for gRPC.
    from graphwright.service.security import Address, Credentials

    gc.enable()  # Unlike the other commands, this one runs for months.
    addresses = Address.parse(listen), None if metrics is None else Address.parse(metrics)
    credentials = Credentials.read(tls_cert, tls_key, tls_client_ca, token_file)
    server.run(server.ServerSettings(*addresses, credentials, **settings))
