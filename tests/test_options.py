"""What follows from the options is current, and stored messages keep their meaning."""

import pytest

from graphwright.config.messages import options_to_proto
from graphwright.config.options import OPTIONS, Options
from graphwright.protos import jobs_pb2, options_pb2
from scripts.generate_options import generated_files
from tests.support import shell

RELEASED_FIELDS = """
1 config 2 fetch 3 feed 4 shape 5 trust_shapes 6 target 7 exact 8 fold_limit 9 disable_rule
10 inference_only 11 freeze 12 signature 13 tags 14 bind 15 rename 16 clear_devices
17 replace_device 18 store_weights 19 optimizer_options 20 hardware 21 memory_limit
22 precision_class 23 to_float32 24 onednn 25 xla 30 shard 31 shard_optimizer 32 bucket_size
"""


def test_the_generated_files_are_current():
    stale = [path.name for path, text in generated_files().items() if path.read_text() != text]
    assert not stale, "run make protos"


@pytest.mark.parametrize("message", [options_pb2.Options, jobs_pb2.Job])
def test_messages_have_the_declared_fields_under_their_released_numbers(message):
    numbers = {field.name: field.number for field in message.DESCRIPTOR.fields}
    words = RELEASED_FIELDS.split()
    assert set(zip(words[1::2], map(int, words[::2]), strict=True)) <= numbers.items()
    assert {(option.field, option.number) for option in OPTIONS.values()} <= numbers.items()


def test_the_defaults_are_spelled_out():
    message = options_to_proto(Options())
    assert (message.target, message.fold_limit, message.bucket_size) == ("portable", 102400, 2**24)
    assert message.HasField("exact") and not message.HasField("memory_limit")


def test_the_help_has_every_flag_in_plain_text():
    shown = " ".join(shell.graphwright("optimize", "--help").out.split())
    assert all(option.flag in shown for option in OPTIONS.values())
    assert "Default: 100KiB." in shown
    assert "](" not in shown and "`" not in shown
