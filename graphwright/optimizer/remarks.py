"""Says why a setting does not do what it reads as. None is silently ignored."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from graphwright.config.options import Options
from graphwright.config.target import Target
from graphwright.optimizer.catalog import BY_NAME, BY_TOGGLE, CSE, Builtin
from graphwright.protos.rewriter_config_pb2 import RewriterConfig

_MIXED = tuple(name for name in BY_NAME if name.startswith("auto_mixed_precision"))
_BFLOAT16 = "auto_mixed_precision_onednn_bfloat16"
_FIELDS_OF_PASSES = {
    "cpu_layout_conversion": "layout",
    "experimental_disable_compressed_tensor_optimization": "constfold",
    "experimental_disable_folding_quantization_emulation": "constfold",
    "memory_optimizer_target_node_name_scope": "memory",
    "scoped_allocator_opts": "scoped_allocator",
}
_OPTIONS_OF_PASSES = {
    "memory_limit": ("--memory-limit", ("memory",)),
    "precision_classes": ("--precision-class", _MIXED),
    "quantize": ("--quantize", ("quantize",)),
    "to_float32": ("--to-float32", ("to_float32",)),
    "onednn": ("--onednn", ("remap",)),
    "store_weights": ("--store-weights", ("store_weights",)),
    "xla": ("--xla", ("xla",)),
    "shards": ("--shard", ("autoparallel",)),
    "shard_optimizer": ("--shard-optimizer", ("autoparallel",)),
    "bucket_size": ("--bucket-size", ("scoped_allocator",)),
}
_SESSION_OPTIMIZER = {
    "opt_level": "the RewriterConfig's toggles",
    "do_common_subexpression_elimination": "common_subgraph_elimination",
    "do_constant_folding": "constant_folding",
    "do_function_inlining": "function_optimization",
    "max_folded_constant_in_bytes": "--fold-limit",
}
"""These steer an optimizer that a session runs apart from Grappler. Each with its like here."""
_DEFAULTS = Options()


def remarks(options: Options, running: set[str]) -> Iterator[str]:
    """Warn of each setting that has no effect, given the passes that run."""
    config = options.config
    settings = {descriptor.name: _spelled(descriptor, v) for descriptor, v in config.ListFields()}
    if settings.pop("disable_meta_optimizer", None):
        yield from (f"{name} has no effect: disable_meta_optimizer is set" for name in settings)
    else:
        yield from filter(None, (_remark(*entry, config, running) for entry in settings.items()))
    for name, (flag, readers) in _OPTIONS_OF_PASSES.items():
        if getattr(options, name) != getattr(_DEFAULTS, name) and running.isdisjoint(readers):
            yield f"{flag} has no effect: the {readers[0]} pass does not run"
    if options.opset != _DEFAULTS.opset and not options.is_for_onnx:
        yield "--opset has no effect but on an .onnx output"
    yield from _optimizer_options_remarks(options)
    if Target.of(options).compiles_layers and "remap" in running:
        cause = "global_jit_level" if options.has_global_jit else "--xla graph"
        if options.onednn:
            yield f"--onednn fuses nothing under {cause}: XLA has no fused kernels"
        if settings.get("remapping") in ("ON", "AGGRESSIVE"):
            yield f"remapping fuses nothing under {cause}: XLA has no fused kernels"


def _optimizer_options_remarks(options: Options) -> Iterator[str]:
    for field, _ in options.optimizer_options.ListFields() if options.optimizer_options else ():
        if instead := _SESSION_OPTIMIZER.get(field.name):
            yield (
                f"optimizer_options.{field.name} has no effect: only a session reads it. "
                f"Use {instead}"
            )
        elif field.name == "cpu_global_jit" and not options.has_global_jit:
            yield "optimizer_options.cpu_global_jit has no effect unless global_jit_level is on"


def _spelled(descriptor: Any, value: Any) -> str:
    """An enum's name. Any other field counts as ON, unless what it says is that a pass is off."""
    if descriptor.enum_type is not None:
        return str(descriptor.enum_type.values_by_number[value].name).replace("NO_MEM_OPT", "OFF")
    if descriptor.name == "auto_parallel":
        return "ON" if value.enable or value.num_replicas else "OFF"
    return "OFF" if descriptor.name == "disable_model_pruning" else "ON"


def _remark(name: str, setting: str, config: RewriterConfig, running: set[str]) -> str | None:
    builtin = BY_TOGGLE.get(name)
    is_mlir = setting.startswith("EXPERIMENTAL")
    if is_mlir and not (builtin and builtin.name in running):
        return f"{name} is {setting}: there is no MLIR here, so the pass is off"
    if builtin is not None:
        return _toggle_remark(builtin, "OFF" if is_mlir else setting, config, running)
    if name == "disable_tfg_optimizer":
        return f"{name} has no effect: there is no MLIR here"
    if name in _FIELDS_OF_PASSES and _FIELDS_OF_PASSES[name] not in running:
        return f"{name} has no effect: the {_FIELDS_OF_PASSES[name]} pass does not run"
    if name.endswith("verifier_config") and getattr(config, name).verification_timeout_in_ms:
        return f"{name}.verification_timeout_in_ms has no effect"
    return None


def _toggle_remark(
    builtin: Builtin, setting: str, config: RewriterConfig, running: set[str]
) -> str | None:
    name, runs = builtin.toggle, builtin.name in running
    if setting == "OFF":
        return f"{name} has no effect: a listed {builtin.name} pass runs anyway" if runs else None
    if runs:
        if (builtin.name, setting) == ("constfold", "AGGRESSIVE") and config.optimizers:
            return f"{name} is {setting}, but as in TensorFlow a listed constfold pass never is"
        return None
    if name == "auto_mixed_precision_mkl" and _BFLOAT16 in running:
        return f"{name} has no effect: it is another name for {_BFLOAT16}"
    if config.optimizers:
        return f"{name} has no effect: optimizers does not list {builtin.name}"
    if builtin.name == CSE:
        return f"{name} has no effect while arithmetic_optimization is OFF"
    if name == "remapping":
        return f"{name} fuses nothing unless --target is cpu or gpu"
    if name == "auto_parallel":
        return f"{name} has no effect without enable: true and at least two replicas"
    return f"{name} is {setting}, but as in TensorFlow only ON enables it"
