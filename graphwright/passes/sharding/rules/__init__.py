"""The sharding rule of each op, by family. Importing a family registers its rules."""

import importlib
import pkgutil

from graphwright.passes.sharding.rules.table import rule_of, strategies_of

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["rule_of", "strategies_of"]
