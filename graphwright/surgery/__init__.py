"""Edits that change what a model takes, gives or holds. They are made before any pass runs.

Unlike a pass, an edit was asked for by name. So it is made whatever the config says, and when it
cannot be made, the run fails.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from graphwright.options import Options
from graphwright.surgery import binding, devices, freezing, renaming, slicing
from graphwright.surgery.draft import Draft


class Edit(NamedTuple):
    name: str
    """In the report."""
    make: Callable[[Draft], None]
    needs_dead_code_gone: bool = False


def edits(options: Options) -> list[Edit]:
    wanted = {
        Edit("bind", binding.bind): options.bindings,
        Edit("slice", slicing.keep_what_serves): options.freeze,
        # A branch that a binding has killed may be all that writes a variable.
        Edit("freeze", freezing.freeze, bool(options.bindings)): options.freeze,
        Edit("devices", devices.replace): options.clear_devices or options.devices,
        Edit("rename", renaming.rename): options.renames,
    }
    return [edit for edit, is_wanted in wanted.items() if is_wanted]
