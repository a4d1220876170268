"""Puts the functions that Python calls on a loaded model into the main graph, to be frozen with it.

Each gets a private signature. Most are what some signature wraps, and so share its nodes.
"""

from __future__ import annotations

import copy
from typing import NamedTuple

from graphwright.analysis.traversal import skip_identities
from graphwright.formats import attributes, linking, object_graph, startup
from graphwright.formats.object_graph import Exports
from graphwright.formats.signature_keys import SignatureKeys
from graphwright.ir import Function, FunctionRef, Node, ShapeAttr, Value, dtypes, shapes
from graphwright.ops.control_flow import Call
from graphwright.ops.signatures import shape_attr
from graphwright.ops.sources import FunctionBoundary, Identity, NoOp, Placeholder
from graphwright.passes.surgery.context import EditContext
from graphwright.passes.surgery.handles import HandleTracker
from graphwright.protos.graph_pb2 import FunctionDef
from graphwright.protos.object_graph_pb2 import FunctionSpec
from graphwright.protos.saved_model_pb2 import SignatureDef, TensorInfo
from graphwright.support.phrases import listing


class _Core(NamedTuple):
    """What a concrete function comes to, once the wrappers around one call are taken off."""

    function: str
    operands: tuple[int, ...]
    results: tuple[int, ...]
    """Positions: the outer argument for each inner one, and the inner result for each outer one."""


class _DroppedError(Exception):
    """A function cannot be kept, for this reason."""


def plan(edit: EditContext) -> Exports | None:
    """Give each function that can stay a private signature, and warn of the others."""
    has_no_objects = edit.is_for_one_file or edit.options.is_for_onnx
    if has_no_objects or not edit.header.HasField("object_graph_def"):
        return None
    try:
        if option := _changes_interface(edit):
            raise _DroppedError(f"{option} changes what they take or give")
        return _Planner(edit).exports()
    except _DroppedError as error:
        edit.context.workspace.warn(signatures_only(str(error)))
        return None


def signatures_only(reason: str) -> str:
    """Word the warning that a frozen model has no object graph."""
    return f"the frozen model has only its signatures, and no other Python attributes: {reason}"


def _changes_interface(edit: EditContext) -> str | None:
    options, keys = edit.options, SignatureKeys(edit.header)
    fed = (linking.find_named(edit.graph, name, "feed") for name in options.feeds)
    changes = {
        "--bind": options.bindings,
        "--feed": not all(isinstance(node.op, Placeholder) for node in fed),
        "--rename": any(keys.tensor(name, None) != name for name in options.renames),
        "--shard": options.shards or options.shard_optimizer,
    }
    return next((name for name, is_given in changes.items() if is_given), None)


class _Planner:
    def __init__(self, edit: EditContext) -> None:
        self._edit, self._tracker = edit, HandleTracker(edit.module)
        self._objects = copy.deepcopy(edit.header.object_graph_def)
        self._held = self._values_of_objects()
        self._endpoints: dict[str, SignatureDef] = {}

    def exports(self) -> Exports:
        edit, objects = self._edit, self._objects
        leaves = self._add_signatures()
        attributes = list(object_graph.attributes_of(objects))
        names = [f for _, i in attributes for f in object_graph.functions_of(objects.nodes[i])]
        reasons = self._add_functions(list(dict.fromkeys(names)))
        lost: dict[str, list[str]] = {}
        for path, number in attributes:
            item = objects.nodes[number]
            traces = object_graph.functions_of(item)
            kept = [name for name in traces if name not in reasons]
            if kept:
                leaves.append(number)
                if item.HasField("function"):
                    item.function.concrete_functions[:] = kept
                    item.function.function_spec.jit_compile = FunctionSpec.DEFAULT
            for reason in dict.fromkeys(reasons[name] for name in traces if name in reasons):
                count = sum(reasons.get(name) == reason for name in traces)
                part = f" ({count} of its {len(traces)} traces)" if kept else ""
                lost.setdefault(reason, []).append(path + part)
        for reason, paths in lost.items():
            edit.context.workspace.warn(f"the frozen model lacks {listing(paths)}: {reason}")
        for number, value in self._held.items():
            if objects.nodes[number].HasField("variable"):
                objects.nodes[number].variable.name = value.node.name
                leaves.append(number)
        for name, endpoint in self._endpoints.items():
            edit.header.signature_def[object_graph.endpoint_key(name)].CopyFrom(endpoint)
        headers = [self._header(name) for name in self._endpoints]
        return Exports(object_graph.pruned(objects, leaves, compacts=False), headers)

    def _values_of_objects(self) -> dict[int, Value]:
        """Find what each variable, table, asset and constant is in the main graph."""
        graph, saved, objects = self._edit.graph, self._edit.saved, self._objects
        assert saved is not None
        held = {number: graph.nodes[name].output(0) for number, name in saved.objects().items()}
        for number, item in enumerate(objects.nodes):
            if item.constant.operation in graph.nodes:
                held[number] = graph.nodes[item.constant.operation].output(0)
        for node in graph.nodes.values():
            if isinstance(node.op, Call) and node.op.callee.name in objects.concrete_functions:
                bound = objects.concrete_functions[node.op.callee.name].bound_inputs
                held.update(zip(bound[::-1], node.inputs[::-1], strict=False))
        return {number: x for number, x in held.items() if 0 <= number < len(objects.nodes)}

    def _function(self, name: str) -> Function:
        function = self._edit.module.functions.get(name)
        if (
            function is None
            or function.body is None
            or name not in self._objects.concrete_functions
        ):
            raise _DroppedError("graphwright cannot follow the function")
        return function

    def _bound(self, name: str) -> list[int]:
        return list(self._objects.concrete_functions[name].bound_inputs)

    def _parameters(self, name: str) -> list[Node]:
        arguments = self._function(name).arguments
        return arguments[: len(arguments) - len(self._bound(name))]

    def _add_signatures(self) -> list[int]:
        """Describe the chosen signatures' functions, and list their objects."""
        nodes, chosen = self._objects.nodes, startup.signatures(self._edit.header)
        holders = (c for c in nodes[0].children if c.local_name == object_graph.SIGNATURES)
        numbers = {
            c.local_name: c.node_id for each in holders for c in nodes[each.node_id].children
        }
        for key, signature in chosen.items():
            bare = nodes[numbers.get(key, 0)].bare_concrete_function
            name, keywords = bare.concrete_function_name, list(bare.argument_keywords)
            outputs = [x for k in sorted(signature.outputs) for x in _flat(signature.outputs[k])]
            counts = len(self._parameters(name)), len(self._function(name).results)
            if (len(keywords), len(outputs)) != counts or set(keywords) != set(signature.inputs):
                raise _DroppedError(f"the signature {key!r} differs from its function")
            inputs = {str(i): signature.inputs[keyword] for i, keyword in enumerate(keywords)}
            own = SignatureDef(inputs=inputs, outputs={str(i): x for i, x in enumerate(outputs)})
            self._endpoints[name] = self._shared(name) or own
        return [numbers[key] for key in chosen]

    def _add_functions(self, names: list[str]) -> dict[str, str]:
        """Describe these functions too. Returns the reason for each that cannot stay."""
        reasons, protected = {}, self._protected(names)
        for name in (name for name in names if name not in self._endpoints):
            try:
                self._endpoints[name] = self._shared(name) or self._called(name, protected)
            except _DroppedError as error:
                reasons[name] = str(error)
        return reasons

    def _written(self, name: str) -> set[int]:
        """Find the variables to which a function does more than read them."""
        function, nodes = self._edit.module.functions.get(name), self._objects.nodes
        if function is None or function.body is None:
            return set()
        pairs = zip(self._bound(name)[::-1], function.arguments[::-1], strict=False)
        variables = ((i, node.outputs[0]) for i, node in pairs if nodes[i].HasField("variable"))
        return {i for i, handle in variables if self._tracker.follow(handle).escape}

    def _protected(self, others: list[str]) -> set[int]:
        """Find the variables that the signatures only read; without any, the other functions."""
        served = list(self._endpoints) or [name for name in others if not self._written(name)]
        read = {number for name in served for number in self._bound(name)}
        return read.difference(*map(self._written, served))

    def _shared(self, name: str) -> SignatureDef | None:
        """Describe a function by the nodes of an earlier one that computes the same, if any."""
        core, count = self._core(self._function(name)), len(self._parameters(name))
        for other, theirs in self._endpoints.items():
            twin = self._core(self._function(other))
            if twin.function != core.function or not set(core.results) <= set(twin.results):
                continue
            pairs = dict.fromkeys(zip(core.operands, twin.operands, strict=True))
            is_one_to_one = len(pairs) == len(set(core.operands)) == len(set(twin.operands))
            if is_one_to_one and all(self._is_alike(name, i, other, j) for i, j in pairs):
                inputs = {str(i): theirs.inputs[str(j)] for i, j in pairs if i < count}
                outputs = (theirs.outputs[str(twin.results.index(k))] for k in core.results)
                if core.results:
                    return SignatureDef(inputs=inputs, outputs=_numbered(list(outputs)))
        return None

    def _is_alike(self, name: str, index: int, other: str, position: int) -> bool:
        """Whether two arguments are one object, or the second takes the first's shape."""
        mine, theirs = index - len(self._parameters(name)), position - len(self._parameters(other))
        if mine >= 0 and theirs >= 0:
            return self._bound(name)[mine] == self._bound(other)[theirs]
        if mine >= 0 or theirs >= 0:
            return False
        taken = shape_attr(self._endpoints[other].inputs[str(position)].tensor_shape).dims
        return shapes.join_shapes(self._shape(name, index).dims, taken) == taken

    def _core(self, function: Function) -> _Core:
        own = _Core(
            function.name, *(tuple(range(len(x))) for x in (function.arguments, function.results))
        )
        work = [
            node
            for node in function.graph.nodes.values()
            if type(node.op) not in (Identity, NoOp) and not isinstance(node.op, FunctionBoundary)
        ]
        if len(work) != 1 or not isinstance(op := work[0].op, Call):
            return own
        callee, positions = (
            self._edit.module.functions.get(op.callee.name),
            {node: i for i, node in enumerate(function.arguments)},
        )
        operands = [positions.get(skip_identities(value).node, -1) for value in work[0].inputs]
        results = [skip_identities(node.inputs[0]) for node in function.results]
        if (
            not (callee and callee.body)
            or -1 in operands
            or callee.name in self._edit.context.workspace.effects.recursive
        ):
            return own
        if any(value.node is not work[0] for value in results):
            return own
        inner = self._core(callee)
        return _Core(
            inner.function,
            tuple(operands[index] for index in inner.operands),
            tuple(inner.results[value.index] for value in results),
        )

    def _shape(self, name: str, index: int) -> ShapeAttr:
        header: FunctionDef = self._function(name).source.header
        stated = self._function(name).attrs.get("_input_shapes", ())
        if index < len(stated):
            return stated[index]  # type: ignore[no-any-return]
        attrs = header.arg_attr[index].attr if index in header.arg_attr else {}
        own = attrs["_output_shapes"].list.shape if "_output_shapes" in attrs else ()
        return shape_attr(own[0]) if own else ShapeAttr(None)

    def _called(self, name: str, protected: set[int]) -> SignatureDef:
        """Add a call of the function to the main graph."""
        edit, function, parameters = self._edit, self._function(name), self._parameters(name)
        if edit.options.signatures:
            raise _DroppedError("--signature keeps only the functions behind those signatures")
        if not protected.isdisjoint(self._written(name)):
            raise _DroppedError("that would write the weights which are frozen")
        types = [node.outputs[0].dtype for node in function.arguments]
        if dtypes.RESOURCE in (
            *types[: len(parameters)],
            *(x.op.attrs["T"] for x in function.results),
        ):
            raise _DroppedError("a variable or another resource is an argument or a result")
        if not self._held.keys() >= set(self._bound(name)):
            raise _DroppedError("the main graph lacks a resource or an asset for that")
        stem, inputs = edit.graph.unique_name("endpoint"), []
        for index, dtype in enumerate(types[: len(parameters)]):
            shape = self._shape(name, index)
            node = edit.add(f"{stem}/input", "Placeholder", dtype=dtype, shape=shape)
            inputs.append((node, _info(node.outputs[0], shape)))
        operands = [node.outputs[0] for node, _ in inputs] + [
            self._held[i] for i in self._bound(name)
        ]
        results = tuple(node.op.attrs["T"] for node in function.results)
        attrs = {"f": FunctionRef(name, ()), "Tin": tuple(types), "Tout": results}
        call = edit.graph.add(stem, edit.ops.get("StatefulPartitionedCall", attrs), operands)
        outputs = _numbered([_info(value, ShapeAttr(None)) for value in call.outputs])
        outputs = outputs or {"effects": TensorInfo(name=call.name)}
        return SignatureDef(inputs=_numbered([info for _, info in inputs]), outputs=outputs)

    def _header(self, name: str) -> FunctionDef:
        """Copy what callers see of a function: its parameters, and its results' shapes."""
        function, count = self._function(name), len(self._parameters(name))
        original: FunctionDef = function.source.header
        header = FunctionDef()
        header.signature.name = name
        header.signature.input_arg.extend(original.signature.input_arg[:count])
        header.signature.output_arg.extend(original.signature.output_arg)
        for index in range(count):
            if index in original.arg_attr:
                header.arg_attr[index].CopyFrom(original.arg_attr[index])
            shape = attributes.to_proto((self._shape(name, index),))
            header.arg_attr[index].attr["_output_shapes"].CopyFrom(shape)
        stated = []
        for value in (node.inputs[0] for node in function.results):
            hint = value.node.extras and value.node.extras.hint
            stated.append(
                hint[value.index] if hint and value.index < len(hint) else ShapeAttr(None)
            )
        header.attr["_output_shapes"].CopyFrom(attributes.to_proto(tuple(stated)))
        return header


def _flat(info: TensorInfo) -> list[TensorInfo]:
    """List the tensors of an output in the order of its function's results."""
    if info.HasField("coo_sparse"):
        coo = info.coo_sparse
        names = coo.indices_tensor_name, coo.values_tensor_name, coo.dense_shape_tensor_name
        return [TensorInfo(name=name) for name in names]
    parts = [tensor for part in info.composite_tensor.components for tensor in _flat(part)]
    return parts if info.HasField("composite_tensor") else [info]


def _numbered(infos: list[TensorInfo]) -> dict[str, TensorInfo]:
    return {str(index): info for index, info in enumerate(infos)}


def _info(value: Value, shape: ShapeAttr) -> TensorInfo:
    return TensorInfo(name=repr(value), tensor_shape=attributes.to_proto(shape).shape)
