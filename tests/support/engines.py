"""Runs ONNX models on ONNX Runtime, with its default optimizations, and on OpenVINO."""

import ctypes
import importlib.util

import numpy as np
import onnx
import onnxruntime

import graphwright


def exported(source, config=None, **arguments):
    """The model in ONNX, once it has passed the checker."""
    model = onnx.load_from_string(
        graphwright.optimize(source, config, target="onnx", **arguments).serialize()
    )
    onnx.checker.check_model(model, full_check=True)
    return model


def op_types(graph):
    """The operators of a graph, and of those within it."""
    inner = (a.g for node in graph.node for a in node.attribute if a.HasField("g"))
    return [node.op_type for node in graph.node] + [name for g in inner for name in op_types(g)]


def session_of(model, **settings):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    for name, value in settings.items():
        setattr(options, name, value)
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(session, feeds, fetches=None):
    """Strings are bytes on both sides, as in TensorFlow."""
    if any(x.type == "tensor(bfloat16)" for x in (*session.get_inputs(), *session.get_outputs())):
        return _run_with_bfloat16(session, feeds, fetches)
    found = session.run(fetches, {k: _recoded(x, bytes.decode) for k, x in feeds.items()})
    return [_recoded(y, str.encode) for y in found]


def on_openvino(path, x):
    assert not importlib.util.find_spec("openvino_telemetry"), "it would report each import"
    import openvino

    core = openvino.Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    return core.compile_model(core.read_model(str(path)), "CPU", settings)(x)[0]


def _recoded(x, change):
    x = np.asarray(x)
    return np.vectorize(change, [object])(x.astype(object)) if x.dtype.kind in "OS" else x


def _run_with_bfloat16(session, feeds, fetches):
    """ONNX Runtime takes and gives no such arrays, so all tensors pass as memory."""
    wrap, helper = onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type, onnx.helper
    arrays = {name: np.array(x, order="C") for name, x in feeds.items()}
    given = {name: wrap(x, helper.np_dtype_to_tensor_dtype(x.dtype)) for name, x in arrays.items()}
    return [
        np.ndarray(
            y.shape(),
            helper.tensor_dtype_to_np_dtype(y.element_type()),
            ctypes.string_at(y.data_ptr(), y.tensor_size_in_bytes()),
        )
        for y in session.run_with_ort_values(fetches, given)
    ]
