"""Which ops may run without the user's leave: those whose effects end with the session.

An op with any effect is refused unless it is listed here. So is an unknown op.
"""

from __future__ import annotations

import functools
import re

from graphwright.ir import Effect, Op
from graphwright.ops import signatures
from graphwright.ops.registry import CLASSES

_FAMILIES = {
    "structure": """
        NoOp _(Device)?(Arg|Retval) Placeholder(WithDefault)? FakeParam DeviceIndex GuaranteeConst
        (Ref)?(Switch|Merge|Enter|Exit|NextIteration) _SwitchN Ref(Identity|Select) LoopCond
        ControlTrigger (Stateless|_)?(If|While) (Stateless)?Case (Stateful)?PartitionedCall
        """,
    "checks": "Assert CheckNumerics Print DebugGradient(Ref)?Identity Timestamp",
    "buffers": """
        Empty DeepCopy Inplace(Update|Add|Sub) ParallelConcat _ParallelConcat(Start|Update)
        _CopyFrom(GpuToHost|HostToGpu) _ScopedAllocator(Concat|Split)?
        """,
    "variables": r"""
        Variable VarHandleOp _VarHandlesOp (Destroy)?TemporaryVariable DestroyResourceOp
        ReadVariableOp _ReadVariablesOp VarIsInitializedOp IsVariableInitialized VariableShape
        DisableCopyOnRead Assign(Add|Sub)?(VariableOp)? (Resource)?StridedSliceAssign
        (Resource)?CountUpTo ResourceGather(Nd)? (Resource)?(Sparse)?Apply\w+
        (Resource)?Scatter(Nd)?(Update|Add|Sub|Mul|Div|Min|Max) Mutex(Lock)? ConsumeMutexLock
        """,
    "containers": r"""
        TensorArray\w* Stack(Push|Pop|Close)? Add(Many)?SparseToTensorsMap
        TakeManySparseFromTensorsMap (Is)?BoostedTrees\w+
        """,
    # A vocabulary is the one kind of file that is read: no model of text runs without its own.
    "tables": """
        (Anonymous)?(Mutable(Dense)?)?HashTable(OfTensors)? InitializeTable(FromDataset)?
        LookupTable(Find|Insert|Remove|Size|Import|Export) InitializeTableFromTextFile
        """,
    "random numbers": r"""
        Random(Uniform(Int)?|StandardNormal|Gamma|Poisson|Shuffle|Crop) Multinomial
        (Parameterized)?TruncatedNormal StatelessRandomGetAlg Rng(ReadAnd)?Skip NonDeterministicInts
        Stateful(Uniform(Int|FullInt)?|(Standard|Truncated)Normal|RandomBinomial)
        (All|(Log)?Uniform|(Learned|ThreadUnsafe)Unigram)CandidateSampler
        SampleDistortedBoundingBox Fractional(Avg|Max)Pool CudnnRNN(Backprop)?
        """,
    "datasets in memory": """
        (Tensor|(Sparse)?TensorSlice|Range|Random|Repeat|Take(While)?|Skip|Shard|Zip)Dataset
        (Concatenate|(Padded|Parallel|MapAnd)?Batch|Unbatch|Rebatch|(Sliding)?Window)Dataset
        ((Parallel|Flat)?Map|(Parallel)?(Filter|Interleave)|Scan|Reduce|Unique|Prefetch)Dataset
        (Shuffle(AndRepeat)?|GroupBy(Window|Reducer)|ParseExample|AssertCardinality)Dataset
        (Model|Optimize|Options|Finalize|MaxIntraOpParallelism|PrivateThreadPool)Dataset
        (List|IgnoreErrors|DenseToSparseBatch|DirectedInterleave|Sampling)Dataset
        Dataset(Cardinality|ToSingleElement) (W|Unw)rapDatasetVariant
        (Anonymous|OneShot|Make|Delete)?Iterator IteratorGetNext(Sync|AsOptional)?
        Iterator(To|From)StringHandle (Anonymous|Delete|Dummy)(Random)?SeedGenerator
        """,
    "devices of the session": """
        Collective(Reduce(Scatter)?|Gather|AllToAll|Bcast(Send|Recv)|Permute|AssignGroup)
        CollectiveInitializeCommunicator Nccl(AllReduce|Reduce|Broadcast) CrossReplicaSum AllToAll
        TPUReplicate(Metadata|dInput|dOutput) TPUCompilationResult TPUPartitioned(Input|Output)
        """,
    "XLA's arithmetic": """
        Xla(ReplicaId|Sharding|Dot|Conv|Einsum|Gather|Scatter|Pad|Dynamic(Update)?Slice|If|While)
        Xla((Variadic)?Reduce|ReduceWindow|ReducePrecision|SelectAndScatter|BroadcastHelper)
        Xla(Set|Remove)DynamicDimensionSize XlaSetBound
        Xla((Variadic|KeyValue)?Sort|Svd|SelfAdjointEig|RngBitGenerator|OptimizationBarrier)
        """,
}
"""Patterns of names, each of which stands for all versions of its ops."""
_LISTED = re.compile(rf"({'|'.join(' '.join(_FAMILIES.values()).split())})(V\d)?")

_NOT_MARKED_STATEFUL = frozenset(
    ("PyFuncStateless", "GenerateVocabRemapping", "MlirPassthroughOp", "CustomAggregator")
)
"""They run code, read files or change the process, although their signatures look pure."""

_DESCRIPTORS_IN_MEMORY = "descriptor_source", re.compile(r"local://|bytes://.*", re.S)
_HARMLESS_WITH = {
    "PrintV2": ("output_stream", re.compile(r"stdout|stderr|log\((info|warning|error)\)")),
    "DecodeProtoV2": _DESCRIPTORS_IN_MEMORY,
    "EncodeProto": _DESCRIPTORS_IN_MEMORY,
}
"""An attribute that may name a file, and the values that do not."""


def is_harmless(op: Op) -> bool:
    """Whether the op itself is known to be harmless. Its functions are judged apart."""
    if op.written_name in _HARMLESS_WITH:
        attribute, allowed = _HARMLESS_WITH[op.written_name]
        return bool(allowed.fullmatch(str(op.attr(attribute))))
    return _is_always_harmless(op.written_name)


@functools.cache
def _is_always_harmless(name: str) -> bool:
    signature = signatures.signature(name)
    if signature is None or name in _NOT_MARKED_STATEFUL:
        return False
    is_pure = (
        not signature.is_stateful
        and bool(signature.outputs)
        and not any(argument.is_ref for argument in signature.inputs)
        and CLASSES.get(name, Op).declared_effect in (None, Effect.NONE)
    )
    return is_pure or bool(_LISTED.fullmatch(name))
