import pytest

from graphwright.ir import Tensor, Unsupported
from tests.support.kernels import assert_close, build, check_op, check_shape_rule, in_tensorflow
from tests.support.operands import sample

LAYOUTS = [("NHWC", (2, 4, 5, 3)), ("NCHW", (2, 3, 4, 5))]
VOLUMES = [("NDHWC", (2, 2, 4, 5, 3)), ("NCDHW", (2, 3, 2, 4, 5))]
VERSIONS = [
    *[(suffix, "f32", *layout) for suffix in ("", "V2") for layout in LAYOUTS],
    *[("V3", dtype, *layout) for dtype in ("f16", "bf16", "f32") for layout in LAYOUTS + VOLUMES],
]


def parameters(count):
    return [sample((3,), seed=seed, low=0.5, high=1) for seed in range(count)]


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize(("suffix", "dtype", "data_format", "shape"), VERSIONS)
def test_batch_norm(suffix, dtype, data_format, shape, is_training):
    name, inputs = f"FusedBatchNorm{suffix}", [sample(shape, dtype), *parameters(4)]
    attrs = {"data_format": data_format, "is_training": is_training, "epsilon": 0.01}
    op, operands = build(name, inputs, attrs)
    want = in_tensorflow(name, inputs, attrs)
    check_shape_rule(op, operands, want, static=False)
    inferred = [t.shape for t in op.infer(*(Tensor.of(x).type for x in operands))]
    assert inferred == [shape, (3,), (3,)] + [None] * (len(want) - 3)
    if is_training:
        with pytest.raises(Unsupported):
            op.compute(*operands)
        return
    got = op.compute(*operands)
    assert [x.shape for x in got] == [x.shape for x in want]
    # Outside training, TensorFlow leaves the reserves uninitialized.
    for ours, theirs in zip(got[:3], want[:3], strict=True):
        assert_close(ours, theirs)


def test_parameters_must_match_the_channels():
    assert not check_op("FusedBatchNormV3", sample((1, 2, 2, 4)), *parameters(4), is_training=False)


@pytest.mark.parametrize("is_training", [False, True])
@pytest.mark.parametrize("suffix", ["", "V2", "V3"])
def test_shape_of_gradient(suffix, is_training):
    x, vectors = sample((2, 4, 5, 3)), parameters(4 if suffix == "V3" else 3)
    check_op(f"FusedBatchNormGrad{suffix}", x, x, *vectors, static=False, is_training=is_training)


def test_shape_of_local_response_normalization():
    check_op("LRN", sample((2, 4, 5, 3)))
