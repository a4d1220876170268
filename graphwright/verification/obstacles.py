"""What keeps a result from being compared: ops that must not run, cannot run, or are random."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from graphwright.executors.dependence import Dependence
from graphwright.executors.interface import Executor
from graphwright.executors.program import Program
from graphwright.ir import Effect, Module, Node, dtypes
from graphwright.ops.fused import Fused
from graphwright.ops.traits import costs, layouts
from graphwright.passes.remap.kernels import runs_on_cpu

_OUTSIDE = re.compile(
    r"^(Eager)?PyFunc|^Save|^WriteFile|^MergeV2Checkpoints|Summary(File|Db)?Writer|^Write.*Summary"
    r"|^DatasetToTFRecord|^(Cache|Snapshot|DataService|Sql).*Dataset|^(Try)?Rpc|^Debug.*V[23]"
    r"|^Debug(Identity|NanCount|NumericSummary)|^(Abort|RegisterDataset|CreateSummary)"
)
_RANDOM = re.compile(r"Random|Normal$|Multinomial|Sampler|Sample|Shuffle|^Fractional")


def reaches_outside(node: Node) -> bool:
    """Whether it writes files, calls Python or talks to a server."""
    return bool(_OUTSIDE.search(node.op.name)) or "file://" in str(node.op.attr("output_stream"))


def is_unseeded(node: Node) -> bool:
    op = node.op
    if op.name == "Timestamp":
        return True
    is_random = op.effect is not Effect.NONE and bool(_RANDOM.search(op.name))
    return is_random and not (op.attr("seed") or op.attr("seed2"))


def refusal(
    program: Program, executor: Executor, feeds: Sequence[str], fetches: Sequence[str], allow: bool
) -> str | None:
    """Why these fetches are not run. A model's own initializers count too."""
    nodes = Dependence(program.module, feeds).running(fetches)
    nodes += Dependence(program.module, program.assets).running(program.initializers)
    if not allow and (culprit := next(filter(reaches_outside, nodes), None)):
        return (
            f"it needs {culprit.op.name}, which writes files or runs code; "
            "--allow-side-effects lets it"
        )
    if missing := sorted(executor.missing_ops(program, feeds, fetches)):
        return f"the {executor.name} executor lacks {', '.join(missing)}"
    return None


def is_tensor(program: Program, fetch: str) -> bool:
    """False for a handle or a list, which cannot be fetched."""
    node = Dependence(program.module).source(fetch)
    _, _, port = fetch.partition(":")
    outputs = node.outputs[int(port or 0) :][:1] if node else ()
    return all(value.dtype not in (dtypes.RESOURCE, dtypes.VARIANT) for value in outputs)


def needs_gpu(module: Module) -> bool:
    """Whether TensorFlow's CPU kernels would refuse it."""
    ops = {node.op for graph in module.graphs() for node in graph.nodes.values()}
    first = (op for op in ops if op.name in layouts.FORMATTED and layouts.is_channels_first(op))
    has_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
    if not all(runs_on_cpu(op, has_onednn) for op in ops if isinstance(op, Fused)):
        return True
    is_nccl = any(op.attr("communication_hint") == "nccl" for op in ops)
    return (
        is_nccl
        or any(op.name == costs.SWAP_IN for op in ops)
        or not all(map(layouts.cpu_takes_channels_first, first))
    )
