"""All that is known of an op, by family. Importing a family registers its ops."""

import importlib
import pkgutil

from graphwright.ops.registry import OpTable, make, names_of, versions

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")

__all__ = ["OpTable", "make", "names_of", "versions"]
