"""Converts `Options` to and from the message that the service and job files use."""

from __future__ import annotations

from graphwright.config.arguments import options_of
from graphwright.config.options import OPTIONS, Options
from graphwright.config.rewriter_config import Config
from graphwright.protos import options_pb2
from graphwright.support import schema
from graphwright.support.errors import InputError


def options_to_proto(options: Options) -> options_pb2.Options:
    """Sets every field, so that the message means the same to a reader with other defaults."""
    fields = {o.field: o.form.to_field(getattr(options, name)) for name, o in OPTIONS.items()}
    try:
        return options_pb2.Options(
            config=options.config, optimizer_options=options.optimizer_options, **fields
        )
    except ValueError:
        raise InputError("the names in the options must be valid UTF-8") from None


def options_from_proto(message: options_pb2.Options) -> Options:
    """Reads the message, refusing whatever the command would refuse. It opens no file."""
    stated, given = {field.name: value for field, value in message.ListFields()}, {}
    for name, option in OPTIONS.items():
        if option.field in stated:
            try:
                given[name] = option.form.from_field(stated[option.field])
            except InputError as error:
                raise InputError(f"the {option.field} {error}") from None
    options = options_of(Config(message.config, message.optimizer_options), given)
    if schema.discard_unknown_fields(options_pb2.Options.FromString(message.SerializeToString())):
        raise InputError("the options set a field that this version of graphwright does not have")
    return options
