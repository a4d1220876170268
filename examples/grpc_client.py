"""Calls the streaming RPC with nothing but its stubs, as a client in any language would.

Run it as: grpc_client.py HOST:PORT INPUT.pb OUTPUT.pb
In Python, `graphwright.Client` is shorter.
"""

import sys
from pathlib import Path

import grpc

from graphwright.protos.options_pb2 import Options
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.protos.service_pb2 import Chunk, OptimizeStreamRequest
from graphwright.protos.service_pb2_grpc import OptimizerStub


def requests(source):
    config = RewriterConfig(debug_stripper=RewriterConfig.ON)
    yield OptimizeStreamRequest(options=Options(config=config))
    with source.open("rb") as stream:
        while data := stream.read(2**20):
            yield OptimizeStreamRequest(chunk=Chunk(data=data))


def optimize(address, source, target):
    pieces = []
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        for response in OptimizerStub(channel).OptimizeStream(requests(source), timeout=600):
            match response.WhichOneof("item"):
                case "step":
                    print(response.step)
                case "chunk":
                    pieces.append(response.chunk.data)
                case "outcome":
                    report = response.outcome.report
                    print(f"{report.nodes_before} nodes became {report.nodes_after}")
    target.write_bytes(b"".join(pieces))  # Only now is it known that the call succeeded.


if __name__ == "__main__":
    optimize(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
