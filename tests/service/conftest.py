import contextlib

import grpc
import pytest

import graphwright
from examples import small_mobilenet
from graphwright.protos.service_pb2_grpc import OptimizerStub
from tests.support.server import serving

PASSES = """
import os, pathlib, time
import graphwright

class Hold(graphwright.CustomPass):
    def optimize(self, graph, context):
        marker = pathlib.Path(self.parameters["marker"].s.decode())
        if marker.with_suffix(".seen").exists():
            return
        marker.with_suffix(".seen").write_text(str(os.getpid()))
        os.link(marker.with_suffix(".seen"), marker)
        while marker.exists():
            time.sleep(0.01)

class Hog(graphwright.CustomPass):
    def optimize(self, graph, context):
        kept = b"x" * 2**29
        time.sleep(100)

class Fail(graphwright.CustomPass):
    def optimize(self, graph, context):
        raise ValueError("on purpose")
"""


@pytest.fixture(scope="session", autouse=True)
def no_token_from_the_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("GRAPHWRIGHT_TOKEN", raising=False)
        yield


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder where a package of custom passes is installed."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "trial_passes.py").write_text(PASSES)
    (info := folder / "trial_passes-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: trial_passes\nVersion: 1\n")
    entries = (f"{name.lower()} = trial_passes:{name}\n" for name in ("Hold", "Hog", "Fail"))
    (info / "entry_points.txt").write_text("[graphwright.passes]\n" + "".join(entries))
    return folder


@contextlib.contextmanager
def connected(folder, site, *flags):
    with (
        serving(folder, *flags, path=[site]) as server,
        grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as server.channel,
        graphwright.Client(server.address) as server.client,
    ):
        server.stub = OptimizerStub(server.channel)
        yield server


@pytest.fixture(scope="session")
def server(tmp_path_factory, site):
    """Shared: one worker, room for one more request, and no cache."""
    flags = "--queue", 1, "--max-upload", "120MB"
    with connected(tmp_path_factory.mktemp("server"), site, *flags) as running:
        yield running


@pytest.fixture
def start(tmp_path, site):
    """Starts a server of the test's own."""
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(connected(tmp_path, site, *flags))


@pytest.fixture(scope="session")
def model():
    return small_mobilenet.build([(16, 1)]).SerializeToString(deterministic=True)


@pytest.fixture(scope="session")
def optimized(model):
    return graphwright.optimize(model).serialize()
