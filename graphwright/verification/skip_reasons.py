"""Decides why a fetch is not run: it needs an op that is missing, or not known to be harmless."""

from __future__ import annotations

import os
from collections.abc import Sequence

from graphwright.executors.interface import Executor
from graphwright.executors.program import Program
from graphwright.ir import Module, Op
from graphwright.ops import signatures
from graphwright.ops.families import Formatted
from graphwright.ops.fused import Fused
from graphwright.ops.sources import SWAP_IN
from graphwright.ops.state import Variable
from graphwright.passes.remap.kernels import runs_on_cpu
from graphwright.phrases import listing


def skip_reason(
    program: Program, executor: Executor, feeds: Sequence[str], fetches: Sequence[str], allow: bool
) -> str | None:
    """Say why these fetches are not run, if so. What opening a session runs counts too."""
    if missing := sorted(executor.missing_ops(program, feeds, fetches)):
        return f"the {executor.name} executor lacks {', '.join(missing)}"
    if allow:
        return None
    ops = _ops_that_may_run(program, feeds, fetches)
    if doubtful := sorted({op.written_name for op in ops if not op.is_harmless}):
        return (
            f"it needs {listing(doubtful, 3)}, which may act outside the session; "
            "--allow-side-effects lets it"
        )
    return None


def _ops_that_may_run(program: Program, feeds: Sequence[str], fetches: Sequence[str]) -> set[Op]:
    module = program.module
    # Setting or reading a variable runs its control inputs, and nothing is fed then.
    variables = [f"^{n.name}" for n in module.main.nodes.values() if isinstance(n.op, Variable)]
    runs = program.subgraph(feeds, fetches), program.subgraph((), variables)
    roots = [node for run in (*runs, program.initialization()) for node in run.nodes]
    # TensorFlow may also call a function's gradient, or another implementation of it.
    ops = {node.op for node in program.calls.with_inner_nodes(roots)}
    calls = {name for name in module.functions if not signatures.signature(name)}
    return {op for op in ops if op.written_name not in calls}


def needs_gpu(module: Module) -> bool:
    """Whether TensorFlow's CPU kernels would refuse the module."""
    ops = {node.op for graph in module.graphs() for node in graph.nodes.values()}
    has_onednn = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1"
    return any(
        (isinstance(op, Fused) and not runs_on_cpu(op, has_onednn))
        or (isinstance(op, Formatted) and op.is_channels_first and not op.cpu_takes_channels_first)
        or op.attr("communication_hint") == "nccl"
        or op.written_name == SWAP_IN
        for op in ops
    )
