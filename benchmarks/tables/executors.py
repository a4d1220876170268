"""Each executor's latency and error beside TensorFlow's, and whether each model lowers."""

import contextlib
import functools
import statistics
import time

import numpy as np
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

import graphwright
from benchmarks import models, running
from benchmarks.display import heading, row
from graphwright.analysis.program import Program
from graphwright.executors.xla.function import stablehlo
from graphwright.formats import loading

ROUNDS, TRAINING_STEPS = 9, 5
ALSO_SAVED = ("mobilenet_v2", "efficientnet_b0")


def seconds(step):
    """A pause lets the idle threads of the previous engine stop spinning."""
    time.sleep(0.2)
    step()
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def lowers(path, feeds, fetches):
    program, shapes = Program.of(loading.load(path)), {k: x.shape for k, x in feeds.items()}
    return ", ".join(p for p in ("cuda", "tpu") if stablehlo(program, shapes, fetches, p)[0])


def compare(label, path, theirs, feeds, fetches, init=()):
    with contextlib.ExitStack() as stack:
        steps = [theirs]
        for executor in ("numpy", "xla"):
            ours = graphwright.Runtime(executor).load(path, initializers=init)
            steps.append(functools.partial(stack.enter_context(ours).run, feeds, fetches))
        want, *got = ([np.array(step()) for _ in range(TRAINING_STEPS)] for step in steps)
        rounds = [list(map(seconds, steps)) for _ in range(ROUNDS)]
    base, *times = map(statistics.median, zip(*rounds, strict=True))
    cells = [
        (f"{own * 1e3:.1f} ms", f"{own / base:.1f}x", f"{running.relative_error(ys, want):.0e}")
        for own, ys in zip(times, got, strict=True)
    ]
    platforms = "" if init else lowers(path, feeds, fetches)
    row(label, f"{base * 1e3:.1f} ms", *cells[0], *cells[1], platforms)


def compare_saved(name, theirs, image):
    """TensorFlow runs the frozen model: with oneDNN it stalls over its first run of this one."""
    folder = models.saved_model(name)
    meta = SavedModel.FromString((folder / "saved_model.pb").read_bytes()).meta_graphs[0]
    signature = meta.signature_def["serving_default"]
    feeds = {info.name: image for info in signature.inputs.values()}
    fetches = [info.name for info in signature.outputs.values()]
    compare(f"{name}, SavedModel", folder, theirs, feeds, fetches)


def run(names):
    heading(
        "Latency", "TensorFlow", "numpy", "Ratio", "Error", "xla", "Ratio", "Error", "Lowers for"
    )
    for name in (name for name in names if name != "training_40_layers"):
        case = models.case(name)
        feeds, init = running.inputs(case), [fetch for fetch in case.fetches if fetch == "init"]
        fetches = [fetch for fetch in case.fetches if fetch != "init"]
        with running.session(case.path.read_bytes()) as theirs:
            theirs.run(init)
            step = functools.partial(theirs.run, fetches, feeds)
            compare(name, case.path, step, feeds, fetches, init)
            if name in ALSO_SAVED:
                compare_saved(name, step, *feeds.values())
