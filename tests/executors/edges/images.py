"""Cases for interpolation, patches and boxes."""

import numpy as np
import tensorflow as tf

from tests.executors.edges.oracle import RawOp
from tests.executors.edges.tensors import with_backward

raw = tf.raw_ops
# The second overlaps the first by just a half. The others are flipped, equal, apart and empty.
CORNERS = [[0, 0, 1, 1], [0, 0, 1, 0.5], [1, 1, 0, 0.1], [0, 0, 1, 1], [2, 2, 4, 4], [0, 0, 0, 0]]


def _image(x):
    return x.finite().any_zero()(x.n, 5, 3, 1)


def _boxes(x):
    return x.given(np.reshape(CORNERS[: 2 * x.n], (-1, 4)), "f32")


def _padded(x):
    given = {"boxes": _boxes(x), "scores": x.finite()(2 * x.n), "max_output_size": 4}
    given |= {"iou_threshold": 0.5, "score_threshold": -0.75, "pad_to_max_output_size": True}
    return list(raw.NonMaxSuppressionV5(**given, soft_nms_sigma=0.0))


def _combined(x):
    """TensorFlow leaves the order of equal scores open."""
    scores = x.given(np.sin(np.arange(8 * x.n)).reshape(2, -1, 2), "f32")
    boxes = tf.stack([_boxes(x), _boxes(x)[::-1]])[:, :, None]
    return list(tf.image.combined_non_max_suppression(boxes, scores, 2, 5, 0.5, 0.0))


def _warped(x):
    image, op = _image(x.forward_only()), RawOp("ImageProjectiveTransformV3")
    transform = x.given([[2.13, -1.07, -3.3, 1.41, 0.93, -2.6, 0.03, 0.02]], "f32")
    return [
        RawOp("ImageProjectiveTransformV2")(image, transform, [4, 6], "NEAREST", "WRAP"),
        *(op(image, transform, [4, 6], 9.0, "BILINEAR", mode) for mode in ("CONSTANT", "REFLECT")),
    ]


IMAGES = {
    **with_backward(
        {
            "bicubic": lambda x: tf.image.resize(_image(x), [3, 7], "bicubic"),
            "mirrored": lambda x: tf.pad(_image(x), [[0, 0], [2, 4], [0, 1], [0, 0]], "SYMMETRIC"),
            "lanczos": lambda x: tf.image.resize(_image(x), [2, 4], "lanczos3", antialias=True),
        }
    ),
    "corners": lambda x: raw.ResizeBicubic(images=_image(x), size=[3, 4], align_corners=True),
    "area": lambda x: tf.image.resize(x.any_zero()(x.n, 5, 3, 1), [2, 4], "area"),
    "patches": lambda x: tf.image.extract_patches(
        x(x.n, 5, 3, 2), [1, 2, 3, 1], [1, 2, 1, 1], [1, 2, 1, 1], "SAME"
    ),
    "volume_patches": lambda x: tf.extract_volume_patches(
        x(x.n, 2, 4, 2, 1), [1, 2, 2, 1, 1], [1, 1, 2, 1, 1], "VALID"
    ),
    "warped": _warped,
    "padded": _padded,
    "combined": _combined,
}
