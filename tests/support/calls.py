"""Requests for a server, as a client in another language would make them."""

import grpc
import pytest

from graphwright.protos import service_pb2 as rpc
from graphwright.protos.options_pb2 import Options


def holding(marker):
    """Options whose pass writes its process id to `marker`, and waits until that file is gone."""
    entry = {"name": "hold", "parameter_map": {"marker": {"s": str(marker).encode()}}}
    return Options(config={"custom_optimizers": [entry]})


def stream(options, files):
    """`files` are pairs of a path and some bytes."""
    yield rpc.OptimizeStreamRequest(options=options)
    for path, data in files:
        yield rpc.OptimizeStreamRequest(chunk=rpc.Chunk(path=path, data=data))


def failure(call):
    """The status and the message that a call ends with."""
    with pytest.raises(grpc.RpcError) as caught:
        call()
    return caught.value.code().name, caught.value.details()
