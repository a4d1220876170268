"""Nothing that runs a graph of its own accord lets it act outside the session."""

import re
from pathlib import Path

import pytest
import tensorflow as tf
from google.protobuf import text_format

import graphwright
from graphwright import Check
from graphwright.ops import make, signatures
from graphwright.support.errors import RunError
from tests.support.graphs import feed, v1
from tests.support.networks import built
from tests.support.structure import not_inlined

raw = tf.raw_ops

OUTSIDE = re.compile(
    r"File|Save|Restore|Checkpoint|PyFunc|^Generator|Writer|^Write|Reader|Rpc|Sql"
    r"|Snapshot.|^Cache|Dump|^Debug(?!Gradient)|Service|Abort|CustomCall|Module|Mlir|Remote|FromGraph"
    r"|TFRecord|LMDB|CSVDataset|TextLine|^Load|Serialize.*Iterator|[IO][nu]t?feed|TPUEmbedding"
)
POINTS_OUTSIDE = re.compile(
    r"file|path|(^|_)dir$|url|uri$|address|prefix|^token$|module|_source$|output_stream|region_name"
)
REVIEWED = {
    # They read a vocabulary.
    "InitializeTableFromTextFile",
    "InitializeTableFromTextFileV2",
    # They only format a name.
    "ShardedFilename",
    "ShardedFilespec",
}


def allowed_ops():
    """Those that are harmless whatever their attributes say."""
    known = {name: signatures.signature(name) for name in signatures.names()}
    return {k: x for k, x in known.items() if make(k, dict.fromkeys(x.attr_kinds)).is_harmless}


def test_no_allowed_op_of_the_registry_has_a_way_out():
    suspects = set()
    for name, signature in allowed_ops().items():
        texts = [key for key, kind in signature.attr_kinds.items() if "string" in kind]
        texts += [argument.name for argument in signature.inputs if str(argument.dtype) == "string"]
        if OUTSIDE.search(name) or any(map(POINTS_OUTSIDE.search, texts)):
            suspects.add(name)
    assert suspects == REVIEWED


def test_the_ops_of_training_and_tables_are_allowed():
    usual = re.compile(r"(Resource)?(Apply|Scatter)|Assign(?!.*Xla)|LookupTable|TensorArray")
    names = {name for name in signatures.names() if usual.match(name)}
    assert len(names) > 80 and names <= allowed_ops().keys()
    assert not make("Mystery", {}).is_harmless


def write(path):
    return tf.io.write_file(path, "text")


def records():
    return raw.TensorSliceDataset(components=[["a"]], output_shapes=[[]])


def count(dataset):
    return dataset.reduce(0, lambda n, _: n + 1)


def written_while_mapping(path):
    def passing(x):
        with tf.control_dependencies([write(path)]):
            return x + 1

    return count(tf.data.Dataset.range(2).map(passing))


def before_a_variable(path):
    """No fetch needs the variable, but setting it does."""
    with tf.control_dependencies([write(path)]):
        raw.VarHandleOp(dtype=tf.float32, shape=[], shared_name="v")
    return tf.no_op()


def touch(path):
    return lambda: Path(path).touch() or 0


ACTS = {
    "WriteFile": write,
    "ExperimentalDatasetToTFRecord": lambda path: raw.ExperimentalDatasetToTFRecord(
        input_dataset=records(), filename=path, compression_type=""
    ),
    "PrintV2": lambda path: tf.print("text", output_stream=f"file://{path}"),
    "SaveV2": lambda path: raw.SaveV2(
        prefix=path, tensor_names=["a"], shape_and_slices=[""], tensors=[1.0]
    ),
    "PyFuncStateless": lambda path: v1.py_func(touch(path), [], tf.int64, stateful=False),
    "CacheDataset": lambda path: count(tf.data.Dataset.range(2).cache(path)),
    "WriteFile in a function": lambda path: not_inlined(lambda x: (write(path), x)[1])(
        tf.constant(1.0)
    ),
    "WriteFile in a dataset": written_while_mapping,
    "WriteFile before a variable": before_a_variable,
}


def acting(act, folder):
    def build():
        with tf.control_dependencies([act(str(folder / "made"))]):
            return feed("x", [1, 2]) + 1

    return built(build)


@pytest.mark.parametrize("name", ACTS)
def test_neither_model_acts(name, tmp_path):
    acts, quiet = acting(ACTS[name], tmp_path), built(lambda: feed("x", [1, 2]) + 1)
    for first, second in (acts, quiet), (quiet, acts):
        found = graphwright.verify(first.graph_def, second.graph_def, fetches=["out0"])
        assert name.split()[0] in found.uncompared["out0"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", [name for name in ACTS if not name.startswith("PyFunc")])
def test_it_acts_if_allowed(name, tmp_path):
    acts = acting(ACTS[name], tmp_path).graph_def
    assert graphwright.verify(acts, acts, Check(allow_side_effects=True), fetches=["out0"]).passed
    assert list(tmp_path.iterdir())


def test_an_initializer_does_not_act(tmp_path):
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [2])
        signature = v1.saved_model.predict_signature_def({"x": x}, {"y": x + 1})
        builder = v1.saved_model.Builder(str(tmp_path / "model"))
        main = write(str(tmp_path / "made"))
        builder.add_meta_graph_and_variables(session, ["serve"], {"s": signature}, main_op=main)
        builder.save()
    found = graphwright.optimize(tmp_path / "model", verify=True).verdict
    assert "WriteFile" in str(found.uncompared) and not (tmp_path / "made").exists()


def test_attributes_in_a_polymorphic_function_are_not_taken_for_their_defaults(tmp_path):
    text = f"""
    node {{ name: "x" op: "Placeholder" attr {{ key: "dtype" value {{ type: DT_STRING }} }}
            attr {{ key: "shape" value {{ shape {{ }} }} }} }}
    node {{ name: "y" op: "Log2File" input: "x" attr {{ key: "T" value {{ type: DT_STRING }} }} }}
    library {{ function {{
      signature {{ name: "Log2File" input_arg {{ name: "x" type_attr: "T" }}
        output_arg {{ name: "y" type_attr: "T" }} attr {{ name: "T" type: "type" }} }}
      node_def {{ name: "print" op: "PrintV2" input: "x"
        attr {{ key: "output_stream" value {{ s: "file://{tmp_path}/made" }} }} }}
      ret {{ key: "y" value: "x" }} }} }}"""
    graph = text_format.Parse(text, v1.GraphDef())
    found = graphwright.verify(graph, graph, fetches=["y"])
    assert "PrintV2, which may act outside" in found.uncompared["y"]


def test_tuning_does_not_act(tmp_path):
    acts = acting(ACTS["ExperimentalDatasetToTFRecord"], tmp_path)
    with pytest.raises(RunError, match="allow-side-effects"):
        graphwright.tune(acts.graph_def, fetches=acts.fetches, seconds=1)
    assert not list(tmp_path.iterdir())


def test_tables_and_datasets_in_memory_need_no_permission():
    def build():
        pairs = tf.lookup.KeyValueTensorInitializer([0, 1, 2], [5.0, 6.0, 7.0])
        table = tf.lookup.StaticHashTable(pairs, 0.0)
        rows = tf.data.Dataset.range(9).shuffle(3, seed=1).map(lambda i: i + 1).batch(2)
        found = table.lookup(feed("ids", [0] * 8, "int32")) + tf.cast(count(rows), tf.float32)
        v1.tables_initializer("tables")
        return found

    graph = built(build).graph_def
    assert graphwright.verify(graph, graph, fetches=["out0", "tables"]).passed
