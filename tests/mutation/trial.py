"""Makes the mutant of a seed, gives it to graphwright with that seed's options, and judges."""

import shutil
import traceback
import warnings
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import graphwright
from graphwright.formats import ir_text, loading
from graphwright.formats.model import Kind, Model, Part
from graphwright.ops import signatures
from graphwright.optimizer import safety_net
from graphwright.protos.graph_pb2 import GraphDef
from graphwright.tools.inspection import reading
from graphwright.tools.report import closing, summaries
from tests.mutation.mutations import mutate

_STRICT = {"fail_on_optimizer_errors": True}
_CONFIGS = (
    {"auto_mixed_precision": "ON"},
    {"auto_mixed_precision_onednn_bfloat16": "ON"},
    {"auto_mixed_precision_cpu": "ON"},
    {"auto_parallel": {"enable": True, "num_replicas": 2}, "scoped_allocator_optimization": "ON"},
    {"arithmetic_optimization": "AGGRESSIVE", "constant_folding": "AGGRESSIVE"},
    {"debug_stripper": "ON", "pin_to_host_optimization": "ON"},
    {"cpu_layout_conversion": "NCHW_TO_NHWC"},
    {"function_optimization": "OFF"},
)
_ARGUMENTS = {
    "trust_shapes": (False, True),
    "target": ("portable", "portable", "cpu", "cpu", "gpu", "gpu", "tpu"),
    "freeze": (False, False, True),
    "inference_only": (False, True),
    "memory_limit": (None, None, None, 64),
    "xla": (*["off"] * 8, "regions", "graph"),
    "store_weights": (*["unchanged"] * 8, "float16", "int8"),
    "to_float32": (*[False] * 9, True),
}


class Outcome(NamedTuple):
    description: str
    is_refused: bool = False
    fault: str | None = None


def attempt(path, seed):
    """The model is a file or a folder; a checkpoint lies beside its .meta file."""
    random, model = Random(seed), loading.load(path)
    graph = _graph_of(model)
    mutations = mutate(graph, random)
    config = {k: v for each in _CONFIGS if random.random() < 0.12 for k, v in each.items()}
    arguments = {name: random.choice(values) for name, values in _ARGUMENTS.items()}
    if arguments["freeze"] and path.suffix == ".meta":
        arguments["checkpoint"] = path.with_suffix("")
    description = "\n  ".join([f"seed {seed}, {path.name}", *mutations, f"{config} {arguments}"])
    mutant = model.with_parts([Part([graph.SerializeToString()], model.parts[0].header)])
    with TemporaryDirectory() as scratch, warnings.catch_warnings(), safety_net.removed():
        warnings.simplefilter("error", RuntimeWarning)  # NumPy's would reach the user's terminal.
        source = _write(mutant, Path(scratch))
        try:
            if random.random() < 0.1:
                _inspect(source)
            page = Path(scratch, "report.html") if random.random() < 0.02 else None
            result = graphwright.optimize(source, config | _STRICT, report=page, **arguments)
            if random.random() < 0.25:  # The costs take half as long again.
                closing.summary(result.report, verbose=True)
                result.report.to_json()
        except graphwright.InputError:
            return Outcome(description, is_refused=True)
        except Exception:
            return Outcome(description, fault=traceback.format_exc())
    return Outcome(description, fault=_damage(result, graph))


def _write(model, scratch):
    source = file = scratch / "mutant"
    if model.folder:
        shutil.copytree(model.folder, source, copy_function=shutil.copyfile)
        source.chmod(0o700)
        file = source / "saved_model.pb"
    file.write_bytes(b"".join(model.encode(model.kind)))
    return source


def _inspect(source):
    summaries.of_model(graphwright.inspect(source))
    model = loading.load(source)
    reading.infer_types(module := reading.module_of(model, model.parts[0]))
    list(ir_text.lines(module))


def _damage(result, graph):
    """The name by which an opaque op goes must never reach a file."""
    written = Model.decode(Kind(result.report.format), memoryview(result.serialize()), "result")
    made_up = _unregistered_ops(_graph_of(written)) - _unregistered_ops(graph)
    return f"the result holds the ops {made_up}" if made_up else None


def _graph_of(model):
    return GraphDef.FromString(bytes(model.parts[0].graph_bytes))


def _unregistered_ops(graph):
    functions = graph.library.function
    ops = {node.op for nodes in (graph.node, *(f.node_def for f in functions)) for node in nodes}
    return {
        op for op in ops - {f.signature.name for f in functions} if not signatures.signature(op)
    }
