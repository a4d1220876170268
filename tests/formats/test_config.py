import subprocess
import sys

import pytest
from google.protobuf import json_format, text_format
from tensorflow.core.protobuf import config_pb2

from graphwright.config.rewriter_config import read_config
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.protos.saved_model_pb2 import MetaGraphDef, SavedModel
from graphwright.support import limits
from graphwright.support.errors import InputError

SETTINGS = """
constant_folding: OFF
min_graph_nodes: -1
optimizers: ["constfold", "loop"]
auto_parallel { num_replicas: 2 }
custom_optimizers { name: "mine" parameter_map { key: "depthLimit" value { i: 3 } } }
"""
EXPECTED = text_format.Parse(SETTINGS, RewriterConfig())
SESSION = text_format.Parse(
    f"allow_soft_placement: true graph_options {{ rewrite_options {{ {SETTINGS} }} }}",
    config_pb2.ConfigProto(),
)
MESSAGES = {
    "ours": EXPECTED,
    "RewriterConfig": SESSION.graph_options.rewrite_options,
    "ConfigProto": SESSION,
}
ENCODINGS = {
    "text": lambda message: text_format.MessageToString(message).encode(),
    "utf-16": lambda message: text_format.MessageToString(message).encode("utf-16"),
    "json": lambda message: json_format.MessageToJson(message).encode(),
    "binary": lambda message: message.SerializeToString(),
}
GRAPH = GraphDef(node=[{"name": "a", "op": "NoOp"}])
META_GRAPH = MetaGraphDef(meta_info_def={"tags": ["serve"]}, graph_def=GRAPH)
SAVED_MODEL = SavedModel(saved_model_schema_version=1, meta_graphs=[META_GRAPH])


def refusal(source, *overrides):
    with pytest.raises(InputError) as caught:
        read_config(source, overrides)
    return str(caught.value)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("kind", MESSAGES)
def test_files_are_recognised_by_content(kind, encoding, tmp_path):
    path = tmp_path / "my #1: config"
    path.write_bytes(ENCODINGS[encoding](MESSAGES[kind]))
    for source in path, str(path), path.read_bytes():
        assert read_config(source).rewriter == EXPECTED


@pytest.mark.parametrize("message", [*MESSAGES.values(), SESSION.graph_options])
def test_messages_strings_and_dicts(message):
    assert read_config(message).rewriter == EXPECTED
    assert read_config(text_format.MessageToString(message, as_one_line=True)).rewriter == EXPECTED
    assert read_config(json_format.MessageToJson(message)).rewriter == EXPECTED
    assert read_config(json_format.MessageToDict(message)).rewriter == EXPECTED


@pytest.mark.parametrize(
    "source", [None, "", b"", {}, "{}", "# nothing", "allow_soft_placement: true", b"R\0"]
)
def test_no_settings_is_the_default(source):
    assert read_config(source).rewriter == RewriterConfig()


def test_an_empty_file_is_the_default(tmp_path):
    (tmp_path / "empty").touch()
    assert read_config(tmp_path / "empty").rewriter == RewriterConfig()


def test_a_binary_config_of_printable_bytes():
    config = RewriterConfig(memory_optimizer_target_node_name_scope="gradients/")
    assert read_config(config.SerializeToString()).rewriter == config


def test_a_dict_may_spell_toggles_loosely():
    settings = {"constant_folding": False, "remapping": "aggressive", "debug_stripper": 1}
    assert read_config(settings).rewriter == RewriterConfig(
        constant_folding="OFF", remapping="AGGRESSIVE", debug_stripper="ON"
    )


@pytest.mark.parametrize("message", MESSAGES.values())
def test_the_callers_message_is_not_changed(message):
    before = message.SerializeToString()
    assert (
        read_config(message, ["constant_folding=ON"]).rewriter.constant_folding == RewriterConfig.ON
    )
    assert message.SerializeToString() == before


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        (["constant_folding=aggressive"], "constant_folding: AGGRESSIVE"),
        (["remapping=ON", "remapping = false"], "remapping: OFF"),
        (["meta_optimizer_iterations=1"], "meta_optimizer_iterations: ONE"),
        (["min_graph_nodes=-1"], "min_graph_nodes: -1"),
        (["disable_model_pruning=True"], "disable_model_pruning: true"),
        (["optimizers=loop", "optimizers=shape, remap"], "optimizers: ['shape', 'remap']"),
        (["optimizers=loop", "optimizers="], ""),
        (
            ["auto_parallel.enable=yes", "auto_parallel.num_replicas=2"],
            "auto_parallel { enable: true num_replicas: 2 }",
        ),
        (["custom_optimizers={name: 'a=b'}"], "custom_optimizers { name: 'a=b' }"),
    ],
)
def test_overrides(overrides, expected):
    assert read_config(None, overrides).rewriter == text_format.Parse(expected, RewriterConfig())


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("constant_folding", "expected FIELD=VALUE"),
        ("constant_foldng=OFF", "Did you mean 'constant_folding'?"),
        ("auto_parallel.replicas=2", "Did you mean 'num_replicas'?"),
        ("constant_folding=agressive", "Did you mean 'AGGRESSIVE'?"),
        ("constant_folding=9", "Choose from DEFAULT, ON, OFF"),
        ("constant_folding.level=1", "only be set as a whole"),
        ("custom_optimizers.name=a", "only be set as a whole"),
        ("auto_parallel=2", "in braces"),
        ("min_graph_nodes=few", "takes an integer"),
        ("min_graph_nodes=99999999999", "takes an integer"),
        ("disable_model_pruning=maybe", "takes true or false"),
        ("inter_optimizer_verifier_config={structure_verifier: 7}", "'7' is not a value"),
    ],
)
def test_bad_overrides(override, expected):
    message = refusal(None, override)
    assert message.startswith(f"--set '{override}'")
    assert expected in message


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("configs/missing.pbtxt", "configs/missing.pbtxt: no such config file"),
        (r"C:\configs\missing", "no such config file"),
        ("constant_folding=OFF", "--set"),
        (".", "is a folder"),
        ("\nconstant_foldng: OFF", "line 2, column 1"),
        ("constant_foldng: OFF", "Did you mean 'constant_folding'?"),
        ("constant_folding: off", "Did you mean 'OFF'?"),
        ("graph_options { rewrite_option {} }", "Did you mean 'rewrite_options'?"),
        ("constant_folding: 9", "'9' is not a value of 'constant_folding'"),
        ("inter_optimizer_verifier_config { structure_verifier: 3 }", "'3' is not a value"),
        (b"\x18\x09", "'9' is not a value"),
        (RewriterConfig(remapping=9), "'9' is not a value"),
        ({"remapping": 9}, "'9' is not a value"),
        ({"constantFoldng": "OFF"}, "Did you mean 'constant_folding'?"),
        ({"optimizers": "loop"}, "takes a list"),
        ({"auto_parallel": 2}, "as a mapping"),
        ({"min_graph_nodes": "few"}, "min_graph_nodes"),
        ('{"remapping":\n OFF}', "line 2, column 2: invalid JSON"),
        (b"[]", "must be an object"),
        pytest.param(b"[" * 100_000, "nests too deeply", id="deep JSON"),
        (b"<!DOCTYPE html>\n<html>", "HTML"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (EXPECTED.SerializeToString()[:-2], "damaged"),
        (RewriterConfig.FromString(b"\xf8\x7f\x01"), "sets a field that"),
        (GRAPH, "not GraphDef"),
        (3, "not int"),
    ],
)
def test_bad_configs(source, expected):
    assert expected in refusal(source)


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("model", [GRAPH, META_GRAPH, SAVED_MODEL])
def test_a_model_is_not_a_config(model, encoding, tmp_path):
    path = tmp_path / "model"
    path.write_bytes(ENCODINGS[encoding](model))
    assert refusal(path) == f"{path}: is a model, not a config"


def test_size_is_limited(tmp_path):
    (tmp_path / "big").write_bytes(b" " * (limits.MAX_CONFIG_BYTES + 1))
    assert "limit of 4 MiB" in refusal(tmp_path / "big")


def test_a_plain_config_imports_nothing_it_does_not_need():
    program = """
import sys
from graphwright.config.rewriter_config import read_config
read_config("constant_folding: OFF", ["remapping=OFF"])
print([m for m in sys.modules if m.endswith(("json_format", "session_config_pb2", "tensorflow"))])
"""
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert run.stdout == "[]\n", run.stderr
