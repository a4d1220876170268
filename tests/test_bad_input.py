"""Bad input gets one line that names the file and the cause, status 2, and no output."""

import contextlib
import gzip
import random
import tracemalloc

import pytest
from google.protobuf import text_format

import graphwright
from graphwright.formats import wire
from graphwright.protos.saved_model_pb2 import SavedModel
from graphwright.support import limits
from tests.support import shell
from tests.support.plain import SAMPLE, const, node, ops, optimize, parse, placeholder

BINARY = parse(SAMPLE).SerializeToString()
X = placeholder("x")
FUNCTION = """library { function {
  signature { name: "f" input_arg { name: "a" type: DT_FLOAT } output_arg { name: "b" type: 1 } }
  node_def { name: "minus" op: "Neg" input: "a" attr { key: "T" value { type: DT_FLOAT } } }
  ret { key: "b" value: "minus:y:0" }
} }
"""
CALL = node(
    "call",
    "PartitionedCall",
    "logits",
    more='attr { key: "Tin" value { list { type: 1 } } } '
    'attr { key: "Tout" value { list { type: 1 } } } '
    'attr { key: "f" value { func { name: "f" } } }',
)


def nested_attribute(depth):
    value = b""
    for _ in range(depth):
        value = wire.delimited(10, wire.delimited(2, b"\x0a\x01k" + wire.delimited(2, value)))
    entry = wire.delimited(5, b"\x0a\x01k" + wire.delimited(2, value))
    return wire.delimited(1, b"\x0a\x01n\x12\x04NoOp" + entry)


BAD_FILES = {
    "truncated": (BINARY[:-30], "truncated"),
    "truncated early": (BINARY[:4], "truncated before its first node"),
    "truncated text": (SAMPLE[:-40], "line 7"),
    "empty": (b"", "it is empty"),
    "blank": (" \r\n", "it is empty"),
    "only comments": ("# nothing here\n", "holds no graph"),
    "no nodes": ("versions { producer: 27 }", "holds no nodes"),
    "html": ("\n<!DOCTYPE html><html>Sign in</html>", "HTML"),
    "lfs": ("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n", "git lfs pull"),
    "checkpoint state": ('model_checkpoint_path: "model.ckpt-1"\n', "checkpoint"),
    "checkpoint index": (b"\0\0\6\x08\1" + bytes.fromhex("57fb808b247547db"), "checkpoint"),
    "hdf5": (b"\x89HDF\r\n\x1a\n\0\0", "HDF5"),
    "zip": (b"PK\x03\x04\x14\0", "zip archive"),
    "gzip": (gzip.compress(BINARY), "gzip"),
    "tflite": (b"\x1c\0\0\0TFL3\0\0", "TensorFlow Lite"),
    "json": ('{"modelTopology": {}}', "JSON"),
    "noise": (random.Random(0).randbytes(500), "not a GraphDef"),
    "dangling input": (X + node("y", "Neg", "z"), "node 'y' reads 'z', but there is no node 'z'"),
    "dangling control": (X + node("y", "Neg", "x", "^z"), "there is no node 'z'"),
    "dangling port": (X + node("y", "Neg", "x:1"), "'x' (Placeholder) has no output 1"),
    "dangling in a function": (
        X + FUNCTION.replace('input: "a"', 'input: "c"'),
        "function 'f': node 'minus' reads 'c'",
    ),
    "duplicate nodes": (X + X, "two nodes are named 'x'"),
    "duplicate functions": (
        BINARY
        + parse(FUNCTION).SerializeToString()
        + parse(FUNCTION.replace("Neg", "Abs")).SerializeToString(),
        "two different functions are named 'f'",
    ),
    "no name": (X + node("", "Neg", "x"), "has no name"),
    "no op": (X + node("y", "", "x"), "node 'y': it has no op"),
    "cycle": (node("a", "Neg", "b") + node("b", "Neg", "a"), "cycle that is not a while loop"),
    "control cycle": (X + node("a", "Neg", "x", "^a"), "a -> a"),
    "short tensor": (const("c", 'tensor_content: "abcd"', [3]), "holds 4 bytes, but its shape"),
    "long tensor": (const("c", [1, 2, 3], [2]), "node 'c': a f32[2] tensor lists 3 values"),
    "negative size": (const("c", 1, [-2]), "impossible shape"),
    "too many axes": (const("c", 1, [1] * 255), "the limit is 254"),
    "too many outputs": (node("a", "Custom") + node("b", "Neg", "a:999999999"), "no output"),
    "text syntax": (X + X.replace("op:", "op"), "line 2"),
    "control character": (X + "\0" + X, "line 2: the text holds the control character"),
    "text field": (X + X.replace("name:", "nmae:"), "Did you mean 'name'?"),
    "deep text": ('node { attr { key: "k" ' + "value { func { attr { " * 5000, "100"),
    "deep binary": (nested_attribute(400), "nested more than 100 deep"),
    "damaged saver": (
        f"graph_def {{ {X} }} "
        'collection_def { key: "savers" value { bytes_list { value: "\\n\\t" } } }',
        "damaged",
    ),
}


@pytest.fixture
def sample(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "model.pb").write_bytes(BINARY)
    return path


@pytest.fixture
def refused(tmp_path):
    def run(source, *arguments, output="out.pb"):
        before = set(tmp_path.rglob("*"))
        status, out, err = shell.graphwright("optimize", source, "-o", output, *arguments)
        assert (status, out, err.count("\n")) == (2, "", 1), err
        assert set(tmp_path.rglob("*")) == before
        return err

    return run


@pytest.mark.parametrize("kind", BAD_FILES)
def test_bad_files(sample, refused, kind):
    content, cause = BAD_FILES[kind]
    sample.write_bytes(content.encode() if isinstance(content, str) else content)
    message = refused("model.pb", "--report", "report.json")
    assert message.startswith("error: model.pb: ")
    assert cause in message


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        ([], "absent.pb", "No such file"),
        ([], "n" * 300, "too long"),
        (["ckpt.index"], "ckpt", "part of a checkpoint"),
        (["ckpt.data-00000-of-00001"], "ckpt.data-00000-of-00001", "part of a checkpoint"),
        (["run/ckpt.index"], "run", "holds a checkpoint"),
        (["export/1/saved_model.pb"], "export", "Did you mean export/1?"),
        (["frozen/saved_model.pb"], "frozen", "it is a GraphDef; give the file"),
    ],
)
def test_bad_paths(sample, refused, files, given, cause):
    for name in files:
        (sample.parent / name).parent.mkdir(parents=True, exist_ok=True)
        (sample.parent / name).write_bytes(BINARY)
    message = refused(given)
    assert message.startswith(f"error: {given}")
    assert cause in message


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--fetch logit", "model.pb: there is no node 'logit' to fetch. Did you mean 'logits'?"),
        ("--feed scaeld:0", "to feed. Did you mean 'scaled'?"),
        ("--fetch logits:1", "has no output 1"),
        ("--shape copy=1,2", "not a placeholder"),
        ("--set constant_foldng=OFF", "Did you mean 'constant_folding'?"),
        ("--set optimizers=constant_folding", "Did you mean 'constfold'?"),
        ("--config absent.pbtxt", "absent.pbtxt: no such config file"),
        ("--config model.pb", "model.pb: is a model, not a config"),
        ("--report report.txt", "must be a .json or .html file"),
    ],
)
def test_bad_options(sample, refused, arguments, cause):
    assert cause in refused("model.pb", *arguments.split())


def test_a_name_without_its_prefix_is_recognised(sample, refused):
    sample.write_text(placeholder("serving_default_x"))
    assert "Did you mean 'serving_default_x'?" in refused("model.pb", "--shape", "x=1")


def test_a_bad_config_is_named_with_its_line(sample, refused):
    sample.with_name("config.pbtxt").write_text("remapping: OFF\nconstant_foldng: OFF\n")
    message = refused("model.pb", "--config", "config.pbtxt")
    assert message.startswith("error: config.pbtxt: line 2")
    assert "Did you mean 'constant_folding'?" in message


@pytest.mark.parametrize(
    ("output", "cause"),
    [
        ("model.pb", "would change the input"),
        ("link.pb", "would change the input"),
        (".", "would change the input"),
        ("config.pbtxt", "would change the config"),
        ("notes", "is not a SavedModel to replace"),
        ("notes/todo", "it is a file"),
        ("n" * 300, "too long"),
    ],
)
def test_an_output_never_destroys_anything_else(sample, refused, output, cause):
    sample.with_name("link.pb").symlink_to(sample)
    sample.with_name("config.pbtxt").write_text("remapping: OFF")
    sample.with_name("notes").mkdir()
    (sample.parent / "notes/todo").write_text("keep")
    assert cause in refused("model.pb", "--config", "config.pbtxt", output=output)
    assert sample.read_bytes() == BINARY


def test_a_saved_model_is_written_only_as_a_whole_folder(sample, refused):
    graphwright.optimize(sample).save("model")
    assert "name its folder" in refused("model", output="saved_model.pb")
    assert "would change the input" in refused("model", output="model/optimized")
    (link := sample.parent / "model/variables/link").symlink_to("..")
    assert "link: it links to a folder that holds the input" in refused("model", output="out")
    assert "has variables or assets, so it needs a folder" in refused("model")
    link.unlink()
    link.symlink_to("absent")
    assert "link: it is a broken link" in refused("model", output="out")


def test_text_output_is_refused_if_it_would_drop_unknown_fields(sample, refused):
    graph = parse(SAMPLE)
    graph.node[0].attr["shape"].shape.MergeFromString(wire.delimited(99, b"future"))
    sample.write_bytes(graph.SerializeToString())
    message = refused("model.pb", "--report", "report.json", output="out.pbtxt")
    assert "out.pbtxt: model.pb cannot be written as text" in message
    assert "Write a binary file" in message


def test_a_file_past_the_size_limit_is_refused_unread(sample, refused):
    with sample.open("ab") as stream:
        stream.truncate(limits.MAX_MESSAGE_BYTES + 1)
    assert "limit of 2 GiB" in refused("model.pb")


@pytest.mark.parametrize(
    "content",
    [
        SAMPLE.encode("utf-8-sig"),
        SAMPLE.encode("utf-16"),
        SAMPLE.encode("utf-16-be"),
        SAMPLE.replace("\n", "\r\n").encode(),
        ("# café <b>\n" + SAMPLE.replace("\n", " # node {\n")).encode("latin-1"),
    ],
    ids=["bom", "utf-16", "utf-16 without bom", "crlf", "comments"],
)
def test_untidy_text_reads_as_clean_text_does(content):
    assert optimize(content)[0] == optimize(SAMPLE)[0]


def test_a_deep_graph_needs_no_recursion():
    graph = parse(X)
    for index in range(1, 20_001):  # Readers first, so that sorting goes the whole way down.
        source = "x" if index == 20_000 else f"n{index + 1}"
        graph.node.add(name=f"n{index}", op="Sin", input=[source]).attr["T"].type = 1
    _, report = optimize(graph, {"fail_on_optimizer_errors": True})
    assert report.nodes_after == 20_001


def test_huge_tensors_never_become_memory():
    sizes = const("sizes", [2**20, 2**14], [2], "INT32")
    graph = sizes + const("one", 1) + const("row", [1, 2], [1, 2]) + const("vast", [1, 2], [2**34])
    graph += node("fill", "Fill", "sizes", "one") + node("tile", "Tile", "row", "sizes")
    graph += "".join(node(f"{name}/sin", "Sin", name) for name in ("fill", "tile", "vast"))
    tracemalloc.start()
    try:
        after, report = optimize(graph, {"fail_on_optimizer_errors": True})
        assert tracemalloc.get_traced_memory()[1] < 50 * 2**20
    finally:
        tracemalloc.stop()
    assert ops(after)["tile"] == "Tile"
    assert report.bytes_after < 2000


def damaged_copies(data):
    generator = random.Random(0)
    for offset in range(len(data)):
        yield data[:offset]
        for byte in data[offset] ^ 1 << generator.randrange(8), generator.randrange(256):
            yield data[:offset] + bytes([byte]) + data[offset + 1 :]


def test_damage_anywhere_is_refused_or_harmless():
    reshape = const("dims", [3, -1], [2], "INT32") + node("y", "Reshape", "call", "dims")
    model = f"""meta_graphs {{
      meta_info_def {{ tags: "serve" stripped_op_list {{ op {{ name: "Relu" }} }} }}
      graph_def {{ {SAMPLE + CALL + reshape + FUNCTION} }}
      collection_def {{ key: "savers" value {{ bytes_list {{ value: "\\n\\003x:0" }} }} }}
      signature_def {{ key: "main" value {{
        inputs {{ key: "x" value {{ name: "x:0" tensor_shape {{ dim {{ size: 2 }} dim {{ }} }} }} }}
        outputs {{ key: "y" value {{ name: "y:0" }} }} }} }}
    }}"""
    data = text_format.Parse(model, SavedModel()).SerializeToString()
    accepted = 0
    for damaged in damaged_copies(data):
        with contextlib.suppress(graphwright.InputError):
            graphwright.optimize(damaged, trust_shapes=True).serialize()
            accepted += 1
    assert 0 < accepted < 2 * len(data)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"source": 7}, "expected a path, bytes"),
        ({"fetches": [7]}, "fetches must be names"),
        ({"shapes": {"x": 7}}, "the shape of 'x' must hold sizes"),
        ({"shapes": {"x": [1.5]}}, "the shape of 'x' must hold sizes"),
        ({"shapes": {"x": [-2]}}, "the shape of 'x' must hold sizes"),
        ({"target": "cpus"}, "Did you mean 'cpu'?"),
    ],
)
def test_bad_arguments_to_the_api(arguments, cause):
    with pytest.raises(graphwright.InputError, match=cause):
        graphwright.optimize(**{"source": BINARY, **arguments})
