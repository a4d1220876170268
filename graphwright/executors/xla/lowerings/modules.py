"""XlaCallModule, in which jax2tf embeds a JAX function as StableHLO. JAX calls it as an export."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import mlir
from jax.extend.mlir import ir
from jax.interpreters.mlir import make_ir_context

from graphwright.executors.xla import derivatives, sizes, staging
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
        if (
            op.attr("function_list")
            or op.attr("dim_args_spec")
            or op.attr("has_token_input_output")
        ):
            raise Unsupported(
                "its module calls TensorFlow, or follows a convention that JAX has dropped"
            )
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
        static = [
            ir.RankedTensorType.get(s, t.element_type) for s, t in zip(given, wanted, strict=True)
        ]
        parameters = ", ".join(f"%given{i}: {each}" for i, each in enumerate(static))
        lines = [f"%index = stablehlo.constant dense<0> : {each}" for each in index]
        lines += (
            f"%x{i} = stablehlo.convert %given{i} : ({a}) -> {b}"
            for i, (a, b) in enumerate(zip(static, wanted, strict=True))
        )
        operands = ", ".join(["%index"] * len(index) + [f"%x{i}" for i in range(len(wanted))])
        ys, types = (
            ", ".join(each)
            for each in ([f"%y{i}" for i in range(len(callee.results))], map(str, callee.results))
        )
        return f"""
            func.func private @polymorphic_main{callee}
            func.func public @main({parameters}) -> ({types}) {{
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


def _trials(symbolic: Sequence[Any]) -> list[dict[Any, int]]:
    """Give numbers to symbolic sizes, in ways that keep their relations."""
    names = sorted({name for size in symbolic for name in size._get_vars()})
    assignments = ({name: base * step**i for i, name in enumerate(names)} for base, step in _TRIALS)
    return (
        [{size: size._evaluate(each) for size in symbolic} for each in assignments]
        if names
        else [{}]
    )


@functools.lru_cache(maxsize=64)
def _exported(op: Op, given: tuple[Ints, ...]) -> Any:
    """Put the module into the export of a stand-in, so that JAX fills in the other fields."""
    module = _Module(op)
    pairs = [
        list(zip(*both, strict=True)) for both in zip(given, module.argument_shapes, strict=True)
    ]
    free = dict.fromkeys(size for each in pairs for size, stated in each if stated is None)
    names = jax.export.symbolic_shape(", ".join(f"n{i}" for i in range(len(free))))
    symbols = dict(zip(free, names, strict=True))
    arguments = [
        [symbols[size] if stated is None else stated for size, stated in each] for each in pairs
    ]
    results: list[Any] = [shape.dims for shape in op.attr("Sout")]
    if free or None in map(shapes.all_ints, results):
        trials = _trials([size for size in free if sizes.are_symbolic([size])])
        found = [
            module.result_shapes([tuple(t.get(n, n) for n in shape) for shape in given])
            for t in trials
        ]
        named = [{symbols[size]: n for size, n in trial.items()} for trial in trials]
        results = [
            [_fitted(seen, named) for seen in zip(*each, strict=True)]
            for each in zip(*found, strict=True)
        ]

    def stand_in(*_: Traced) -> list[Traced]:
        return list(map(jnp.zeros, results, (dtype.numpy for dtype in op.output_dtypes)))

    platforms = [name.lower() for name in op.attr("platforms")]
    is_checked = platforms and "platform" not in op.attr("disabled_checks")
    export = jax.export.export(
        jax.jit(stand_in, keep_unused=True),
        platforms=platforms or None,
        disabled_checks=[] if is_checked else [jax.export.DisabledSafetyCheck.platform()],
    )
    exported = export(
        *map(jax.ShapeDtypeStruct, arguments, (dtype.numpy for dtype in op.input_dtypes))
    )
    return dataclasses.replace(
        exported, fun_name=op.name, mlir_module_serialized=module.code, uses_global_constants=True
    )
