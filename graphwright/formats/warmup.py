"""TensorFlow Serving's warm-up requests. It refuses a model that cannot answer one of them."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from graphwright.formats import records, startup, wire
from graphwright.formats.model import Model
from graphwright.protos.saved_model_pb2 import MetaGraphDef
from graphwright.support.phrases import listing

FILE = Path("assets.extra", "tf_serving_warmup_requests")

# The numbers of fields in Serving's PredictionLog and the messages within it.
_CLASSIFY, _REGRESS, _MULTI_INFERENCE, _PREDICT, _PREDICT_STREAMED = 2, 3, 4, 6, 7
_REQUEST = _TASKS = _MODEL_SPEC = _KEY = 1
_INPUTS, _OUTPUT_FILTER, _SIGNATURE_NAME = 2, 3, 3


class UsableRequests(NamedTuple):
    """The requests of a file that a model can answer."""

    kept: list[bytes]
    reasons: list[str]
    """For each of the others, what it names that the model lacks."""

    def describe(self, file: Path) -> str:
        """Makes a warning about the requests that were left out."""
        count, missing = len(self.reasons), listing(list(dict.fromkeys(self.reasons)))
        return (
            f"{count} of the {count + len(self.kept)} warm-up requests in {file} "
            f"{'is' if count == 1 else 'are'} left out, as the result lacks {missing}"
        )


class _SignatureCall(NamedTuple):
    signature: str
    inputs: list[str]
    outputs: list[str]


def read(file: Path) -> list[bytes] | None:
    """Reads the requests in a file; None if there is no such file, or it is not a TFRecord file."""
    try:
        return records.decode(file.read_bytes()) if file.is_file() else None
    except OSError:
        return None


def select(file: Path, model: Model) -> UsableRequests | None:
    """Selects the requests that the model can answer, or that are not understood; None if all."""
    selection = UsableRequests([], [])
    for request in read(file) or ():
        try:
            calls = list(_calls(request))
        except wire.WireError:
            calls = []
        lacks = [next(_missing(calls, part.header), None) for part in model.parts]
        if all(lacks):
            selection.reasons.append(str(lacks[0]))
        else:
            selection.kept.append(request)
    return selection if selection.reasons else None


def _missing(calls: list[_SignatureCall], header: MetaGraphDef) -> Iterator[str]:
    for name, inputs, outputs in calls:
        if (signature := header.signature_def.get(name)) is None:
            yield f"the signature {name!r}"
        else:
            yield from (f"the input {key!r}" for key in inputs if key not in signature.inputs)
            yield from (f"the output {key!r}" for key in outputs if key not in signature.outputs)


def _calls(log: bytes) -> Iterator[_SignatureCall]:
    for request in *_at(log, _PREDICT, _REQUEST), *_at(log, _PREDICT_STREAMED, _REQUEST):
        inputs, outputs = _texts(request, _INPUTS, _KEY), _texts(request, _OUTPUT_FILTER)
        yield _SignatureCall(_signature(request), inputs, outputs)
    for path in (_CLASSIFY, _REQUEST), (_REGRESS, _REQUEST), (_MULTI_INFERENCE, _REQUEST, _TASKS):
        yield from (_SignatureCall(_signature(request), [], []) for request in _at(log, *path))


def _signature(request: bytes) -> str:
    *_, name = "", *_texts(request, _MODEL_SPEC, _SIGNATURE_NAME)
    return name or startup.DEFAULT_SIGNATURE


def _texts(message: bytes, *path: int) -> list[str]:
    return [each.decode(errors="replace") for each in _at(message, *path)]


def _at(message: bytes, *path: int) -> list[bytes]:
    """Lists the payloads at the end of a path of field numbers."""
    if not path:
        return [message]
    inner, _ = wire.split(memoryview(message), path[0])
    return [found for each in inner for found in _at(bytes(each), *path[1:])]
