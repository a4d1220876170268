"""Each lowering has a case that is compared with TensorFlow."""

import importlib
from pathlib import Path

from graphwright.onnx import lowerings, table  # noqa: F401 (the first fills the tables)
from tests.executors.edges import oracle

MADE_BY_PASSES = """Attention BiasedConvolution BiasedProduct DequantizeLinear Gelu LayerNorm
    QuantizeLinear Recurrence RmsNorm SpatialMean"""
"""These are tested with their passes."""
INTERNAL = """HostConst _ArrayToList _CopyFromGpuToHost _CopyFromHostToGpu _FusedBatchNormEx
    _FusedConv3D _FusedDepthwiseConv2dNative _FusedMatMul _ListToArray _MklLayerNorm
    _MklNativeFusedConv2D _MklNativeFusedMatMul _Retval"""
"""Only TensorFlow's runtime makes these. Each shares the function of an op that has a case."""
TABLES = table.LOWERINGS, table.OF_COMPLEX, table.OF_STRINGS, table.OF_VARIANTS


def _ops_of(module):
    """A case that several families share is built once."""
    seen = set()
    for cases, dtype in getattr(module, "FAMILIES", {}).values():
        graph, _ = oracle.build({k: case for k, case in cases.items() if k not in seen}, 3, dtype)
        seen |= cases.keys()
        graph_def = graph.as_graph_def()
        for nodes in graph_def.node, *(each.node_def for each in graph_def.library.function):
            yield from (node.op for node in nodes)


def test_each_lowering_has_a_case():
    names = (f"{__package__}.{path.stem}" for path in Path(__file__).parent.glob("test_*.py"))
    tested = {op for name in names for op in _ops_of(importlib.import_module(name))}
    assert set().union(*TABLES) - tested == {*MADE_BY_PASSES.split(), *INTERNAL.split()}
    functions = {row.function for name, row in table.LOWERINGS.items() if name in tested}
    assert all(table.LOWERINGS[name].function in functions for name in INTERNAL.split())
