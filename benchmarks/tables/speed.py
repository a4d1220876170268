"""How fast each model runs in TensorFlow, as it is, optimized and tuned; and in ONNX Runtime."""

import functools
import statistics
import time

import graphwright
from benchmarks import chart, models, running
from benchmarks.cases import FOLDER
from benchmarks.display import heading, row

SERIES = ("graphwright", "tuned", "ONNX Runtime")
SECONDS, TUNING_SECONDS = 5, 30


def in_tensorflow(data, case, feeds):
    session = running.session(data, threads=1)
    session.run([name for name in case.fetches if ":" not in name])
    return functools.partial(session.run, [name for name in case.fetches if ":" in name], feeds)


def without_erfc(graph):
    """ONNX has no Erfc, so it becomes 1 - Erf."""
    for node in [node for node in graph.node if node.op == "Erfc"]:
        erf = graph.node.add(name=f"{node.name}/Erf", op="Erf", input=node.input, attr=node.attr)
        one = graph.node.add(name=f"{node.name}/one", op="Const", attr={"dtype": node.attr["T"]})
        one.attr["value"].tensor.CopyFrom(running.v1.make_tensor_proto(1, node.attr["T"].type))
        node.op, node.input[:] = "Sub", [one.name, erf.name]
    return graph


def in_onnx_runtime(data, case, feeds):
    """None for a training step, which tf2onnx cannot convert."""
    import onnxruntime
    import tf2onnx

    if "init" in case.fetches:
        return None
    graph = without_erfc(running.v1.GraphDef.FromString(data))
    model, _ = tf2onnx.convert.from_graph_def(
        graph, input_names=case.feeds, output_names=case.fetches
    )
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    return functools.partial(session.run, case.fetches, feeds)


def in_turns(steps):
    """The first step's median time, and how many times as fast each other one is."""
    first = [step() for step in steps]
    assert all(running.relative_error(result, first[0]) < 1e-3 for result in first)
    rounds, end = [], time.monotonic() + SECONDS
    while len(rounds) < 7 or time.monotonic() < end:
        rounds.append([])
        for step in steps:
            start = time.process_time()
            step()
            rounds[-1].append(time.process_time() - start)
    ratios = [
        statistics.median(times[0] / times[i] for times in rounds) for i in range(1, len(steps))
    ]
    return statistics.median(times[0] for times in rounds), ratios


def run(names):
    heading("Model", "TensorFlow with Grappler", *SERIES, "What tuning kept")
    found = {}
    for name in names:
        case = models.case(name)
        data, feeds = case.path.read_bytes(), running.inputs(case)
        options = {
            "fetches": case.fetches,
            "feeds": case.feeds,
            "trust_shapes": True,
            "target": "cpu",
        }
        check = graphwright.Check(inputs=feeds)
        tuned = graphwright.tune(data, seconds=TUNING_SECONDS, threads=1, check=check, **options)
        graphs = data, graphwright.optimize(data, **options).serialize(), tuned.result.serialize()
        steps = [
            *(in_tensorflow(each, case, feeds) for each in graphs),
            in_onnx_runtime(data, case, feeds),
        ]
        seconds, found[name] = in_turns([step for step in steps if step])
        cells = [*(f"{ratio:.2f}x" for ratio in found[name]), ""][: len(SERIES)]
        kept = [
            each.choice for each in tuned.attempts if each.outcome == "kept" and tuned.speedup > 1
        ]
        row(name, f"{seconds * 1e3:.1f} ms", *cells, ", ".join(kept) or "nothing")
    columns = [
        [ratios[i] for ratios in found.values() if i < len(ratios)] for i in range(len(SERIES))
    ]
    row(
        "geometric mean",
        "",
        *(f"{statistics.geometric_mean(c):.2f}x" if c else "" for c in columns),
        "",
    )
    (FOLDER / "speed.svg").write_text(chart.ratios(found, SERIES, "TensorFlow with Grappler"))
    print(f"\nThe chart is in {FOLDER / 'speed.svg'}")
