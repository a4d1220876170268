"""`inspect`, `diff` and `--dump`."""

import json

import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_multiplexer import EventMultiplexer

import graphwright
from tests.support.frozen import X, assert_agree, export, train, weights
from tests.support.graphs import noise, run, v1
from tests.support.shell import graphwright as command


def written(path, scale=2.0, name="y", extra=False, device=""):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4], "x")
        product = tf.matmul(
            tf.identity(x, "same"), tf.constant(noise(0, 4, 300) * scale, name="w"), name="product"
        )
        with tf.device(device):
            tf.nn.leaky_relu(
                tf.tanh(product, "extra") if extra else product * (tf.constant(1.0) + 2),
                scale / 10,
                name,
            )
    path.write_bytes(graph.as_graph_def().SerializeToString())
    return path


def test_a_graph_def(tmp_path):
    path = written(tmp_path / "model.pb")
    (graph,) = json.loads(command("inspect", path, "--json", "--shape=x=10,4").out)["graphs"]
    assert graph["inputs"] == [{"tensor": "x:0", "dtype": "f32", "shape": [10, 4], "key": None}]
    assert graph["outputs"] == [{"tensor": "y:0", "dtype": "f32", "shape": [10, 300], "key": None}]
    assert next(iter(graph["ops"].items())) == ("Const", 3) and graph["nodes"] == 9
    cost = graph["cost"]
    assert cost["parameters"] == 1200 and 2 * 10 * 1200 <= cost["flops"] <= 3 * 10 * 1200
    assert cost["peak_bytes"] >= 10 * 300 * 4
    assert graphwright.inspect(path, shapes={"x": [10, 4]}).graphs[0].cost.flops == cost["flops"]
    text = " ".join(command("inspect", path).out.split())
    assert "input x:0 f32[?,4] output y:0 f32[?,300]" in text and "parameters 1,200" in text


def test_a_saved_model(tmp_path):
    w = weights(1, 4, 5)
    model = export(
        tmp_path / "model", lambda x: {"scores": x @ w}, w, other=lambda x: tf.sparse.from_dense(x)
    )
    text = " ".join(command("inspect", model).out.split())
    assert (
        "signature serving_default input x f32[?,4] serving_default_x:0 output scores f32[?,5]"
        in text
    )
    assert "tags serve" in text and "variables 1" in text and "parameters 20" in text
    assert "likely" not in text and "__saved_model" not in text
    assert len(graphwright.inspect(model).graphs[0].signatures["other"].outputs) == 3
    assert list(graphwright.inspect(model, signatures=["other"]).graphs[0].signatures) == ["other"]


def test_the_likely_ends_of_a_training_graph(tmp_path):
    def build():
        logits = v1.placeholder(tf.float32, [None, 4], "x") @ v1.get_variable("w", [4, 3])
        tf.argmax(logits, 1, name="answer")
        loss = tf.reduce_sum(logits * v1.placeholder(tf.float32, [None, 3], "target"), name="loss")
        v1.summary.scalar("progress", loss)
        v1.train.MomentumOptimizer(v1.placeholder(tf.float32, [], "rate"), 0.9).minimize(loss)

    (graph,) = graphwright.inspect(train(tmp_path / "model", build)).graphs
    assert [port.tensor for port in graph.inputs] == ["x:0", "target:0"]
    assert [(port.tensor, port.shape) for port in graph.outputs] == [
        ("answer:0", [None]),
        ("loss:0", []),
    ]


def test_custom_and_non_portable_ops(tmp_path):
    with tf.Graph().as_default() as graph:
        v1.py_func(abs, [v1.placeholder(tf.float32)], tf.float32, name="python")
    graph_def = graph.as_graph_def()
    graph_def.node.add(name="own\x1b[2J", op="MyOp", input=["python"])
    (path := tmp_path / "model.pb").write_bytes(graph_def.SerializeToString())
    (summary,) = graphwright.inspect(path).graphs
    assert (summary.custom_ops, summary.non_portable_ops) == (
        {"MyOp": 1},
        {"PyFunc": "it calls Python"},
    )
    for flags in (), ("--ir",):
        text = command("inspect", path, *flags).out
        assert "MyOp" in text and "own\\x1b[2J" in text and "\x1b" not in text


def test_the_ir_as_text(tmp_path):
    with tf.Graph().as_default() as graph:
        x = v1.placeholder(tf.float32, [None, 4], "x")
        with tf.control_dependencies([x]), tf.device("/cpu:0"):
            _, right = tf.raw_ops.Split(
                axis=tf.constant(1, name="axis"), value=x, num_split=2, name="halves"
            )
        tf.nn.leaky_relu(right, 0.5, "y")
    (path := tmp_path / "model.pb").write_bytes(graph.as_graph_def().SerializeToString())
    assert command("inspect", path, "--ir").out.splitlines() == [
        "graph {",
        "  %x = Placeholder() {_has_manual_control_dependencies: true, shape: [?,4]} : f32[?,4]",
        "  %axis = Const() {value: 1} after %x on /device:CPU:0 : i32[]",
        "  %halves = Split(%axis, %x) on /device:CPU:0 : f32[?,2], f32[?,2]",
        "  %y = LeakyRelu(%halves:1) {alpha: 0.5} : f32[?,2]",
        "}",
    ]
    w = weights(1, 4)
    text = command("inspect", export(tmp_path / "saved", lambda x: x * w, w), "--ir").out
    assert "(%x: f32[?,4], %mul_readvariableop_resource: resource[*]) {" in text
    assert "  return %Identity after %mul/ReadVariableOp\n" in text


def test_the_encoding_makes_no_difference(tmp_path):
    path = written(tmp_path / "model.pb")
    graph = v1.GraphDef.FromString(path.read_bytes())
    for node in graph.node:
        node.attr.pop("transpose_a", None)
        if node.name == "w":
            tensor = node.attr["value"].tensor
            values, tensor.tensor_content = tf.make_ndarray(tensor).ravel(), b""
            tensor.float_val.extend(values)
    graph.node.reverse()
    (tmp_path / "model.pbtxt").write_text(str(graph))
    finished = command("diff", path, tmp_path / "model.pbtxt")
    assert finished.status == 0 and "are the same" in finished.out


def test_each_kind_of_change_to_a_node(tmp_path):
    first, second = (
        written(tmp_path / "a.pb"),
        written(tmp_path / "b.pb", 2.5, extra=True, device="/cpu:0"),
    )
    finished = command("diff", first, second, "--json")
    found = json.loads(finished.out)
    assert finished.status == 1 and found["ops"]["Const"] == [3, 1] and "MatMul" not in found["ops"]
    assert (
        found["nodes"]["added"] == {"extra": "Tanh"} and found["nodes"]["removed"]["mul"] == "Mul"
    )
    assert found["nodes"]["changed"] == {
        "w": f"value differs by up to {abs(noise(0, 4, 300)).max() / 2:.3g}",
        "y": "inputs mul -> extra; device none -> /device:CPU:0; alpha 0.200000003 -> 0.25",
    }
    assert "nodes: 4 removed, 1 added, 2 changed\n- " in command("diff", first, second).out


def test_variables_signatures_and_functions_are_compared(tmp_path):
    w = weights(1, 4)
    model = export(tmp_path / "a", lambda x: tf.identity(x) * (w + 0), w)
    graphwright.optimize(model).save(tmp_path / "optimized")
    difference = graphwright.diff(model, tmp_path / "optimized")
    assert not difference.variables and not difference.signatures
    assert any("@__inference" in name for name in difference.nodes.removed)
    w.assign_add([1] * 4)
    difference = graphwright.diff(model, export(tmp_path / "b", lambda x: x[0] * w, w))
    assert list(difference.variables.changed) == ["held/0/.ATTRIBUTES/VARIABLE_VALUE"]
    assert list(difference.signatures.changed) == ["serving_default"] and difference.functions.added


def test_each_dumped_graph_runs_and_tensorboard_reads_it(tmp_path):
    source, output, dump = written(tmp_path / "model.pb"), tmp_path / "out.pb", tmp_path / "dump"
    for _ in range(2):
        assert command("optimize", source, "-o", output, "--dump", dump).status == 0
    files = sorted(dump.glob("*.pb"))
    assert [file.stem for file in files] == [
        "00_input",
        "01_pruning",
        "02_constfold",
        "03_arithmetic",
        "04_output",
    ]
    assert files[-1].read_bytes() == output.read_bytes() and not graphwright.diff(files[0], source)
    runs = EventMultiplexer().AddRunsFromDirectory(str(dump / "tensorboard")).Reload()
    want = run(v1.GraphDef.FromString(source.read_bytes()), ["y:0"], {"x:0": X})
    for file in files:
        graph = v1.GraphDef.FromString(file.read_bytes())
        assert_agree(run(graph, ["y:0"], {"x:0": X}), want)
        shown = runs.Graph(file.stem)
        assert [(n.name, n.op, n.input) for n in shown.node] == [
            (n.name, n.op, n.input) for n in graph.node
        ]
        assert shown.ByteSize() < graph.ByteSize() / 3


def test_functions_are_dumped_apart(tmp_path):
    w = weights(1, 4)
    graphwright.optimize(
        export(tmp_path / "model", lambda x: x * (tf.sin(1.0) + 2) * w, w), dump=tmp_path / "dump"
    )
    (file,) = (tmp_path / "dump").glob("functions/*signature_wrapper*/*_constfold.pb")
    ops = {node.op for node in v1.GraphDef.FromString(file.read_bytes()).node}
    assert {"_Arg", "Mul", "_Retval"} <= ops and "Sin" not in ops


@graphwright.register_pass("give_up")
class GiveUp(graphwright.CustomPass):
    def optimize(self, graph, context):
        raise ValueError("on purpose")


def test_a_failed_run_leaves_its_dump(tmp_path):
    config = {"optimizers": ["pruning", "give_up"], "fail_on_optimizer_errors": True}
    with pytest.raises(graphwright.OptimizationError):
        graphwright.optimize(written(tmp_path / "model.pb"), config, dump=tmp_path / "dump")
    assert sorted(file.name for file in (tmp_path / "dump").glob("*.pb")) == [
        "00_input.pb",
        "01_pruning.pb",
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dump=mine"], "neither an empty folder nor an earlier dump"),
        (["--dump=."], "would change the input"),
        (["--dump=out.pb"], "the dump must lie apart from the output"),
        (["--dump=d", "--report=d/r.html"], "the report must lie apart from the dump"),
        (["--dump=d", "--server=127.0.0.1:1"], "cannot follow a run on a --server"),
    ],
)
def test_a_dump_destroys_nothing(flags, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("mine")
    finished = command("optimize", written(tmp_path / "model.pb"), "-o", "out.pb", *flags)
    assert finished.status == 2 and message in finished.err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["mine", "model.pb", "notes.txt"]
