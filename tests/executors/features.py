"""Graphs that prepare features: text, ragged and sparse tensors, tables, tf.Example and boxes."""

import numpy as np
import tensorflow as tf

from tests.executors.edges.oracle import RawOp
from tests.support.graphs import feed, noise

raw = tf.raw_ops
TEXTS = [text.encode() for text in ("", "ab Ab1\nb\n", "É é,ßẞ \u212a٣", "a.*-]_\v\t{,2}")]
TEXTS += [b"a\xffb\xe2\x84"]


def strings():
    x = feed("s", TEXTS, object)
    words = feed("w", [bytes(range(100, 100 + n)) for n in range(18)], object)
    codes = feed("c", [65, 0x1F600, -1, 0xD800, 0x110000, 0xFFFF], np.int32)
    return [
        tf.strings.regex_full_match(x, r"(?s)\w.*"),
        raw.RegexReplace(input=x, pattern="(a)(b)", rewrite=r"\2\1"),
        tf.strings.to_hash_bucket(words, 2**62),
        tf.strings.to_hash_bucket_strong(words, 2**62, [7, -3]),
        [tf.strings.substr(x[1:4], [1, -3, 0], [2, 9, -1], unit=k) for k in ("BYTE", "UTF8_CHAR")],
        [
            list(RawOp("UnicodeDecodeWithOffsets")(x, "UTF-8", errors, 63, True))
            for errors in ("replace", "ignore")
        ],
        [RawOp("UnicodeEncode")(codes, [0, 2, 2, 6], name) for name in ("UTF-8", "UTF-16-BE")],
    ]


def ragged():
    splits = [feed("a", [0, 2, 2, 3], np.int64), feed("b", [0, 1, 1, 4], np.int64)]
    values, pad = feed("x", np.arange(8).reshape(4, 2)), RawOp("RaggedTensorToTensor")
    nested = tf.RaggedTensor.from_nested_value_rowids(values, [[0, 0, 2], [0, 2, 2, 2]], [4, 3])
    return [
        [
            pad(shape, values, [8.0, 9.0], splits, ["ROW_SPLITS"] * 2)
            for shape in (-1, [4, 1, -1, 2])
        ],
        nested.to_tensor(7),
        list(RawOp("RaggedTensorToSparse")(splits, values)),
        [
            list(RawOp("RaggedGather")(splits, values, where, np.ndim(where) + 1))
            for where in (2, [[2, 0, 1], [1, 1, 0]])
        ],
        list(RawOp("RaggedRange")([0, 5, 7], feed("i", 4, np.int32), [3, 1, -2])),
        list(RawOp("RaggedRange")(feed("f", [0.3, 2]), 1.0, [0.1, -0.5])),
        RawOp("RaggedBincount")(splits[1], [1, 0, 7, 0], 2, values[:, 1]),
    ]


def sparse():
    where = feed("i", [[0, 1], [0, 3], [2, 0]], np.int64)
    x = where, feed("x", [1, 2, 3]), np.int64([4, 5])
    ids = tf.SparseTensor(where, np.int64([-1, 2**40, 1]), x[2])
    words = feed("s", [[b"a", b"b"]] * 4, object)
    rows = feed("w", noise(0, 3, 2))
    crosses = tf.sparse.cross([ids, words]), tf.sparse.cross_hashed([words, ids])
    return [
        list(RawOp("SparseReorder")(where[::-1], *x[1:])),
        list(RawOp("SparseSlice")(*x, [0, 1], [2, 9])),
        list(RawOp("SparseConcat")(*([part] * 2 for part in x), -1)),
        [RawOp("SparseReduceSum")(*x, *rest) for rest in ((-1,), ([0, 1], True))],
        RawOp("SparseTensorDenseAdd")(*x, tf.ones([4, 5])),
        RawOp("SparseBincount")(where, [1, 1, 7], x[2], 2, x[1]),
        list(RawOp("SparseCountSparseOutput")(where, [1, 1, 7], x[2], x[1], False, 9)),
        list(RawOp("DenseCountSparseOutput")(where[:, 1], np.int64([]), True, maxlength=3)),
        tf.convert_to_tensor(
            tf.gradients(
                tf.nn.safe_embedding_lookup_sparse(rows, ids.with_values(where[:, 1] % 2)) ** 2,
                rows,
            )[0]
        ),
        list(RawOp("SparseFillEmptyRowsGrad")([2, 0], x[1])),
        RawOp("UnsortedSegmentJoin")(words, [2, 0, 2, 2], 3, "+"),
        [[y.indices, y.values, y.dense_shape] for y in crosses],
        list(RawOp("UniqueWithCountsV2")(feed("u", [[1, 2, 1], [3, 4, 3]]), [-1])),
    ]


def _example(**lists):
    kinds = {bytes: "bytes_list", float: "float_list", int: "int64_list"}
    each = {k: {kinds[type(x[0])]: {"value": x}} if x else {} for k, x in lists.items()}
    return tf.train.Example(features={"feature": each}).SerializeToString()


EXAMPLES = [
    _example(ids=[1, -(2**63), 300, 4], weight=[0.5, 2.0], word=[b"\0a"]),
    b"",
    _example(ids=[9], word=[]) + _example(ids=[7, 8]),
]


def examples():
    x, io = feed("s", EXAMPLES, object), tf.io
    specs = [
        {
            "ids": io.FixedLenSequenceFeature([2], tf.int64, True, -1),
            "weight": io.FixedLenFeature([1, 2], tf.float32, [[3, 4]]),
            "word": io.FixedLenFeature([], tf.string, "?"),
        },
        {
            "ids": io.RaggedFeature(tf.int64),
            "weight": io.VarLenFeature(tf.float32),
            "word": io.VarLenFeature(tf.string),
        },
    ]
    parsed = [io.parse_example(given, spec) for spec in specs for given in (x, x[0], x[:0])]
    keys, layout = (["ids"], ["weight"]), ([tf.int64], [[2]])
    older = [
        RawOp("ParseExample")(x, [], *keys, [[3.0, 4.0]], *layout),
        RawOp("ParseSingleExample")(x[0], [[3.0, 4.0]], 1, *keys, *layout),
    ]
    return tf.nest.flatten([parsed, older], expand_composites=True)


def tables():
    lookup, keys = tf.lookup.experimental, feed("k", [[3, 4], [5, 6], [3, 7]], np.int64)
    words, rows = tf.as_string(keys[:, 1]), feed("x", [[1, 2], [3, 4], [5, 6]])
    pairs = [
        (lookup.MutableHashTable(tf.string, tf.float32, [8, 9]), words),
        (lookup.DenseHashTable(tf.int64, tf.float32, [8, 9], [0, 0], [0, 1], 4), keys),
        (
            lookup.DenseHashTable(
                tf.string, tf.float32, [8, 9], "", "-", experimental_is_anonymous=True
            ),
            words,
        ),
    ]
    results = []
    for table, given in pairs:
        with tf.control_dependencies([before := table.lookup(given)]):
            inserted = table.insert(given, before + rows)
        with tf.control_dependencies([inserted]):
            removed = table.remove(given[1:2])
        with tf.control_dependencies([removed]):
            results += [before, table.lookup(given), table.size()]
    return results


def every_table():
    """Each version of each op. Exported entries are in no order, so they are summed."""
    keys, results = np.int64([3, 2**40]), []
    for kind in (
        "HashTable",
        "MutableHashTable",
        "MutableHashTableOfTensors",
        "MutableDenseHashTable",
    ):
        for name in (kind, f"{kind}V2", f"Anonymous{kind}")["Dense" in kind :]:

            def op(stem, *operands, version="V2" * (name != kind)):
                return RawOp(stem + version)(*operands)

            marks = {
                "empty_key": np.int64(-1),
                "deleted_key": np.int64(-2),
                "initial_num_buckets": 4,
            }
            attrs = marks if "Dense" in kind else {"key_dtype": tf.int64}
            attrs |= {"value_shape": [1]} if "Tensors" in kind else {}
            table, values = (
                RawOp(name)(**attrs, value_dtype=tf.int64),
                keys[:, None] if "Tensors" in kind else keys,
            )
            filler = "InitializeTable" if kind == "HashTable" else "LookupTableImport"
            filled = op(
                "LookupTableInsert" if "Dense" in kind or "Tensors" in kind else filler,
                table,
                keys,
                values,
            )
            with tf.control_dependencies([filled]):
                exported = op("LookupTableExport", table, tf.int64, tf.int64)
                results += [op("LookupTableSize", table), *map(tf.reduce_sum, exported)]
                results.append(op("LookupTableFind", table, np.int64([4, 3]), values[1]))
    return results, tables()


def suppressions():
    given = feed("b", np.abs(noise(0, 30, 4))), feed("s", noise(1, 30)), 9
    limits = [0.2], [0.2], [0.2, -0.5], [0.2, 0.5], [0.2, -0.5, 0.3, True]
    versions = zip(("", "V2", "V3", "V4", "V5"), limits, strict=True)
    found = [RawOp(f"NonMaxSuppression{version}")(*given, *rest) for version, rest in versions]
    table = feed("t", np.abs(noise(2, 30, 30)))
    return found, RawOp("NonMaxSuppressionWithOverlaps")(table, *given[1:], 0.7, -0.5)
