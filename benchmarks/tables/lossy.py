"""Speed against error in 8 and 16 bits, beside ONNX Runtime's quantizer and Grappler's bfloat16."""

import functools
import logging
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks import cases, chart, pretrained, samples, serving, through_tf2onnx
from benchmarks.display import heading, row
from benchmarks.tables.onnx import exported, on_onnx_runtime
from benchmarks.turns import in_turns

NAMES = tuple(name for name, case in pretrained.MODELS.items() if not case.is_length_fixed)
SERIES = (
    *("int8, TensorFlow", "int8, ONNX Runtime", "ONNX Runtime's quantizer"),
    *("bfloat16, TensorFlow", "Grappler's bfloat16"),
)
BFLOAT16 = "auto_mixed_precision_onednn_bfloat16"


def ours(source, output, *flags):
    """The output, and the seconds that the whole command took."""
    command, start = [sys.executable, "-m", "graphwright", "optimize", source], time.perf_counter()
    subprocess.run([*command, "-o", output, *flags], check=True, capture_output=True)
    return output, time.perf_counter() - start


def batches(arrays, size):
    count = len(next(iter(arrays.values())))
    return [{key: x[i : i + size] for key, x in arrays.items()} for i in range(0, count, size)]


def by_onnx_runtime(source, calibration, output):
    """As its documentation advises: static for pictures and dynamic for text, by channel."""
    from onnxruntime import quantization

    floats = (through_tf2onnx.converted(source) or exported(source))[0]
    logging.disable(logging.WARNING)
    if "pixel_values" not in calibration:
        quantization.quantize_dynamic(floats, output, per_channel=True)
        return output

    class Reader(quantization.CalibrationDataReader):
        get_next = functools.partial(next, iter(batches(calibration, 1)), None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quantize_static(
        floats, output, Reader(), per_channel=True, activation_type=unsigned
    )
    return output


def size(path):
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def measured(name, folder):
    """The original's time, each series's speed and error, int8's size, and the time to make it."""
    case, source = pretrained.MODELS[name], pretrained.saved_model(name)
    np.savez(path := folder / "samples.npz", **(calibration := samples.drawn(case, seed=0)))
    int8, for_cpu = ("--quantize=int8", f"--calibration={path}"), ("--freeze", "--target=cpu")
    saved, _ = ours(source, folder / "int8", *int8, *for_cpu, "--onednn")
    file, seconds = ours(source, folder / "int8.onnx", *int8)
    half, _ = ours(source, folder / "half", f"--set={BFLOAT16}=ON", *for_cpu)
    load = serving.tensorflow()
    answers = (
        *(load(source), load(saved), on_onnx_runtime(file)),
        on_onnx_runtime(by_onnx_runtime(source, calibration, folder / "peer.onnx")),
        *(load(half), load(source, **{BFLOAT16: "ON"})),
    )
    unseen = batches(samples.drawn(case, seed=1), len(next(iter(case.short.values()))))
    want, *results = (np.concatenate(list(map(answer, unseen))) for answer in answers)
    spread = np.linalg.norm(want - want.mean(-1, keepdims=True))
    errors = [np.linalg.norm(got - want) / spread for got in results]
    base, speeds = in_turns([lambda f=f: [f(case.short)] for f in answers], tolerance=np.inf)
    shrunk = max(size(saved), size(file)) / size(source)
    return base, list(zip(speeds, errors, strict=True)), shrunk, seconds


def run(names):
    heading("Model", "float32", *SERIES, "Size in int8", "Quantizing")
    found = {}
    for name in names:
        with tempfile.TemporaryDirectory(dir=pretrained.saved_model(name).parent) as folder:
            base, found[name], shrunk, seconds = measured(name, Path(folder))
        cells = (f"{speed:.2f}x ({error:.3f})" for speed, error in found[name])
        row(name, f"{base * 1e3:,.0f} ms", *cells, f"{shrunk:.2f}", f"{seconds:.0f} s")
    columns = zip(*found.values(), strict=True)
    means = [statistics.geometric_mean(speed for speed, _ in column) for column in columns]
    row("geometric mean", "", *(f"{mean:.2f}x" for mean in means), "", "")
    print(f"\nIn bfloat16, graphwright is {means[3] / means[4]:.2f}x as fast as Grappler.")
    (path := cases.FOLDER / "lossy.svg").write_text(chart.speed_against_error(found, SERIES))
    print(f"The chart is in {path}")
