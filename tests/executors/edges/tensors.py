"""Cases for the ops that rearrange, index and reduce tensors, and for layers."""

import numpy as np
import tensorflow as tf

from tests.executors.edges.oracle import RawOp, each
from tests.support.graphs import v1

raw = tf.raw_ops
IDS = [2, 0, 2]
PLACES = [[1], [0], [1]]


def backward(case):
    """The case's gradient graph, which has the ops that TensorFlow computes gradients with."""

    def build(x):
        y = tf.nest.flatten(case(x.forward_only().any_zero()))[0]
        sources = [s for s in map(y.graph.get_tensor_by_name, x.feeds) if s.dtype.is_floating]
        found = tf.gradients(y, sources, x(*y.shape) if y.shape.is_fully_defined() else y)
        return [tf.convert_to_tensor(dx) for dx in found if dx is not None]

    return build


def with_backward(cases):
    return cases | {f"{name}_backward": backward(case) for name, case in cases.items()}


MOVING = {
    **each(
        "Identity Snapshot DeepCopy GuaranteeConst StopGradient ZerosLike OnesLike",
        lambda x, op: op(x(x.n, 2)),
    ),
    **each("Shape Size Rank", lambda x, op: op(input=x(x.n, 2))),
    "ShapeN": lambda x: raw.ShapeN(input=[x(x.n), x()], out_type=tf.int64),
    "IdentityN": lambda x: raw.IdentityN(input=[x(x.n), x()]),
    "PlaceholderWithDefault": lambda x: v1.placeholder_with_default(x(x.n), [None]),
    "EnsureShape": lambda x: tf.ensure_shape(x(x.n, 2), [None, 2]),
    "Reshape": lambda x: [tf.reshape(x(x.n, 4), shape) for shape in ([-1, 2], [x.n, -1], [-1])],
    "Squeeze": lambda x: [tf.squeeze(x(1, x.n, 1), axes) for axes in (None, [-1])],
    "ExpandDims": lambda x: tf.expand_dims(x(x.n), -1),
    **each("Transpose ConjugateTranspose", lambda x, op: op(x=x(x.n, 2, 3), perm=[2, 0, 1])),
    "Pack": lambda x: tf.stack([x(x.n), x(x.n)], -1),
    "Unpack": lambda x: tf.unstack(x(x.n, 2), axis=-1),
    "Concat": lambda x: raw.Concat(concat_dim=0, values=[x(x.n, 2), x(1, 2)]),
    "ConcatV2": lambda x: tf.concat([x(2, x.n), x(2, 0), x(2, x.n)], -1),
    "Split": lambda x: tf.split(x(2, 2 * x.n), 2, -1),
    "SplitV": lambda x: tf.split(x(x.n + 1, 2), [0, -1, 1]),
    "Slice": lambda x: [
        tf.slice(x(x.n, 3), [x.n, 1], [0, -1]),
        tf.slice(x(x.n, 3), x.given([0, 1]), [x.n, 2]),
    ],
    "StridedSlice": lambda x: [
        x(x.n, 3)[::-2, None, -9:9],
        x(x.n, 3)[5:1],
        x(x.n, 3)[..., x.given(-3)],
    ],
    "StridedSliceGrad": lambda x: raw.StridedSliceGrad(
        shape=[x.n, 3], begin=[0, 2], end=[9, -9], strides=[1, -2], dy=x(x.n, 2)
    ),
    "Pad": lambda x: tf.pad(x(x.n, 2), [[1, 0], [0, 2]]),
    "PadV2": lambda x: raw.PadV2(input=x(x.n, 2), paddings=[[1, 0], [0, 2]], constant_values=x()),
    "MirrorPad": lambda x: [
        tf.pad(x(x.n, 3), [[0, 0], [2, 1]], mode) for mode in ("REFLECT", "SYMMETRIC")
    ],
    "Fill": lambda x: tf.fill([x.n, 2], x()),
    "BroadcastTo": lambda x: tf.broadcast_to(x(1, 2), [2, x.n, 2]),
    "Tile": lambda x: [tf.tile(x(x.n, 2), [2, 1]), tf.tile(x(2), [x.n])],
    "OneHot": lambda x: [
        raw.OneHot(indices=x.rows([-1, 1, 7]), depth=depth, on_value=x(), off_value=x(), axis=0)
        for depth in (0, 2)
    ],
    "ReverseV2": lambda x: [tf.reverse(x(x.n, 2), axes) for axes in ([0, -1], np.int32([]))],
    "Roll": lambda x: tf.roll(x(x.n, 4), x.given([-7, 1, 2]), [0, 1, -1]),
    "InvertPermutation": lambda x: tf.math.invert_permutation(x.rows([2, 0, 1])),
    "ReverseSequence": lambda x: tf.reverse_sequence(x(x.n, 3), x.rows([0, 3, 2]), 1, 0),
    "MatrixBandPart": lambda x: [tf.linalg.band_part(x(x.n, 3, 2), *k) for k in ((0, -1), (1, 0))],
    "Diag": lambda x: raw.Diag(diagonal=x(x.n)),
    "DiagPart": lambda x: raw.DiagPart(input=x(x.n, x.n)),
    "MatrixDiagV3": lambda x: tf.linalg.diag(x(x.n, 2), k=-1, padding_value=x()),
    "RaggedTensorToTensor": lambda x: tf.RaggedTensor.from_row_splits(
        x(x.n, 2), x.given(np.minimum([0, 1, 1, 3], x.n), "i64"), validate=False
    ).to_tensor(x(), shape=[4, 2, 2]),
    "SpaceToBatchND": lambda x: tf.space_to_batch(x(x.n, 3, 2), [2], [[1, 0]]),
    "BatchToSpaceND": lambda x: tf.batch_to_space(x(2 * x.n, 2, 1), [2], [[1, 0]]),
    "SpaceToDepth": lambda x: tf.nn.space_to_depth(x(x.n, 2, 4, 1), 2),
    "DepthToSpace": lambda x: tf.nn.depth_to_space(x(x.n, 1, 2, 4), 2),
    "Select": lambda x: [
        raw.Select(condition=x(*s, dtype="bool"), x=x(x.n, 2), y=x(x.n, 2)) for s in ((), (x.n,))
    ],
    "SelectV2": lambda x: tf.where(x(x.n, 1, dtype="bool"), x(2), x()),
    "Gather": lambda x: raw.Gather(params=x(x.n, 2), indices=x.rows(IDS)),
    "GatherV2": lambda x: [
        tf.gather(x(2, x.n), x.rows(IDS), axis=-1),
        tf.gather(x(x.n, 3), x.given([IDS]), axis=1),
    ],
    "GatherV2_of_nothing": lambda x: [
        tf.gather(x(2, x.n, 3), x.given(np.zeros((2, 0))), axis=1),
        tf.gather(x(0, x.n), x.given([1]), axis=1),
    ],
    "GatherV2_batched": lambda x: tf.gather(x(x.n, 2, 2), x.rows(PLACES), axis=2, batch_dims=1),
    "GatherNd": lambda x: tf.gather_nd(x(x.n, 2), x.rows(PLACES)),
    "GatherNd_whole": lambda x: tf.gather_nd(x(2), x.given(np.zeros((x.n, 0)))),
    "TensorScatterUpdate": lambda x: tf.tensor_scatter_nd_update(
        x(x.n, 2), x.rows(PLACES), x(x.n, 2)
    ),
    "SparseToDense": lambda x: raw.SparseToDense(
        sparse_indices=x.rows([[0], [2], [3]]),
        output_shape=[2 * x.n],
        sparse_values=x(x.n),
        default_value=x(),
    ),
    **each(
        "DynamicStitch",
        lambda x, op: op(
            indices=[np.int32([1, 0, 1])[: x.n], np.int32([2, 0, 3])[: x.n]],
            data=[x(x.n, 2), x(x.n, 2)],
        ),
    ),
    "ParallelDynamicStitch": lambda x: raw.ParallelDynamicStitch(
        indices=[np.int32([1, 3, 2])[: x.n], [0]], data=[x(x.n), x(1)]
    ),
}


def _scans(x, op):
    flags = (False, False), (True, True)
    return [op(x=x(2, x.n), axis=-1, exclusive=e, reverse=r) for e, r in flags]


def _reductions(x, op):
    return [op(input=x(x.n, 4), axis=axes) for axes in (0, -1, [0, 1], np.int32([]))]


def _sparse_segments(x, op):
    count = {"num_segments": 4} if "Num" in op.name else {}
    return op(
        data=x.any_zero()(x.n, 2),
        indices=x.rows(IDS),
        segment_ids=np.int32([0, 2, 2])[: x.n],
        **count,
    )


SPARSE = "SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN "
REDUCING = {
    **each("Sum Prod Mean Max Min", _reductions),
    **each("All Any", lambda x, op: op(input=x(x.n, 2, dtype="bool"), axis=0, keep_dims=True)),
    **each("ArgMax ArgMin", lambda x, op: op(input=x(x.n, 4), dimension=-1)),
    **each("Cumsum Cumprod", _scans),
    "AddN": lambda x: tf.add_n([x(x.n), x(x.n), x(x.n)]),
    "AccumulateNV2": lambda x: raw.AccumulateNV2(inputs=[x.any_zero()(x.n), x(x.n)], shape=[x.n]),
    **each("InTopK InTopKV2", lambda x, op: op(x(x.n, 4), x.rows([-1, 1, 3]), 2)),
    "Bincount": lambda x: raw.Bincount(arr=x.any_zero().rows([2, 7, 2]), size=4, weights=x(x.n)),
    "DenseBincount": lambda x: raw.DenseBincount(
        input=x.rows([[0, 1], [1, 1], [7, 0]]), size=2, weights=x(0), binary_output=True
    ),
    "TopKV2": lambda x: [list(tf.math.top_k(x.finite()(x.n, 5), k)) for k in (0, 3)],
    **each(
        "TensorScatterAdd TensorScatterSub TensorScatterMin TensorScatterMax",
        lambda x, op: op(
            tensor=x.finite().any_zero()(x.n, 2), indices=x.rows(PLACES), updates=x(x.n, 2)
        ),
    ),
    "ScatterNd": lambda x: tf.scatter_nd(x.rows(PLACES), x(x.n, 2), [x.n, 2]),
    **each(
        "UnsortedSegmentSum UnsortedSegmentProd UnsortedSegmentMax UnsortedSegmentMin",
        lambda x, op: [
            op(data=x.any_zero()(x.n, 4), segment_ids=x.rows(ids), num_segments=x.n)
            for ids in (IDS, [1, -1, 1])
        ],
    ),
    **each(
        "SegmentSum SegmentMean SegmentMax SegmentMin",
        lambda x, op: op(data=x.any_zero()(x.n, 4), segment_ids=np.int32([0, 2, 2])[: x.n]),
    ),
    "Bucketize": lambda x: raw.Bucketize(input=x(x.n, 4), boundaries=[-1, 0, 0, 1]),
    **each(
        "LowerBound UpperBound",
        lambda x, op: op(sorted_inputs=x.given([[-1, 0, 1][: x.n]], x.dtype), values=x(1, 9)),
    ),
    "Bitcast": lambda x: [tf.bitcast(x(x.n), tf.uint8), tf.bitcast(x(x.n, 2), tf.int64)],
    "MatMul": lambda x: [
        tf.matmul(x.any_zero()(x.n, 2), x(x.n, 4), True),
        tf.matmul(x(x.n, 2), x(4, 2), False, True),
    ],
    "BatchMatMul": lambda x: raw.BatchMatMul(x=x.any_zero()(2, x.n, 2), y=x(2, x.n, 3), adj_x=True),
    "BatchMatMulV2": lambda x: raw.BatchMatMulV2(
        x=x.any_zero()(x.n, 2, 3), y=x(1, 2, 3), adj_y=True
    ),
    "BatchMatMulV3": lambda x: raw.BatchMatMulV3(
        x=(a := x.any_zero()(2, 2, x.n)), y=x(x.n, 3), Tout=a.dtype
    ),
    "Einsum": lambda x: [
        tf.einsum("...j,jk->k...", x.any_zero()(2, x.n), x(x.n, 3)),
        tf.einsum("ii->i", x(x.n, x.n)),
    ],
    **each("BiasAdd BiasAddV1", lambda x, op: op(value=x(x.n, 2), bias=x(2))),
    "BiasAddGrad": lambda x: raw.BiasAddGrad(out_backprop=x(x.n, 2)),
}

CONSTANTS = {
    "add_zeros": lambda x: [
        x(x.n) + zeros for zeros in (0.0, tf.zeros_like(x(x.n)), tf.zeros([1200, 1]))
    ],
    "bias_of_zeros": lambda x: [
        tf.nn.bias_add(x(x.n, 2), [0.0, 0.0]),
        tf.add_n([x(x.n), tf.zeros([x.n])]),
    ],
    "subtract": lambda x: [0.0 - x(x.n), (y := x(x.n)) - y, y / y, y * 0.0],
    "powers": lambda x: [
        tf.pow(x.grid(x.edges())[0], p) for p in (0.0, 1.0, 2.0, 3.0, -1.0, 0.5, -0.5)
    ],
    "overflow": lambda x: [
        tf.math.log(tf.exp(y := x.forward_only().grid(np.float32([1, 200, -200, 1e30]))[0])),
        tf.exp(y) * tf.exp(-y),
        tf.sqrt(y * y),
        y / 1e20 / (y * 1e8),
    ],
    "round_trip": lambda x: [
        tf.cast(tf.cast(x(x.n) * 1.0123, t), tf.float32) for t in (tf.float16, tf.bfloat16)
    ],
    "truncated": lambda x: [
        tf.cast(raw.Cast(x=x(x.n) * 1.0077, DstT=t, Truncate=True), tf.float32)
        for t in (tf.bfloat16, tf.float16)
    ],
}


def _near_levels(x, low, high, bits):
    steps = np.arange(-(2**bits) - 2, 2**bits + 3) * (high - low) / (2**bits - 1) / 2
    return x.grid(np.concatenate([np.float32(steps), np.float32([-0.0, -9, 9, np.inf, -np.inf])]))[
        0
    ]


def _fake_quant(kind):
    def build(x):
        x.finite()
        results = []
        for low, high, bits, narrow in (
            (-1, 1, 8, False),
            (0.5, 2.1, 3, True),
            (-3.3, -0.2, 4, False),
        ):
            y, attrs = _near_levels(x, low, high, bits), {"num_bits": bits, "narrow_range": narrow}
            if kind == "Vars":
                low, high = x.given(low, "f32"), x.given(high, "f32")
            elif kind == "VarsPerChannel":
                y, low, high = (
                    tf.stack([y, y], 1),
                    x.given([low, 0], "f32"),
                    x.given([high, 0], "f32"),
                )
            results.append(
                getattr(raw, f"FakeQuantWithMinMax{kind}")(inputs=y, min=low, max=high, **attrs)
            )
        return results

    return build


def _filter(x, *shape):
    """For an empty image, TensorFlow leaves the filter's gradient uninitialized."""
    return x(*shape) if x.n else np.ones(shape, np.float32)


def _norm(x, op, is_training):
    statistics = {"mean": x(2), "variance": x.given([0, 2], "f32")}
    outputs = op(
        x=x(x.n, 1, 2, 2),
        scale=x(2),
        offset=x(2),
        is_training=is_training,
        epsilon=0.01,
        **statistics,
    )
    return outputs[: 3 if is_training else 1]


def _cell(x, op, /, **attrs):
    if not x.n:  # TensorFlow leaves the gradients of the weights uninitialized.
        x.forward_only()
    vectors = {name: x(2) for name in ("wci", "wcf", "wco")}
    return list(op(cs_prev=x(x.n, 2), h_prev=x(x.n, 2), w=x(3, 8), b=x(8), **vectors, **attrs))


def fused(name, inputs, **attrs):
    def value(item):
        if isinstance(item, list):
            return v1.AttrValue(list={"s" if isinstance(item[0], bytes) else "i": item})
        return v1.AttrValue(**{{bytes: "s", int: "i", float: "f"}[type(item)]: item})

    stated = {key: value(item) for key, item in attrs.items()} | {"T": v1.AttrValue(type=1)}
    if name == "_FusedConv2D":
        stated["num_host_args"] = value(0)
        stated["TArgs"] = v1.AttrValue(list={"type": [1] * attrs["num_args"]})
    return v1.get_default_graph().create_op(name, inputs, name="fused", attrs=stated).outputs[0]


def _fourier(x, op):
    name = op.name
    rank = int(name[-2]) if name.endswith("D") else 1
    operand = x.finite().any_zero()(
        x.n,
        *[4] * (rank - 1),
        3 if name[:2] == "IR" else 4,
        dtype="f32" if name[0] == "R" else "c64",
    )
    return op(input=operand, **({"fft_length": [4] * rank} if "RFFT" in name else {}))


NORMS = "FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3"
LAYERS = {
    **with_backward(
        {
            "Conv2D": lambda x: tf.nn.conv2d(
                x.finite().any_zero()(x.n, 3, 4, 2), x(2, 2, 2, 3), 2, "SAME"
            ),
            "Conv2D_of_no_rows": lambda x: tf.nn.conv2d(
                x.finite().any_zero()(1, x.n, 2, 2), _filter(x, 2, 2, 2, 3), 1, "SAME"
            ),
            "Conv": lambda x: tf.stop_gradient(  # TensorFlow has no gradient for it.
                raw.Conv(
                    input=x.finite().any_zero()(x.n, 3, 2, 2),
                    filter=_filter(x, 2, 2, 2, 3),
                    strides=[1] * 4,
                    padding="SAME",
                )
            ),
            "Conv3D": lambda x: tf.nn.conv3d(
                x.finite().any_zero()(x.n, 2, 3, 2, 1), x(2, 2, 1, 1, 2), [1] * 5, "VALID"
            ),
            "Depthwise": lambda x: tf.nn.depthwise_conv2d(
                x.finite().any_zero()(x.n, 3, 2, 2), _filter(x, 2, 2, 2, 2), [1] * 4, "SAME"
            ),
            "MaxPool": lambda x: tf.nn.max_pool2d(
                x.finite().any_zero()(x.n, 3, 4, 2), 2, 1, "SAME"
            ),
            "MaxPool3D": lambda x: tf.nn.max_pool3d(
                x.finite().any_zero()(x.n, 2, 3, 2, 1), 2, 1, "VALID"
            ),
            "AvgPool": lambda x: tf.nn.avg_pool2d(x.any_zero()(x.n, 3, 4, 2), 2, 1, "SAME"),
            "AvgPool3D": lambda x: tf.nn.avg_pool3d(x.any_zero()(x.n, 2, 3, 2, 1), 2, 1, "SAME"),
            "ResizeBilinear": lambda x: tf.image.resize(x(x.n, 2, 3, 1), [3, 2]),
            "ResizeNearest": lambda x: tf.image.resize(x(x.n, 2, 3, 1), [3, 2], "nearest"),
            **each(NORMS, lambda x, op: _norm(x, op, True)),
            "FusedBatchNorm_frozen": lambda x: _norm(x, raw.FusedBatchNormV3, False),
            **each(SPARSE, _sparse_segments),
            **{f"FakeQuant{k}": _fake_quant(k) for k in ("Args", "Vars", "VarsPerChannel")},
        }
    ),
    **each(SPARSE.replace(" ", "WithNumSegments "), _sparse_segments),
    **each(
        SPARSE.replace(" ", "Grad "),
        lambda x, op: op(
            grad=x(x.n, 2), indices=x.rows(IDS), segment_ids=x.rows([0, 2, 2]), output_dim0=x.n
        ),
    ),
    **each("Softmax LogSoftmax", lambda x, op: [op(logits=x(x.n, 4)), op(logits=x(2, x.n) * 100)]),
    "L2Loss": lambda x: tf.nn.l2_loss(x(x.n)),
    "CrossEntropy": lambda x: raw.SoftmaxCrossEntropyWithLogits(
        features=x(x.n, 4), labels=x(x.n, 4)
    )[0],
    "SparseCrossEntropy": lambda x: list(
        raw.SparseSoftmaxCrossEntropyWithLogits(features=x(x.n, 3), labels=x.rows(IDS))
    ),
    "LRN": lambda x: tf.nn.lrn(x.finite().any_zero()(x.n, 1, 2, 4), 1, 2.0, 0.5, 0.75),
    "CropAndResize": lambda x: [
        tf.image.crop_and_resize(
            x(3, 3, 3, 1),
            x.rows([[0, 0, 1, 1], [1.5, 0.25, -0.5, 0.25], [0.5, 0.1, 0.75, 0.8]], "f32"),
            x.rows(IDS),
            [3, 2],
            method,
            9,
        )
        for method in ("bilinear", "nearest")
    ],
    **each(
        " ".join(f"{kind}FFT{rank}" for kind in ("", "I", "R", "IR") for rank in ("", "2D", "3D")),
        _fourier,
    ),
    "LSTMBlockCell": lambda x: _cell(
        x, raw.LSTMBlockCell, x=x(x.n, 1), use_peephole=True, cell_clip=0.5
    ),
    "BlockLSTM": lambda x: _cell(
        x, raw.BlockLSTM, x=x(2, x.n, 1), seq_len_max=x.given(2, "i64"), cell_clip=0.5
    )[6],
    # TensorFlow differentiates this as if it had the older order of the gates.
    "BlockLSTMV2": lambda x: _cell(
        x.forward_only(), raw.BlockLSTMV2, x=x(3, x.n, 1), seq_len_max=x.given(2, "i64")
    )[6],
    "GRUBlockCell": lambda x: list(
        raw.GRUBlockCell(
            x=x(x.n, 1), h_prev=x(x.n, 2), w_ru=x(3, 4), w_c=x(3, 2), b_ru=x(4), b_c=x(2)
        )
    ),
    "FusedMatMul": lambda x: fused(
        "_FusedMatMul", [x(x.n, 3), x(3, 4), x(4)], num_args=1, fused_ops=[b"BiasAdd", b"Elu"]
    ),
    "FusedConv2D": lambda x: fused(
        "_FusedConv2D",
        [x(x.n, 2, 2, 1), x(2, 2, 1, 2), x(2)],
        num_args=1,
        fused_ops=[b"BiasAdd"],
        strides=[1] * 4,
        padding=b"VALID",
    ),
}


BAD = {
    "GatherV2": lambda x: tf.gather(x(3), x.given([-1])),
    "GatherV2_of_nothing": lambda x: tf.gather(x(0), x.given([0])),
    "GatherNd": lambda x: tf.gather_nd(x(3), x.given([[3]])),
    "ScatterNd": lambda x: tf.scatter_nd(x.given([[3]]), x(1), [3]),
    "StridedSlice": lambda x: x(3)[x.given(3)],
    "Slice": lambda x: tf.slice(x(3), x.given([2]), [2]),
    "InvertPermutation": lambda x: tf.math.invert_permutation(x.given([1, 1])),
    "ReverseSequence": lambda x: tf.reverse_sequence(x(1, 3), x.given([4]), 1, 0),
    "MirrorPad": lambda x: tf.pad(x(2), x.given([[2, 0]]), "REFLECT"),
    "DynamicStitch": lambda x: tf.dynamic_stitch([x.given([-1, 1])], [x(2)]),
    "SegmentSum": lambda x: tf.math.segment_sum(x(3), x.given([1, 0, 1])),
    "UnsortedSegmentSum": lambda x: tf.math.unsorted_segment_sum(x(1), x.given([2]), 2),
    "SparseSegmentSumGrad": lambda x: RawOp("SparseSegmentSumGrad")(
        x(2), x.given([0]), x.given([2]), 2
    ),
    "CropAndResize": lambda x: tf.image.crop_and_resize(
        x(1, 2, 2, 1), x(1, 4), x.given([-1]), [1, 1]
    ),
    "RaggedTensorToTensor": lambda x: RawOp("RaggedTensorToTensor")(
        [2, 2], x(3), x(), [x.given([0, 2, 4])], ["ROW_SPLITS"]
    ),
    "MatrixInverse": lambda x: tf.linalg.inv(x.given([[1, 2], [2, 4]], "f32")),
    "MatrixSolveLs": lambda x: RawOp("MatrixSolveLs")(x.given([[0], [0]], "f32"), x(2, 1), 0),
    "SelfAdjointEigV2": lambda x: tf.linalg.eigvalsh(x.given([[1, 0], [np.nan, 1]], "f32")),
    "Pow": lambda x: tf.pow(x.given([2]), x.given([-1])),
    "FloorDiv": lambda x: x.given([2]) // x.given([0]),
    "SparseCrossEntropy": lambda x: RawOp("SparseSoftmaxCrossEntropyWithLogits")(
        x(1, 2), x.given([2])
    )[0],
}
"""Operands that TensorFlow rejects, and that JAX would clamp or wrap."""
