"""`graphwright serve`."""

from __future__ import annotations

import gc
from pathlib import Path
from typing import Any

import click

from graphwright.commands import _flags as flags

_SECONDS = click.FloatRange(0, 10**8, min_open=True)


@click.command(context_settings={"show_default": True})
@click.option(
    "--listen", default="127.0.0.1:50051", metavar="HOST:PORT", help="Port 0 picks a free one."
)
@click.option("--metrics", metavar="HOST:PORT", help="Serve Prometheus metrics here, over HTTP.")
@click.option(
    "--workers",
    type=click.IntRange(1),
    metavar="N",
    help="Worker processes. Default: one a core, as far as the memory goes.",
)
@click.option(
    "--queue", type=click.IntRange(0), default=32, metavar="N", help="Requests that may wait."
)
@click.option(
    "--worker-memory",
    type=flags.SIZE,
    metavar="SIZE",
    help="Stop a worker that holds more. Default: they share 3/4 of the machine's or the cgroup's.",
)
@click.option(
    "--max-seconds", type=_SECONDS, default=1800, metavar="N", help="Stop work that takes longer."
)
@click.option(
    "--stall-seconds",
    type=_SECONDS,
    default=30,
    metavar="N",
    help="End an upload or a download that makes no progress for so long.",
)
@click.option(
    "--max-upload", type=flags.SIZE, default="16GiB", metavar="SIZE", help="Of one request."
)
@click.option("--cache", type=flags.PATH, metavar="FOLDER", help="Keep results here.")
@click.option(
    "--cache-size", type=flags.SIZE, default="4GiB", metavar="SIZE", help="Of all cached results."
)
@click.option(
    "--drain-seconds",
    type=click.FloatRange(0, 86_400),
    default=60,
    metavar="N",
    help="How long requests may go on after SIGTERM.",
)
@flags.file_option("--tls-cert", "The server's certificate chain.")
@flags.file_option("--tls-key", "That certificate's private key.")
@flags.file_option("--tls-client-ca", "Require a client certificate from this authority.")
@flags.file_option("--token-file", "Require this bearer token. Default: $GRAPHWRIGHT_TOKEN.")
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
    server.run(
        server.ServerSettings(
            listen=Address.parse(listen),
            metrics=None if metrics is None else Address.parse(metrics),
            credentials=Credentials.read(tls_cert, tls_key, tls_client_ca, token_file),
            **settings,
        )
    )
