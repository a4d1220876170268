import datetime
import ipaddress
import subprocess
import sys

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

import graphwright
from graphwright.protos import service_pb2 as rpc
from tests.support import shell
from tests.support.calls import failure
from tests.support.server import ROOT


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    """Tokens, and three certificates for 127.0.0.1, each its own authority."""
    folder = tmp_path_factory.mktemp("secrets")
    (folder / "token").write_text("open-sesame\n")
    (folder / "wrong").write_text("open-barley\n")
    (folder / "empty").write_text("\n")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(1)
    loopback = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    pem = serialization.Encoding.PEM
    for owner in "server", "client", "stranger":
        key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name.from_rfc4514_string(f"CN={owner}")
        certificate = (
            x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
            .add_extension(loopback, critical=False)
            .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
            .sign(key, hashes.SHA256())
        )
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        (folder / f"{owner}.pem").write_bytes(certificate.public_bytes(pem))
        (folder / f"{owner}.key").write_bytes(key.private_bytes(pem, *plain))
    return folder


@pytest.fixture(autouse=True)
def among_the_secrets(secrets, monkeypatch):
    monkeypatch.chdir(secrets)


TLS = "--tls-cert", "server.pem", "--tls-key", "server.key"


def optimize(server, model, **settings):
    with graphwright.Client(server.address, **settings) as client:
        return client.optimize(model).serialize()


def refused(server, model, status, **settings):
    with pytest.raises(graphwright.OptimizationError, match=status):
        optimize(server, model, **settings)


def test_a_token(start, model, optimized, monkeypatch):
    server = start("--token-file", "token")
    refused(server, model, "UNAUTHENTICATED")
    refused(server, model, "UNAUTHENTICATED", token_file="wrong")
    assert optimize(server, model, token_file="token") == optimized
    monkeypatch.setenv("GRAPHWRIGHT_TOKEN", "open-sesame")
    assert optimize(server, model) == optimized

    reflect = reflection_pb2_grpc.ServerReflectionStub(server.channel).ServerReflectionInfo
    for call in (
        lambda: server.stub.Optimize(rpc.OptimizeRequest(model=model)),
        lambda: server.stub.ListPasses(rpc.ListPassesRequest()),
        lambda: list(reflect(iter([reflection_pb2.ServerReflectionRequest(list_services="")]))),
    ):
        assert failure(call)[0] == "UNAUTHENTICATED"
    health = health_pb2_grpc.HealthStub(server.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    assert server.metric("requests_total", status="UNAUTHENTICATED") == 5
    assert "open-" not in server.log.read_text()


def test_tls(start, model, optimized):
    server = start(*TLS)
    assert optimize(server, model, tls_ca="server.pem") == optimized
    for settings in {}, {"tls": True}, {"tls_ca": "stranger.pem"}:
        refused(server, model, "UNAVAILABLE", **settings)


def test_mutual_tls_with_a_token(start, model, optimized, tmp_path):
    server = start(*TLS, "--tls-client-ca", "client.pem", "--token-file", "token")
    settings = {"tls_ca": "server.pem", "token_file": "token"}
    refused(server, model, "UNAVAILABLE", **settings)
    refused(
        server, model, "UNAVAILABLE", **settings, tls_cert="stranger.pem", tls_key="stranger.key"
    )

    (tmp_path / "in.pb").write_bytes(model)
    command = ["optimize", tmp_path / "in.pb", "-o", tmp_path / "out.pb"]
    command += ["--server", server.address, "--tls-ca", "server.pem"]
    command += ["--tls-cert", "client.pem", "--tls-key", "client.key"]
    assert shell.graphwright(*command, "--token-file", "wrong").status == 1
    assert shell.graphwright(*command, "--token-file", "token").status == 0
    assert (tmp_path / "out.pb").read_bytes() == optimized


def serve(*flags):
    command = [sys.executable, "-m", "graphwright", "serve", "--workers", "1", *flags]
    env = {"PYTHONPATH": str(ROOT)}
    return subprocess.run(command, capture_output=True, text=True, timeout=60, env=env)


ANY = "--listen", "0.0.0.0:0"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (ANY, "--allow-unprotected service"),
        ((*ANY, *TLS), "--allow-unprotected service"),
        ((*ANY, "--token-file", "token"), "--allow-unprotected service"),
        ((*ANY, "--allow-unprotected", "metrics"), "--allow-unprotected service"),
        (("--metrics", "0.0.0.0:0"), "--allow-unprotected metrics"),
        (("--listen", "50051"), "HOST:PORT"),
        (("--token-file", "empty"), "one word"),
        (("--tls-cert", "server.pem"), "together"),
        (("--tls-cert", "server.pem", "--tls-key", "client.key"), "its unencrypted key"),
        (("--tls-client-ca", "client.pem"), "needs --tls-cert"),
        ((), "cannot hold the cache"),
    ],
)
def test_it_refuses_to_start(flags, message):
    # The cache is opened before any port, and a file cannot be one: a broken guard binds nothing.
    done = serve("--cache", "token", *flags)
    assert done.returncode == 2
    assert message in done.stderr


def test_a_port_is_not_shared(server):
    done = serve("--listen", server.address)
    assert done.returncode == 1
    assert f"cannot listen on {server.address}" in done.stderr
