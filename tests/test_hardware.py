"""Descriptions of devices: presets, files, and what is refused."""

import json

import pytest

import graphwright
from graphwright.config import hardware
from graphwright.config.hardware import read_hardware
from graphwright.config.options import Options
from tests.support import shell
from tests.support.plain import SAMPLE


def device(source, target="portable"):
    return Options(hardware=read_hardware(source), target=target).device


@pytest.mark.parametrize("name", hardware.PRESETS)
def test_a_preset_fills_every_field(name):
    found = device(name)
    unset = {f.name for f in found.DESCRIPTOR.fields} - {f.name for f, _ in found.ListFields()}
    assert unset == (set() if found.kind == "gpu" else {"compute_capability"})
    assert found.half_flops >= found.flops > found.bandwidth >= found.host_bandwidth


@pytest.mark.parametrize("target", ["cpu", "gpu", "tpu"])
def test_a_target_has_a_typical_device(target):
    assert Options(target=target).device.kind == target


def test_files_and_dicts_say_the_same_and_presets_fill_the_gaps(tmp_path):
    fields = {"name": "t4", "memory_bytes": 1000}
    (tmp_path / "a.pbtxt").write_text('name: "t4" memory_bytes: 1000')
    (tmp_path / "a.json").write_text(json.dumps(fields))
    expected = hardware.preset("t4")
    expected.memory_bytes = 1000
    for source in (fields, tmp_path / "a.pbtxt", str(tmp_path / "a.json"), expected):
        assert device(source) == expected
    assert hardware.capability(expected) == (7, 5)


def test_a_device_of_ones_own_starts_from_its_kind():
    found = device({"name": "lab card", "kind": "gpu", "flops": 1e12})
    assert (found.name, found.flops) == ("lab card", 1e12)
    assert found.bandwidth == hardware.preset("a100").bandwidth
    assert device({"memory_bytes": 5}, "tpu").kind == "tpu"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("a10O", "Did you mean 'a100'"),
        ("missing/file.json", "no such hardware file"),
        ({"kind": "npu"}, "must be cpu, gpu or tpu"),
        ({"name": "t4", "kind": "cpu"}, "t4 is a gpu"),
        ({"flops": -1}, "must be positive"),
        ({"bandwidth": 1e-300}, "must be positive"),
        ({"compute_capability": "eight"}, "not a compute capability"),
        ({"memory": 1}, "memory"),
        (7, "must be a name, a path or a dict"),
    ],
)
def test_bad_descriptions_are_refused(source, cause):
    with pytest.raises(graphwright.InputError, match=cause):
        device(source)


@pytest.mark.parametrize("content", [b"", b"{", b"\xff\xfe\x00", b"flops: fast", b"[1]"])
def test_bad_files_are_named(tmp_path, content):
    (path := tmp_path / "card.txt").write_bytes(content)
    with pytest.raises(graphwright.InputError, match=r"card\.txt"):
        device(path)


def test_the_command_estimates_for_the_chosen_device(tmp_path):
    (source := tmp_path / "in.pbtxt").write_text(SAMPLE)
    command = "optimize", source, "-o", tmp_path / "out.pb", "--hardware", "h100"
    status, out, _ = shell.graphwright(*command)
    assert (status, "one request on h100" in out) == (0, True)
    status, _, err = shell.graphwright(*command, "--target", "cpu")
    assert (status, "the hardware is a gpu, but the target is cpu" in err) == (2, True)
