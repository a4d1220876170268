"""TensorFlow's fused kernels: emitted for a CPU or GPU, and taken apart for any other target."""

from graphwright.passes.remap import fusion, placement, widths
from graphwright.passes.remap.unfusing import unfuse
from graphwright.rewrite import Context

__all__ = ["run", "unfuse"]


def run(context: Context) -> None:
    if not context.workspace.uses_device_kernels:
        return
    if not context.may_be_differentiated:
        fusion.fuse(context)
    widths.stagger(context)
    placement.place_on_cpu(context)
