"""The ops that rearrange, index and reduce tensors."""

import numpy as np
import pytest
import tensorflow as tf

from tests.executors.edges import oracle, tensors
from tests.onnx.oracle import both, compare, exported
from tests.onnx.tensor_cases import IRREGULAR, MOVING, OF_FLOATS, REDUCING, without
from tests.support import engines


def only(cases, names):
    return {name: cases[name] for name in names.split()}


ANY_TYPE = only(
    MOVING,
    "ZerosLike Pad PadV2 Tile Fill subscripts Select GatherV2 GatherV2_by_rows GatherNd OneHot "
    "MirrorPad_by_data TensorScatterUpdate DynamicStitch DynamicPartition Unique ReverseV2",
)
COMBINING = only(
    REDUCING, "Sum Prod Mean Max Min ArgMax Cumsum Cumprod TopKV2 UnsortedSegmentSum SegmentMax"
)
SCATTERING = "SegmentMax UnsortedSegmentSum RaggedTensorToTensor"
FAMILIES = {
    "moving": (without(MOVING, "GatherNd_whole"), "f32"),
    "reducing": (REDUCING | OF_FLOATS, "f32"),
    "irregular": (IRREGULAR, "f32"),
    "doubles": (only(OF_FLOATS, "Softmax LogSoftmax MatrixDeterminant MatrixInverse"), "f64"),
    "halves": (COMBINING, "f16"),
    "strings": (ANY_TYPE, "string"),
    "booleans": (ANY_TYPE, "bool"),
    "integers": (COMBINING, "i32"),
    "long_integers": (COMBINING | only(REDUCING, "einsums Range long_search"), "i64"),
    "short_integers": (COMBINING, "i16"),
    "unsigned": (COMBINING | only(MOVING, "Select MatrixBandPart Unique"), "u64"),
}
REJECTED = {("moving", 0): {"MirrorPad", "Reverse"}, ("reducing", 0): {"UnravelIndex"}}
ALSO_EMPTY = ["moving", "reducing", "irregular", "long_integers", "short_integers"]


@pytest.mark.parametrize(
    ("family", "size"), [*((name, 3) for name in FAMILIES), *((name, 0) for name in ALSO_EMPTY)]
)
def test_results_are_tensorflows(family, size):
    cases, dtype = FAMILIES[family]
    assert compare(cases, size, dtype) == ({}, set(), REJECTED.get((family, size), set()))


def test_known_sizes_at_the_oldest_opset():
    cases = without(MOVING | COMBINING, SCATTERING)
    assert compare(cases, 3, opset=14, is_sized=True) == ({}, set(), set())


def test_scatters_that_combine_need_later_opsets():
    cases = only(MOVING | COMBINING, SCATTERING)
    assert compare(cases, 3, opset=15).refused == set(cases)
    assert compare(cases, 3, opset=16) == ({}, {"SegmentMax"}, set())


def test_what_depends_on_the_inputs_and_cannot_is_refused():
    cases = {
        "order": lambda x: tf.transpose(x(2, 2), x.given([1, 0])),
        "rank": lambda x: tf.linalg.diag_part(x(4, 4), k=x.given([0, 1])),
        "ragged_rows": lambda x: (
            tf.map_fn(
                tf.identity, tf.RaggedTensor.from_tensor(x(2, 2, 2), ragged_rank=2)
            ).flat_values
        ),
        "bits": lambda x: tf.bitcast(x(2), tf.int32),
    }
    assert compare(cases, 3) == ({}, set(cases), set())


BAD = without(tensors.BAD, "Slice MirrorPad CropAndResize MatrixSolveLs SelfAdjointEigV2") | {
    "GatherNd_negative": lambda x: tf.gather_nd(x(3, 2), x.given([[0, -1]])),
    "ScatterNd_into_next_row": lambda x: tf.scatter_nd(x.given([[0, 3]]), x(1), [2, 3]),
    "DynamicPartition": lambda x: tf.dynamic_partition(x(1), x.given([2]), 2),
    "MatrixInverse": lambda x: tf.linalg.inv(x(2, 2) * 0),
}


@pytest.mark.parametrize("name", BAD)
def test_what_tensorflow_rejects_fails(name):
    graph, (case,) = oracle.build({name: BAD[name]}, 3, "f32")
    model = engines.exported(graph.as_graph_def(), fetches=[y.name for y in case.outputs])
    session = engines.session_of(model)
    with pytest.raises(Exception, match="while running"):
        engines.run(session, oracle.feeds_of([case], 0))


def test_threads_lose_no_update():
    ids = np.zeros(200_000, np.int32)

    def build(ids):
        return [tf.math.bincount(ids + n) for n in range(6)]

    for got, want in both(build, ids, intra_op_num_threads=4):
        np.testing.assert_array_equal(got, want)


WEIGHTS = np.ones((4, 2, 3), np.float32)


@pytest.mark.parametrize(
    ("build", "operators"),
    [
        (lambda x: tf.reshape(x, [tf.shape(x)[0], -1]), "Reshape"),
        (lambda x: x[:, 1:, ::2], "Slice"),
        (lambda x: x[:, -1], "Gather"),
        (lambda x: tf.reduce_mean(x, -1), "ReduceMean"),
        (lambda x: tf.clip_by_value(x, -1, 1), "Clip"),
        (lambda x: tf.sqrt(tf.sigmoid(x) + 1), "Sigmoid Add Sqrt"),
        (lambda x: tf.einsum("abc,adc->adb", x, x), "Transpose MatMul"),
        (lambda x: tf.gather(WEIGHTS, tf.math.top_k(x).indices[:, 0]), "TopK Cast Gather Gather"),
    ],
)
def test_everyday_ops_become_the_usual_operators(build, operators):
    model, *_ = exported(build, np.ones((2, 5, 4), np.float32))
    assert [op for op in engines.op_types(model.graph) if op != "Identity"] == operators.split()


def test_an_export_has_the_same_bytes_each_time():
    graph, cases = oracle.build(
        only(MOVING, "Reshape_by_sizes blocks_by_data subscripts"), 3, "f32"
    )
    fetches = [y.name for case in cases for y in case.outputs]
    first, second = (engines.exported(graph.as_graph_def(), fetches=fetches) for _ in range(2))
    assert first.SerializeToString() == second.SerializeToString()
