"""Builds `Options` from the keyword arguments of the Python API."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from graphwright.config.options import OPTIONS, Options
from graphwright.config.rewriter_config import read_config
from graphwright.support.errors import suggestion


def options_of(config: Any, arguments: Mapping[str, Any]) -> Options:
    """Checks and converts a config and keyword arguments, of which None means the default."""
    for name in arguments.keys() - OPTIONS.keys():
        raise TypeError(f"unexpected keyword argument {name!r}.{suggestion(name, OPTIONS)}")
    given = {name: value for name, value in arguments.items() if value is not None}
    values = {name: OPTIONS[name].form.from_keyword(name, value) for name, value in given.items()}
    rewriter, optimizer_options = read_config(config)
    options = Options(config=rewriter, optimizer_options=optimizer_options, **values)
    return options.using(
        config=config, hardware=given.get("hardware"), calibration=options.calibration
    )
