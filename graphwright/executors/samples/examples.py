"""Draws serialized tf.Example messages that hold the features which a graph parses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import numpy as np

from graphwright.executors.samples.uses import Use
from graphwright.executors.samples.values import Draw
from graphwright.formats.examples import example
from graphwright.ir import Array
from graphwright.ops.encodings import ExampleFeature

_LONGEST_LIST = 4


def examples(
    draw: Draw,
    name: str,
    size: tuple[int, ...],
    features: Mapping[bytes, ExampleFeature],
    use_of: Callable[[bytes], Use],
) -> Array:
    """Draw a tensor of examples. Their lists of any length agree in it, as ids and weights must."""
    count = math.prod(size)
    lengths = draw.generator(name).integers(1, _LONGEST_LIST + 1, count)
    entries: list[dict[bytes, Array]] = [{} for _ in range(count)]
    for key, feature in sorted(features.items()):
        shape = count, *(_LONGEST_LIST if each is None else each for each in feature.shape)
        column = draw.values(f"{name}/{key!r}", feature.dtype, shape, use_of(key))
        for own, row, length in zip(entries, column[:, None], lengths, strict=True):
            own[key] = (row[:, :length] if None in feature.shape else row).ravel()
    return np.array(list(map(example, entries)), object).reshape(size)
