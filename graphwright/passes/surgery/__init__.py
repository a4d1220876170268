"""Edits that change what a model takes, gives or holds. They are made before any pass runs.

Unlike a pass, an edit was asked for by name. So it is made whatever the config says, and when it
cannot be made, the run fails.
"""

from __future__ import annotations

import pkgutil
from typing import NamedTuple

from graphwright.config.options import Options
from graphwright.passes.surgery.context import EditContext


class Edit(NamedTuple):
    """One change that the user asked for."""

    name: str
    """As the report lists it."""
    function: str
    """As `module:name` in this package. The module is imported only when the edit is made."""
    needs_dead_code_gone: bool = False

    def make(self, context: EditContext) -> None:
        """Make the change."""
        pkgutil.resolve_name(f"{__name__}.{self.function}")(context)


def edits(options: Options) -> list[Edit]:
    """List the edits that the options ask for, in the order in which to make them."""
    wanted = {
        Edit("bind", "binding:bind"): options.bindings,
        Edit("slice", "extraction:extract"): options.freeze,
        # A branch that a binding has made dead may be all that writes a variable.
        Edit("freeze", "freezing:freeze", bool(options.bindings)): options.freeze,
        Edit("devices", "devices:replace"): options.clear_devices or options.devices,
        Edit("rename", "renaming:rename"): options.renames,
    }
    return [edit for edit, is_wanted in wanted.items() if is_wanted]
