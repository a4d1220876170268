"""Runs a graph on one of the executors, with TensorFlow as the reference."""

import numpy as np

import graphwright
from tests.support.networks import built


def on(executor, network):
    """The fetched values of two steps, as `Built.run` gives them."""
    runtime = graphwright.Runtime(executor, absent_device="silent")
    with runtime.load(network.graph_def, initializers=network.init) as session:
        return [np.array(x) for _ in range(2) for x in session.run(network.feeds, network.fetches)]


def assert_agree(got, want, tolerance=2e-5):
    for ours, theirs in zip(got, want, strict=True):
        theirs = theirs.astype(object) if theirs.dtype.kind == "S" else theirs
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if theirs.dtype.kind in "fc" or theirs.dtype.name == "bfloat16":
            allowed = 2e-2 if theirs.itemsize == 2 else tolerance
            ours, theirs = (x.astype(np.complex128) for x in (ours, theirs))
            scale = np.abs(theirs).max(initial=1e-3, where=np.isfinite(theirs))
            np.testing.assert_allclose(ours, theirs, 0, allowed * scale)
        else:
            np.testing.assert_array_equal(ours, theirs)


def agrees(executor, build, *arguments, **options):
    network = built(build, *arguments)
    assert_agree(on(executor, network), network.run(), **options)
    return network
