"""Serves a SavedModel in a process of its own, on one thread, and measures it by CPU time."""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import psutil


def tensorflow():
    """Imports the engine, and returns the function that loads a model in it."""
    import tensorflow as tf

    v1 = tf.compat.v1
    tf.get_logger().setLevel("ERROR")
    tf.function(lambda x: x @ x)(tf.ones((2, 2)))  # Starting the engine is not the model's cost.

    def load(folder, **toggles):
        config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
        config.MergeFrom(v1.ConfigProto(graph_options={"rewrite_options": toggles}))
        with tf.Graph().as_default():
            session = v1.Session(config=config)
            meta = v1.saved_model.load(session, ["serve"], str(folder))
        signature = meta.signature_def["serving_default"]
        output, inputs = signature.outputs["output"].name, signature.inputs
        names = {key: info.name for key, info in inputs.items()}
        return lambda request: session.run(output, {names[k]: x for k, x in request.items()})

    return load


def openvino():
    sys.modules["openvino_telemetry"] = None
    import openvino

    core = openvino.Core()

    def load(folder):
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
        model = core.compile_model(str(folder), "CPU", settings | {"ENABLE_CPU_PINNING": False})
        infer = model.create_infer_request().infer
        return lambda request: infer(request)[0]

    return load


_state = {}


def _prepare(engine):
    _state["load"] = engine()


def _start(folder, request):
    before, start = psutil.Process().memory_info().rss, time.process_time()
    _state["answer"] = _state["load"](folder)
    _state["answer"](request)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - start, peak * (1 if sys.platform == "darwin" else 1024) - before


def _answer(request):
    start = time.process_time()
    result = _state["answer"](request)
    return time.process_time() - start, result


class Server(ProcessPoolExecutor):
    """A child starts with its parent's peak memory, so the parent must hold no model."""

    def __init__(self, engine):
        super().__init__(1, multiprocessing.get_context("spawn"))
        self.ready = self.submit(_prepare, engine)

    def start(self, folder, request):
        """The seconds up to the first answer, and the bytes by which the peak memory grew."""
        self.ready.result()
        return self.submit(_start, folder, request).result()

    def answer(self, request):
        """The seconds that it took, and the result."""
        return self.submit(_answer, request).result()
