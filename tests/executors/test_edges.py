"""Every lowering gives TensorFlow's values and gradients on edge values and on empty tensors."""

import pytest

import graphwright
from graphwright.executors.xla.table import LOWERINGS
from graphwright.ops.sources import SWAP_IN, SWAP_OUT
from tests.executors.edges import elementwise, images, matrices, oracle, stateful, tensors
from tests.executors.features import every_table, suppressions
from tests.support.networks import built

FAMILIES = {
    "elementwise": (elementwise.cases("f32"), "f32"),
    "integers": (elementwise.cases("i32"), "i32"),
    "booleans": (elementwise.cases("bool") | {"band": tensors.MOVING["MatrixBandPart"]}, "bool"),
    "complex": (elementwise.OF_COMPLEX, "c64"),
    "moving": (tensors.MOVING, "f32"),
    "reducing": (tensors.REDUCING | tensors.CONSTANTS, "f32"),
    "layers": (tensors.LAYERS, "f32"),
    "images": (images.IMAGES, "f32"),
    "matrices": (matrices.DIAGONALS | matrices.ALGEBRA, "f32"),
    "variables": (stateful.HOLDING | stateful.UPDATING | stateful.OPTIMIZERS, "f32"),
    "integer_variables": (stateful.UPDATING, "i32"),
    "string_variables": (stateful.HOLDING, "string"),
    "random": (stateful.RANDOM, "f32"),
    "on_the_host": (stateful.ON_THE_HOST, "f32"),
    "lists_and_flow": (stateful.LISTS_AND_FLOW, "f32"),
}
REJECTED = {
    ("integers", 3): {"Inv", "RealDiv", "Reciprocal"},
    ("integers", 0): {"Inv", "RealDiv", "Reciprocal"},
    ("moving", 0): {"MirrorPad"},
    ("images", 0): {"mirrored_backward"},
    ("layers", 0): {"LSTMBlockCell"},
    ("on_the_host", 0): {"InitializeTableV2", "LookupTableImportV2"},
}
"""What TensorFlow itself refuses to run."""

WITHOUT_A_REFERENCE = {
    # TensorFlow's plain CPU build has no kernel for these.
    *["TPUReplicateMetadata", "TPUCompilationResult", "TPUReplicatedInput", "TPUReplicatedOutput"],
    *["ConfigureDistributedTPU", "ShutdownDistributedTPU", "XlaSetDynamicDimensionSize"],
    *["XlaReplicaId", "CrossReplicaSum", "AllToAll", "CollectivePermute"],
    *["_FusedConv3D", "_FusedDepthwiseConv2dNative", "_FusedBatchNormEx"],
    *["_MklLayerNorm", "_MklNativeFusedConv2D", "_MklNativeFusedMatMul"],
    "MutableDenseHashTable",
    SWAP_IN,
    SWAP_OUT,
    # These are jax2tf's, so JAX is their reference.
    *["XlaCallModule", "XlaSharding"],
    # It has a test of its own.
    "RngReadAndSkip",
    # These compute nothing from a tensor's elements.
    *["_Retval", "FakeParam", "InitializeTableFromTextFile", "InitializeTableFromTextFileV2"],
    *["CollectiveAssignGroupV2", "CollectiveInitializeCommunicator"],
}


@pytest.mark.parametrize("size", [3, 0])
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_are_tensorflows(family, size):
    cases, dtype = FAMILIES[family]
    faults, rejected = oracle.faults(cases, size, dtype)
    assert faults == {}
    assert rejected == REJECTED.get((family, size), set())


def test_every_lowering_has_a_case():
    used = set()
    for cases, dtype in FAMILIES.values():
        graph_def = oracle.build(cases, 3, dtype)[0].as_graph_def()
        bodies = graph_def.node, *(function.node_def for function in graph_def.library.function)
        used |= {node.op for nodes in bodies for node in nodes}
    used |= {
        node.op for build in (every_table, suppressions) for node in built(build).graph_def.node
    }
    assert LOWERINGS.keys() - used == WITHOUT_A_REFERENCE


@pytest.mark.parametrize("name", tensors.BAD)
def test_what_tensorflow_rejects_is_an_error(name):
    graph, (case,) = oracle.build({name: tensors.BAD[name]}, 3, "f32")
    feeds, fetches = oracle.feeds_of([case], 0), [y.name for y in case.outputs]
    for executor in "tensorflow", "numpy", "xla":
        with (
            graphwright.Runtime(executor).load(graph.as_graph_def()) as session,
            pytest.raises(graphwright.RunError),
        ):
            session.run(feeds, fetches)
