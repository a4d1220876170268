import math
import struct
import tracemalloc

import numpy as np
import pytest
import tensorflow as tf
from google.protobuf import text_format
from tensorflow.core.protobuf import meta_graph_pb2

from graphwright.protos.graph_pb2 import AttrValue, FullTypeDef, GraphDef, NodeDef
from graphwright.protos.saved_model_pb2 import AssetFileDef, CollectionDef, MetaGraphDef
from graphwright.protos.tensor_pb2 import TensorProto
from graphwright.support import limits, text
from graphwright.support.errors import InputError

CLEAN = '# café\nnode {\n  name: "a"\n  op: "NoOp"\n}\n'


def refusal(source, kind=GraphDef):
    with pytest.raises(InputError) as caught:
        text.parse(source, kind(), "model.pbtxt")
    assert str(caught.value).startswith("model.pbtxt: ")
    return str(caught.value)


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [("", name) for name in ("utf-8", "utf-16-le", "utf-16-be")]
    + [("\ufeff", name) for name in ("utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")],
)
def test_every_encoding_reads_as_clean_text(mark, encoding, newline):
    assert text.decode((mark + CLEAN.replace("\n", newline)).encode(encoding)) == CLEAN


def test_windows_1252_is_harmless_in_a_comment_and_kept_in_a_literal():
    source = text.decode(b'# \x93caf\xe9\x94\ns: "\xe9"')
    assert text.parse(source, AttrValue(), "a").s == b"\xe9"


@pytest.mark.parametrize(
    "data",
    [
        GraphDef(node=[NodeDef(name="a", op="NoOp")]).SerializeToString(),
        GraphDef(node=[NodeDef(name="a" * 32, op="Placeholder")]).SerializeToString(),
        MetaGraphDef(meta_info_def={}, graph_def={"node": [{"op": "NoOp"}]}).SerializeToString(),
        bytes(100),
        bytes(range(256)),
        CLEAN.encode("utf-16")[:-1],
    ],
)
def test_binary_is_not_text(data):
    assert text.decode(data) is None


def test_only_a_prefix_decides():
    assert text.decode(b" " * 2**17 + b"\x01") is not None


@pytest.mark.parametrize(
    ("source", "names"),
    [
        ('# meta_graphs {\nnode { name: "} x {" } versions < producer: 1 >', ["node", "versions"]),
        ("version: 1 meta_graphs: { graph_def {} }", ["version", "meta_graphs"]),
        ('a: [{b: 1}, {b: 2}] c: OFF d: "e: 1"', ["a", "c", "d"]),
        ("node {} " * 1000, ["node"] * 8),
        ("node { name: ", ["node"]),
        ("# nothing", []),
        ("Not found", []),
    ],
)
def test_first_fields(source, names):
    assert text.first_fields(source) == names


@pytest.mark.parametrize(
    "source",
    [
        "",
        "# only a comment",
        "list { i: [1, -2, 0x1F, 017, -9223372036854775808] i: 9223372036854775807 i: [] }",
        "list: < f: [1, -.5, 1e-3, 2.5f, 1E+3F, inf, -Infinity, 1e60, -0.0]; b: [t, False, 1], >",
        "list { type: DT_HALF type: 3 type: 999 shape [{ dim { size: -1 } }, {}] }",
        r"""s: "a\n\t\\\"\'" 'b"#' # joined
            "\0\12\377\xff\xAg\u00e9é" """,
        r's: "\\u00e9\\\101é"',
        'func { attr { key: "a" value { i: 1 } } attr { value { b: false } key: "a" } }',
        "tensor { uint64_val: 18446744073709551615 double_val: 0.1 int_val: -1 }",
        "i: 0",
    ],
)
def test_parse_agrees_with_protobuf(source):
    assert text.parse(source, AttrValue(), "a") == text_format.Parse(source, AttrValue())


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('node {\n  nme: "a"\n}', "line 2, column 3: NodeDef has no field 'nme'"),
        ('node { nme: "a" }', "Did you mean 'name'?"),
        ("node { attr { value { type: DT_FLAOT } } }", "Did you mean 'DT_FLOAT'?"),
        ('node { attr { value { type: "DT_FLOAT" } } }', "Expected a name without quotes"),
        ("node { attr { value { b: yes } } }", 'Expected "true" or "false"'),
        ("node { attr { value { f: one } } }", "Couldn't parse float: one"),
        ("node { attr { value { f: 1 i: 1 } } }", '"i" is specified along with field "f"'),
        ('node { op: "A" op: "B" }', 'should not have multiple "op" fields'),
        ('node { name: "a }\nnode {}', "line 1, column 14: String missing ending quote"),
        (r'node { name: "\q" }', "invalid escape"),
        (r'node { name: "\777" }', "invalid escape"),
        (r'node { name: "\377" }', "can't decode byte 0xff"),
        ("node { name: a }", "Expected string"),
        ('node { name "a" }', 'Expected ":"'),
        ('node { input: ["a" }', 'Expected ","'),
        ('node {\n name: "a"', 'line 2, column 8: Expected "}"'),
        ("node {", 'Expected "}"'),
        ("node {} }", "got }"),
        ("node { >", "got >"),
        ("node: 1", 'Expected "{"'),
        ("version: 1.5", "Couldn't parse integer"),
        ("version: 2147483648", "out of range"),
        ("\nnode { attr { value { type: 99999999999 } } }", "line 2"),
        (r'node { name: "\ud800" }', "invalid escape"),
    ],
)
def test_errors_say_where_and_why(source, expected):
    assert expected in refusal(source)


@pytest.mark.parametrize(
    "template", ['node {{ name: "{}" oops: 1 }}', "node {{ x{}: 1 }}", "version: {}", 'node "{}"']
)
def test_errors_stay_short_on_a_huge_line(template):
    assert len(refusal(template.format("1" * 2**20))) < 300


def test_an_error_quotes_its_surroundings():
    assert refusal('node {}\nnode { opp: "A" }\nnode {}').endswith('Near: node { opp: "A" }')


def test_nesting_is_limited():
    def nested(depth):
        return "args {" * depth + "}" * depth

    deepest = text.parse(nested(limits.MAX_NESTING), FullTypeDef(), "a")
    assert text.render(deepest).count("args") == limits.MAX_NESTING
    for depth in limits.MAX_NESTING + 1, 100_000:
        assert "nested deeper than the limit of 100" in refusal(nested(depth), FullTypeDef)


def test_nesting_through_maps_is_limited():
    for depth in 50, 100, 10_000:
        source = 'func { attr { key: "a" value { ' * depth + "} } }" * depth
        assert "nested deeper than the limit of 100" in refusal(source, AttrValue)


def test_weights_are_read_in_little_memory():
    tensor = TensorProto(tensor_content=np.random.default_rng(0).bytes(100_000) + b"\\" * 3000)
    source = text.render(tensor)
    tracemalloc.start()
    try:
        assert text.parse(source, TensorProto(), "a") == tensor
        assert tracemalloc.get_traced_memory()[1] < 10 * len(source)
    finally:
        tracemalloc.stop()


def test_only_the_largest_float32_is_respelled():
    source = 'float_val: 3.4028235e+38 double_val: [1, 3.4028235e+38] string_val: "3.4028235e+38"'
    assert text.parse(source, TensorProto(), "a") == TensorProto(
        float_val=[np.finfo(np.float32).max],
        double_val=[1, 3.4028235e38],
        string_val=[b"3.4028235e+38"],
    )


def test_escapes_mean_what_they_do_in_c():
    assert text.parse(r's: "\?\X41\u4e2d\U0001F600"', AttrValue(), "a").s == "?A中😀".encode()


def test_size_is_limited():
    assert "limit of 256 MiB" in refusal(" " * (limits.MAX_TEXT_BYTES + 1))


def test_tensorflow_types_in_any_fields_keep_their_names():
    url = "type.googleapis.com/tensorflow.AssetFileDef"
    source = f'any_list {{ value {{ [{url}] {{ filename: "vocabulary" }} }} }}'
    collection = text.parse(source, CollectionDef(), "a")
    [packed] = collection.any_list.value
    assert packed.type_url == url
    assert AssetFileDef.FromString(packed.value).filename == "vocabulary"
    theirs = text_format.Parse(text.render(collection), meta_graph_pb2.CollectionDef())
    assert theirs == text_format.Parse(source, meta_graph_pb2.CollectionDef())


@pytest.mark.parametrize("name", ["acme.Widget", "tensorflow.Example"])
def test_an_any_of_unknown_type_is_refused(name):
    source = f"any_list {{ value {{ [type.googleapis.com/{name}] {{ }} }} }}"
    assert f"the type '{name}' is unknown" in refusal(source, CollectionDef)


def test_a_tensorflow_model_round_trips():
    with tf.Graph().as_default():
        x = tf.compat.v1.placeholder(tf.float32, [None, 2])
        tf.function(lambda y: tf.cond(y[0, 0] > 0, lambda: y * [1.5, 2.5], lambda: -y))(x)
        tf.constant([bytes(range(256)), "é".encode()])
        theirs = tf.compat.v1.train.export_meta_graph(save_debug_info=False)
    theirs.graph_def.debug_info.traces_by_id[2**64 - 1].frame_id.append(2**63)
    ours = text.parse(text_format.MessageToString(theirs), MetaGraphDef(), "a")
    assert ours == MetaGraphDef.FromString(theirs.SerializeToString())
    assert text_format.Parse(text.render(ours), meta_graph_pb2.MetaGraphDef()) == theirs


def awkward_floats(dtype):
    info = np.finfo(dtype)
    edges = [0.0, -0.0, math.inf, -math.inf, 0.1, info.max, info.min, info.tiny]
    noise = np.frombuffer(np.random.default_rng(0).bytes(8000), dtype)
    return [*map(float, edges), float(info.smallest_subnormal), *noise[~np.isnan(noise)].tolist()]


def test_floats_round_trip_bit_for_bit():
    nans = [math.nan, -math.nan]
    tensor = TensorProto(
        float_val=awkward_floats(np.float32) + nans, double_val=awkward_floats(np.float64) + nans
    )
    again = text.parse(text.render(tensor), TensorProto(), "a")
    assert again.SerializeToString() == tensor.SerializeToString()


def test_tensorflows_native_parser_reads_the_same_floats():
    # TensorFlow's kernels flush denormals.
    floats = [x for x in awkward_floats(np.float32) if not 0 < abs(x) < 2**-126]
    source = text.render(TensorProto(float_val=[*floats, -math.nan]))
    *decoded, nan = (
        tf.io.decode_proto(
            source, "tensorflow.TensorProto", ["float_val"], [tf.float32], message_format="text"
        )
        .values[0]
        .numpy()
    )
    assert np.array(decoded).tobytes() == struct.pack(f"{len(floats)}f", *floats)
    assert math.isnan(nan)


def test_render_sorts_maps_and_keeps_floats_short():
    node = NodeDef(name="é")
    node.attr["b"].f = 0.1
    node.attr["a"].b = False
    assert " ".join(text.render(node).split()) == (
        r'name: "\303\251" attr { key: "a" value { b: false } } attr { key: "b" value { f: 0.1 } }'
    )
