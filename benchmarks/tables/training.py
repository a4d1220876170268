"""Keras's training steps as SavedModels on two replicas, beside one and beside MirroredStrategy."""

import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import graphwright
from benchmarks.display import heading, row

NAMES = ["convolutional", "transformer", "recurrent"]
BATCH, ROUNDS = 128, 15
_state = {}


def _tensorflow(count):
    """Each kernel has one thread, and as many kernels run at once as there are devices."""
    import tensorflow as tf

    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(count)
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(
        cpu, [tf.config.LogicalDeviceConfiguration()] * count
    )
    return tf


def _export(name, folder):
    from benchmarks import keras_steps

    model = keras_steps.compiled(getattr(keras_steps, name))
    keras_steps.save(model, folder)
    return keras_steps.batch(keras_steps.specs(model)[0], BATCH)


def _in_python(folder, count):
    _state["model"] = model = _tensorflow(count).saved_model.load(str(folder))
    _state["step"] = lambda feeds: model.signatures["serving_default"](**feeds)["loss"].numpy()


def _in_session(folder, count):
    v1 = _tensorflow(count).compat.v1
    threads = {"intra_op_parallelism_threads": 1, "inter_op_parallelism_threads": count}
    with v1.Graph().as_default():
        session = v1.Session(config=v1.ConfigProto(device_count={"CPU": count}, **threads))
        step = v1.saved_model.load(session, ["serve"], str(folder)).signature_def["serving_default"]
    _state["step"] = lambda feeds: session.run(
        step.outputs["loss"].name, {step.inputs[key].name: x for key, x in feeds.items()}
    )


def _mirrored(name, count):
    tf = _tensorflow(count)
    from benchmarks import keras_steps

    strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(count)])
    with strategy.scope():
        # It cannot make a metric's variables in its first step, so it is spared the metric.
        model = keras_steps.compiled(getattr(keras_steps, name), metrics=())

    @tf.function
    def step(x, y):
        blocks = list(zip(tf.split(x, count), tf.split(y, count), strict=True))
        data = strategy.experimental_distribute_values_from_function(
            lambda replica: blocks[replica.replica_id_in_sync_group]
        )
        return strategy.reduce("MEAN", strategy.run(model.train_step, (data,))["loss"], None)

    _state["step"] = lambda feeds: step(**feeds).numpy()


def _timed(feeds):
    start = time.perf_counter()
    loss = _state["step"](feeds)
    return time.perf_counter() - start, loss


def _process():
    """TensorFlow's devices and threads can be set up only once in a process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _lowered(source, count):
    config = {
        "auto_parallel": {"enable": True, "num_replicas": count},
        "scoped_allocator_optimization": "ON",
    }
    result = graphwright.optimize(source, config, target="cpu")
    result.save(folder := source.with_name(str(count)))
    return folder, next((p.skipped for p in result.report.passes if p.name == "autoparallel"), {})


def _measure(name, scratch):
    with _process() as exporter:
        feeds = exporter.submit(_export, name, scratch / "model").result()
    (one, _), (two, gathered) = (_lowered(scratch / "model", count) for count in (1, 2))
    loaders = [(_in_python, one, 1), (_in_python, two, 2), (_in_session, two, 2)]
    workers = []
    for loader in (*loaders, (_mirrored, name, 2)):
        workers.append(_process())
        workers[-1].submit(*loader).result()
    rounds = np.array([[w.submit(_timed, feeds).result() for w in workers] for _ in range(ROUNDS)])
    for worker in workers:
        worker.shutdown()
    times, losses = rounds[3:, :, 0], rounds[:5, :3, 1]
    ratios = np.median(times[:, :1] / times[:, 1:], 0)
    return np.median(times[:, 0]), ratios, np.abs(losses / losses[:, :1] - 1).max(), len(gathered)


def run(names):
    columns = "Two, in Python", "Two, in a session", "MirroredStrategy"
    heading("Training step", "One replica", *columns, "Error in five losses", "Ops that gather")
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            one, ratios, error, gathered = _measure(name, Path(scratch))
        row(name, f"{one * 1e3:.0f} ms", *(f"{x:.2f}x" for x in ratios), f"{error:.0e}", gathered)
