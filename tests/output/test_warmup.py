"""TensorFlow Serving's warm-up requests, in the input and in the output's folder."""

from pathlib import Path

import pytest
import tensorflow as tf

import graphwright
from graphwright.formats.wire import delimited

pytestmark = pytest.mark.usefixtures("models")

FILE = "assets.extra/tf_serving_warmup_requests"


def spec(signature):
    return delimited(1, delimited(1, b"model") + delimited(3, signature.encode()))


def log(kind, request):
    return delimited(kind, delimited(1, request))


def predict(signature, key="x", output=None):
    wanted = delimited(3, output.encode()) if output else b""
    return log(6, spec(signature) + delimited(2, delimited(1, key.encode())) + wanted)


def multi_inference(*signatures):
    return log(4, b"".join(delimited(1, spec(each)) for each in signatures))


DEFAULT = [predict(""), predict("serving_default", output="y"), log(2, spec("")), b"\xff unknown"]
OTHER = [
    predict("other"),
    log(2, spec("other")),
    log(3, spec("other")),
    multi_inference("serving_default", "other"),
]


def write(folder, requests):
    Path(folder, FILE).parent.mkdir()
    with tf.io.TFRecordWriter(f"{folder}/{FILE}") as writer:
        for request in requests:
            writer.write(request)


def found(folder="out"):
    files = sorted(Path(folder, FILE).parent.iterdir())
    return [list(tf.compat.v1.io.tf_record_iterator(str(file))) for file in files]


def saved(**options):
    result = graphwright.optimize("in", **options)
    result.save("out")
    return result.report.warnings


def test_requests_for_a_dropped_signature_are_left_out():
    write("in", OTHER + DEFAULT)
    for _ in range(2):
        assert not saved() and found() == [OTHER + DEFAULT]
        assert saved(signatures=["serving_default"]) == [
            f"4 of the 8 warm-up requests in in/{FILE} are left out, "
            "as the result lacks the signature 'other'"
        ]
        assert found() == [DEFAULT]


@pytest.mark.parametrize(
    ("options", "missing"),
    [({"bindings": {"x": 1}}, "input 'x'"), ({"renames": {"y": "score"}}, "output 'y'")],
)
def test_so_are_requests_with_a_key_that_has_gone(options, missing):
    write("in", [predict("", output="y")])
    (warning,) = saved(**options)
    assert warning.endswith(f"lacks the {missing}") and found() == [[]]


def test_the_outputs_own_requests_stay_and_none_is_lost():
    write("out", OTHER + DEFAULT)
    assert not saved() and found() == [OTHER + DEFAULT]
    left_out, moved = saved(signatures=["serving_default"])
    assert f"in out/{FILE} are left out" in left_out and "is now" in moved
    assert found() == [DEFAULT, OTHER + DEFAULT]
    write("in", OTHER)
    assert len(saved()) == 1 and found() == [OTHER, OTHER + DEFAULT, DEFAULT]
