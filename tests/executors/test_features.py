"""The ops that prepare features: text, ragged and sparse tensors, tables and tf.Example."""

import jax
import keras
import numpy as np
import pytest
import tensorflow as tf

import graphwright
from graphwright.ir import Unsupported
from graphwright.ops import regex
from tests.executors import features
from tests.executors.features import TEXTS
from tests.support.executors import agrees, assert_agree, on
from tests.support.graphs import feed, noise
from tests.support.networks import built

raw, L = tf.raw_ops, keras.layers
BOTH = pytest.mark.parametrize("executor", ["numpy", "xla"])
PATTERNS = r"""
    a* b$ (?m)^|$ \b \d|\s \W+? . (?s).\z [^a] []a-] [\d-x] [[:punct:][:^print:]]
    \pL\P{Ll} [^\p{^N}] (?i)k|ß|[à-ü] ((?i)a)b (?U)(a|b)+ \Q.*\E {,2} \x{e9}|\101
    (?P<name>x)?b a{1,2}? (?=a) a*+ (a)\1 \Z [z-a] [a-\d] a{1001} [[:none:]] (a a) [a
""".split()  # noqa: SIM905


@pytest.mark.parametrize("pattern", PATTERNS)
def test_a_pattern_means_what_it_does_in_re2(pattern):
    try:
        want = raw.RegexFullMatch(input=TEXTS, pattern=pattern).numpy().tolist()
    except tf.errors.InvalidArgumentError:
        with pytest.raises(ValueError, match="is not valid"):
            regex.compiled(pattern.encode())
        return
    compiled = regex.compiled(pattern.encode())
    assert [regex.matches(compiled, text) for text in TEXTS] == want
    for rewrite in rb"<\0\\>", rb"\1", rb"<\n>":
        for is_global in True, False:
            want = tf.strings.regex_replace(TEXTS, pattern, rewrite, is_global).numpy().tolist()
            assert [regex.replaced(compiled, rewrite, is_global, text) for text in TEXTS] == want


def test_a_script_is_refused():
    with pytest.raises(Unsupported, match="scripts are not known"):
        regex.compiled(rb"\p{Greek}")


@BOTH
@pytest.mark.parametrize(
    "name", ["strings", "ragged", "sparse", "examples", "every_table", "suppressions"]
)
def test_results_are_tensorflows(executor, name):
    agrees(executor, getattr(features, name))


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (tf.io.FixedLenFeature([4], tf.int64), "example 1 lacks the feature 'ids'"),
        (tf.io.FixedLenFeature([], tf.int64, 0), "has 4 values"),
        (tf.io.FixedLenSequenceFeature([3], tf.int64, True), "has 4 values"),
        (tf.io.VarLenFeature(tf.float32), "does not hold f32"),
    ],
)
def test_an_example_that_does_not_fit_is_an_error(spec, message):
    def build():
        parsed = tf.io.parse_example(feed("s", features.EXAMPLES, object), {"ids": spec})
        return tf.nest.flatten(parsed, expand_composites=True)

    with pytest.raises(tf.errors.InvalidArgumentError):
        (network := built(build)).run()
    with pytest.raises(graphwright.RunError, match=message):
        on("numpy", network)


def test_an_exported_keras_model_prepares_its_features(tmp_path):
    lines = np.array([b"The quick, brown fox!", "Été; THE end.".encode(), b"", b"fox  fox"], object)
    layers = [L.TextVectorization(output_sequence_length=3), L.TextVectorization(split="character")]
    layers.append(L.TextVectorization(output_mode="count", ngrams=2))
    for layer in layers:
        layer.set_vocabulary(["the", "fox", "fox fox", "e"])
    layers.append(L.StringLookup(vocabulary=["fox  fox"], idf_weights=[2.0], output_mode="tf_idf"))
    x, layers = keras.Input((1,), dtype="string", name="x"), [*layers, L.Hashing(7, salt=3)]
    model = keras.Model(x, {f"y{k}": layer(x) for k, layer in enumerate(layers)})
    model.export(str(tmp_path), verbose=False)
    want = {key: y.numpy() for key, y in model(tf.constant(lines[:, None])).items()}
    for executor in "numpy", "xla":
        with graphwright.Runtime(executor).load(tmp_path, signature="serve") as session:
            got = session.run({"x": lines[:, None]}, want)
        assert_agree(list(map(np.asarray, got)), list(want.values()))


def test_saved_tables_are_compiled_into_a_function_that_cannot_change_them(tmp_path):
    module, lookup, keys = tf.Module(), tf.lookup.experimental, np.int64([7, -(2**31), 0])
    module.tables = [
        lookup.MutableHashTable(tf.int64, tf.float32, [8, 9]),
        lookup.DenseHashTable(tf.int64, tf.float32, [8, 9], -1, -2, 8),
    ]
    for table in module.tables:
        table.insert(keys, noise(0, 3, 2))
        table.remove(keys[2:])

    def find(x):
        return {"y": tf.stack([table.lookup(x) for table in module.tables])}

    def forget(x):
        module.tables[1].remove(x)
        return find(x)

    spec = [tf.TensorSpec([None], tf.int64, "x")]
    signatures = {f.__name__: tf.function(f, spec) for f in (find, forget)}
    tf.saved_model.save(module, str(tmp_path), signatures)
    function = graphwright.to_jax(tmp_path, ["x"], ["y"], signature="find")
    exported = jax.export.export(jax.jit(function))(np.int32(keys))
    np.testing.assert_array_equal(exported.call(np.int32(keys))[0], find(keys)["y"])
    with pytest.raises(graphwright.InputError, match="changes a table"):
        graphwright.to_jax(tmp_path, ["x"], ["y"], signature="forget")(keys)


def test_a_lookup_of_integers_compiles_with_its_histogram():
    ids, layer = (
        np.int32([[3, 7, 3], [9, 9, 0]]),
        L.IntegerLookup(vocabulary=[3, 9], output_mode="count"),
    )
    function = graphwright.to_jax(tf.function(layer), check_indices=False)
    np.testing.assert_array_equal(jax.jit(function)(ids), layer(ids))
