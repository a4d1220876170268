"""XlaCallModule, in which jax2tf embeds a JAX function as StableHLO. JAX calls it as an export."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import mlir
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from graphwright.executors.xla import derivatives, staging
from graphwright.executors.xla.table import Site, lowers, rows
from graphwright.executors.xla.values import Ints, Traced
from graphwright.ir import Op, Unsupported, shapes
from graphwright.ops.strings import encoded

_TRIALS = (48, 2), (80, 3)
"""The first symbol is tried as this number, and each next one as this many times more."""

rows(XlaSharding=lambda _, x: [x])


@lowers("XlaCallModule")
def _call_module(at: Site, *operands: Traced) -> list[Traced]:
    """Its gradient, if it has one, is a custom gradient around it."""
    exported = _exported(at.op, tuple(x.shape for x in operands))
    if (device := jax.config.jax_default_device) and not exported.disabled_safety_checks:
        kinds = {"gpu" if name in ("cuda", "rocm") else name for name in exported.platforms}
        if getattr(device, "platform", device) not in kinds:
            raise ValueError(f"jax2tf made it only for {', '.join(exported.platforms)}")
    call = jax.custom_batching.sequential_vmap(exported.call) if operands else exported.call
    results = call(*map(derivatives.constant, operands))
    results = staging.varying_along(staging.varying_axes(operands), results)
    reason = at.trace.describe(at.node, "jax2tf gave it no gradient")
    return derivatives.without_derivative(reason, results, operands)


class _Module:
    """The StableHLO of an op. If it is for several platforms, it first takes the index of one."""

    def __init__(self, op: Op) -> None:
        if op.attr("function_list"):
            raise Unsupported("its module calls functions of TensorFlow's")
        if op.attr("dim_args_spec") or op.attr("has_token_input_output"):
            raise Unsupported("its module follows a calling convention that JAX has dropped")
        self.code, self._leading = encoded(op, "module"), int(len(op.attr("platforms")) > 1)
        with make_ir_context():
            types = _main(self._read()).type.inputs[self._leading :]
            if len(types) != len(op.input_dtypes):
                raise Unsupported("its module has ordered effects, or other arguments than the op")
            self.argument_shapes = [_shape(each) for each in types]

    def _read(self) -> Any:
        try:
            return mlir.deserialize_portable_artifact(self.code)
        except (jax.errors.JaxRuntimeError, ir.MLIRError) as error:
            raise Unsupported(f"JAX cannot read its module: {error}") from None

    def result_shapes(self, given: Sequence[Ints]) -> list[Any]:
        """Have XLA refine the module for these arguments. That checks its assertions on them."""
        with make_ir_context(), ir.Location.unknown():
            module = self._read()
            inner = _main(module)
            inner.attributes["sym_name"] = ir.StringAttr.get("polymorphic_main")
            inner.attributes["sym_visibility"] = ir.StringAttr.get("private")
            caller = ir.Module.parse(self._caller(inner.type, given))
            module.body.append(_main(caller))
            code = module.operation.get_asm(enable_debug_info=False).encode()
            try:
                refined = mlir.refine_polymorphic_shapes(
                    code, enable_shape_assertions=True, enable_shardy=True
                )
            except jax.errors.JaxRuntimeError as error:
                raise ValueError(f"its module does not take these shapes: {error}") from None
            return [_shape(each) for each in _main(ir.Module.parse(refined)).type.results]

    def _caller(self, callee: Any, given: Sequence[Ints]) -> str:
        """Spell a `main` with static arguments that calls the module's own."""
        index, wanted = callee.inputs[: self._leading], callee.inputs[self._leading :]
        lines, parameters = [f"%index = stablehlo.constant dense<0> : {each}" for each in index], []
        for i, (shape, dynamic) in enumerate(zip(given, wanted, strict=True)):
            static = ir.RankedTensorType.get(shape, dynamic.element_type)
            parameters.append(f"%given{i}: {static}")
            lines.append(f"%x{i} = stablehlo.convert %given{i} : ({static}) -> {dynamic}")
        operands = ", ".join(["%index"] * len(index) + [f"%x{i}" for i in range(len(wanted))])
        ys = ", ".join(f"%y{i}" for i in range(len(callee.results)))
        types = ", ".join(map(str, callee.results))
        return f"""
            func.func private @polymorphic_main{callee}
            func.func public @main({", ".join(parameters)}) -> ({types}) {{
                {" ".join(lines)}
                {ys} = call @polymorphic_main({operands}) : {callee}
                return {ys} : {types}
            }}"""


def _main(module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def _shape(tensor: Any) -> tuple[int | None, ...]:
    return tuple(None if size < 0 else size for size in tensor.shape)


def _fitted(seen: Sequence[int], trials: Sequence[dict[Any, int]]) -> Any:
    """Express a size as a multiple of up to two symbols, from what it is in each trial."""
    for count in range(3):
        for chosen in itertools.combinations_with_replacement(trials[0], count):
            products = [math.prod(trial[symbol] for symbol in chosen) for trial in trials]
            factor = seen[0] // products[0]
            if [factor * product for product in products] == list(seen):
                return factor * math.prod(chosen)
    raise Unsupported("the size of a result is no multiple of the symbolic sizes")


def _trials(given: Iterable[Any]) -> list[dict[Any, int]]:
    """Give numbers to the symbolic ones of these sizes, in ways that keep their relations."""
    symbolic = list(filter(jax.export.is_symbolic_dim, given))
    names = sorted({name for size in symbolic for name in size._get_vars()})
    choices = [{name: base * step**i for i, name in enumerate(names)} for base, step in _TRIALS]
    trials = [{size: size._evaluate(each) for size in symbolic} for each in choices]
    return trials if symbolic else trials[:1]


def _signature(module: _Module, given: Sequence[Ints]) -> tuple[list[Any], list[Any]]:
    """Give the shapes of the arguments, with a symbol for each free size, and of the results."""
    pairs = list(map(list, map(zip, given, module.argument_shapes)))
    free = dict.fromkeys(size for each in pairs for size, stated in each if stated is None)
    names = jax.export.symbolic_shape(", ".join(f"n{i}" for i in range(len(free))))
    symbols, trials = dict(zip(free, names, strict=True)), _trials(free)
    arguments = [[symbols[n] if stated is None else stated for n, stated in x] for x in pairs]
    found = [module.result_shapes([tuple(t.get(n, n) for n in x) for x in given]) for t in trials]
    named = [{symbols[size]: n for size, n in trial.items()} for trial in trials]
    by_result = (zip(*each, strict=True) for each in zip(*found, strict=True))
    return arguments, [[_fitted(seen, named) for seen in each] for each in by_result]


@functools.lru_cache(maxsize=64)
def _exported(op: Op, given: tuple[Ints, ...]) -> Any:
    """Put the module into the export of a stand-in, so that JAX fills in the other fields."""
    module = _Module(op)
    arguments, results = module.argument_shapes, [shape.dims for shape in op.attr("Sout")]
    if None in map(shapes.all_ints, (*arguments, *results)):
        arguments, results = _signature(module, given)

    def stand_in(*_: Traced) -> list[Traced]:
        return list(map(jnp.zeros, results, (dtype.numpy for dtype in op.output_dtypes)))

    platforms = [name.lower() for name in op.attr("platforms")]
    is_checked = platforms and "platform" not in op.attr("disabled_checks")
    export = jax.export.export(
        jax.jit(stand_in, keep_unused=True),
        platforms=platforms or None,
        disabled_checks=[] if is_checked else [jax.export.DisabledSafetyCheck.platform()],
    )
    types = (dtype.numpy for dtype in op.input_dtypes)
    exported = export(*map(jax.ShapeDtypeStruct, arguments, types))
    return dataclasses.replace(
        exported, fun_name=op.name, mlir_module_serialized=module.code, uses_global_constants=True
    )
