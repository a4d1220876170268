"""Random ops. None is ever folded; an executor keeps the counters of the stateful ones."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphwright.ir import Array, Computed, Inferred, Op, TensorType, Unsupported
from graphwright.ops import indices, philox
from graphwright.ops.families import KeepsShape
from graphwright.ops.numeric import namespace
from graphwright.ops.philox import PhiloxStream
from graphwright.ops.registry import derive, register, register_matching

STATEFUL = ("RandomUniform", "RandomStandardNormal", "TruncatedNormal", "RandomUniformInt")
STATELESS = tuple(f"Stateless{name.replace('Standard', '')}" for name in STATEFUL)
_PHILOX, _AUTO_SELECT = 1, 3


def stream_of(key: Array, counter: Array, algorithm: Array) -> PhiloxStream:
    """Make the stream that a key and a counter operand describe."""
    if int(algorithm) not in (_PHILOX, _AUTO_SELECT):
        raise Unsupported("Philox is the only generator")
    return PhiloxStream(philox.words(key), philox.words(counter))


@register_matching(
    """
    Random(Gamma|Poisson|Crop) Multinomial ParameterizedTruncatedNormal SampleDistortedBoundingBox
    (All|(Log)?Uniform|(Learned|ThreadUnsafe)Unigram)CandidateSampler AnonymousRandomSeedGenerator
    Stateless(Random(Binomial|Gamma|Poisson|UniformFullInt)|Multinomial|Shuffle) RandomIndexShuffle
    Stateless(ParameterizedTruncatedNormal|SampleDistortedBoundingBox)
    """
)
class Random(Op):
    """An op that draws random numbers."""

    is_random = declared_harmless = True


derive(Random, "FixedUnigramCandidateSampler", declared_harmless=False)  # It may read a file.


@register_matching("Stateful(Uniform(Int|FullInt)?|(Standard|Truncated)Normal|RandomBinomial)")
class _FromGenerator(Random):
    """Its generator's state is a variable, so it repeats if that does."""

    is_nondeterministic = False


class Distribution(Random):
    """An op that fills a shape from a uniform, normal or truncated normal distribution."""

    def infer(self, shape: TensorType, *_: TensorType) -> Inferred:
        return TensorType(self.output_dtypes[0], indices.as_shape(shape))

    def draw(self, stream: PhiloxStream, shape: Array, *bounds: Array) -> Array:
        """Draw a tensor of this shape from a stream."""
        sizes, dtype = indices.sizes(shape), self.output_dtypes[0]
        count = math.prod(sizes)
        if bounds:
            drawn: Array = stream.integers(count, *bounds)
        elif "Truncated" in self.name:
            drawn = stream.truncated_normal(count, dtype)
        else:
            drawn = stream.floats(count, dtype, is_uniform="Uniform" in self.name)
        return drawn.reshape(sizes)


@register(*STATEFUL)
class Sample(Distribution):
    """A stateful random op, whose counter advances with each run."""

    seed: int
    seed2: int

    def draw_next(
        self, position: Array, entropy: Sequence[Any], shape: Array, *bounds: Array
    ) -> tuple[Array, Array]:
        """Draw a sample, and return the position after it. A position is two words, at first 0.

        The four words of `entropy` stand in for the seeds if the op has none.
        """
        stated = np.array([self.seed, self.seed2])
        seeds = philox.words(stated) if stated.any() else entropy
        start = [position[:1], position[1:]]
        sample = self.draw(PhiloxStream(seeds[:2], [*start, *seeds[2:]]), shape, *bounds)
        used = philox.words(np.array(sample.size * philox.RESERVED_PER_ELEMENT))
        return sample, namespace(position).concatenate(philox.advanced(start, used))


@register(*STATELESS)
class SampleFromSeeds(Distribution):
    """A stateless random op that takes two seeds."""

    def run(self, shape: Array, seeds: Array, *bounds: Array) -> Computed:
        return self.draw(PhiloxStream.scrambled(seeds), shape, *bounds)


@register(*(f"{name}V2" for name in STATELESS))
class SampleFromCounter(Distribution):
    """A stateless random op that takes a key and a counter."""

    def run(self, shape: Array, key: Array, counter: Array, alg: Array, *bounds: Array) -> Computed:
        return self.draw(stream_of(key, counter, alg), shape, *bounds)

    def elements_per_step(self, algorithm: tuple[int, ...] | None) -> int:
        """Count the floats that one step of Philox gives; 0 if that number varies or is unknown."""
        is_steady = self.output_dtypes[0].is_float and "Truncated" not in self.name
        is_philox = algorithm in ((_PHILOX,), (_AUTO_SELECT,))
        return (2 if self.output_dtypes[0].width == 8 else 4) * (is_steady and is_philox)


@register("StatelessRandomGetKeyCounter", "StatelessRandomGetKeyCounterAlg")
class KeyAndCounter(Random):
    """Derives a key and a counter from two seeds."""

    def run(self, seeds: Array) -> Computed:
        xp, stream = namespace(seeds), PhiloxStream.scrambled(seeds)
        halves = (xp.concatenate(part).astype(np.uint64) for part in stream)
        outputs = [each[::2] | each[1::2] << np.uint64(32) for each in halves]
        return [*outputs, np.array(_PHILOX, np.int32)][: len(self.output_dtypes)]


@register()
class RandomShuffle(Random, KeepsShape):
    """Permutes the rows of its operand."""
