"""Addresses, certificates and tokens, for both ends of a connection."""

from __future__ import annotations

import hmac
import ipaddress
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import grpc

from graphwright.support import paths
from graphwright.support.errors import InputError

File: TypeAlias = str | os.PathLike[str]

TOKEN_VARIABLE = "GRAPHWRIGHT_TOKEN"


@dataclass(frozen=True)
class Address:
    """A host and a port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Address:
        """Parses HOST:PORT. An IPv6 host is in brackets."""
        match = re.fullmatch(r"(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):([0-9]{1,5})", text, re.ASCII)
        # To gRPC, unix:80 is a socket file named 80.
        if match is None or int(match[3]) > 65535 or match[2] in ("unix", "unix-abstract"):
            raise InputError(f"{text!r} is not an address of the form HOST:PORT")
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        """Whether only this machine can reach it."""
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host.lower() == "localhost"


@dataclass(frozen=True)
class Credentials:
    """One end's certificate and token, and the authority that it trusts for the other end."""

    certificate: bytes | None
    key: bytes | None = field(repr=False)
    authority: bytes | None
    token: str | None = field(repr=False)

    @classmethod
    def read(
        cls, certificate: File | None, key: File | None, authority: File | None, token: File | None
    ) -> Credentials:
        """Reads and checks the files. The token may come from the environment instead."""
        if (certificate is None) != (key is None):
            raise InputError("a TLS certificate and its key must be given together")
        found = cls(_read(certificate), _read(key), _read(authority), _read_token(token))
        # gRPC would only say that it cannot bind or connect.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        try:
            problem = f"{certificate} and {key}: not a PEM certificate and its unencrypted key"
            if certificate is not None:
                context.load_cert_chain(certificate, key, password="")
            problem = f"{authority}: it holds no PEM certificate"
            if authority is not None:
                context.load_verify_locations(authority)
        except OSError:
            raise InputError(problem) from None
        return found

    @property
    def protect_a_server(self) -> bool:
        """Whether traffic is encrypted and callers must authenticate."""
        return bool(self.certificate and (self.authority or self.token))

    def for_server(self) -> grpc.ServerCredentials | None:
        """Makes gRPC's server credentials; None without a certificate."""
        if self.key is None or self.certificate is None:
            if self.authority:
                raise InputError("--tls-client-ca needs --tls-cert and --tls-key")
            return None
        pairs = [(self.key, self.certificate)]
        return grpc.ssl_server_credentials(pairs, self.authority, bool(self.authority))

    def for_client(self) -> grpc.ChannelCredentials:
        """Makes gRPC's channel credentials."""
        return grpc.ssl_channel_credentials(self.authority, self.key, self.certificate)

    def accepts(self, authorization: str) -> bool:
        """Checks an `authorization` header against the token, if there is one."""
        scheme, _, token = authorization.partition(" ")
        return self.token is None or (
            scheme.lower() == "bearer" and hmac.compare_digest(token.encode(), self.token.encode())
        )


def _read(path: File | None) -> bytes | None:
    with paths.explaining(path or ""):
        return None if path is None else Path(path).read_bytes()


def _read_token(path: File | None) -> str | None:
    content = _read(path)
    token = os.environ.get(TOKEN_VARIABLE) if content is None else content.decode("latin-1")
    if token is None:
        return None
    # An empty token is more likely a secret that failed to load than a wish for none.
    if not re.fullmatch(r"[!-~]+", token := token.strip()):
        raise InputError(f"{path or TOKEN_VARIABLE}: a token must be one word of printable ASCII")
    return token
