import warnings

import pytest

from graphwright import InputError
from graphwright.executors.placement import Placement, PlacementWarning
from graphwright.executors.setup import Device, Setup
from graphwright.ir import Node, Op

DEVICES = [Device("cpu", 0), Device("cpu", 1), Device("gpu", 0)]


def node(name, device):
    return Node(name, Op("NoOp", {}), device)


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("", "cpu:0"),
        ("/cpu:1", "cpu:1"),
        ("CPU:1", "cpu:1"),
        ("/device:GPU:*", "gpu:0"),
        ("/device:XLA_GPU:0", "gpu:0"),
        ("/job:localhost", "cpu:0"),
        ("/job:localhost/replica:0/task:0/device:CPU:1", "cpu:1"),
        ("/cpu:2", None),
        ("/device:TPU:0", None),
        ("/job:ps/cpu:0", None),
        ("/task:1", None),
        ("no such thing", None),
    ],
)
def test_device_names(text, name):
    found = Placement(Setup(), DEVICES).find(text)
    assert (found and found.name) == name


def test_policies_for_an_absent_device():
    strays = node("a", "/gpu:3"), node("b", "/gpu:3")
    with pytest.raises(InputError, match="'a' is placed on '/gpu:3'"):
        Placement(Setup(absent_device="error"), DEVICES).check(strays[0])
    for policy, expected in ("warn", [PlacementWarning]), ("silent", []):
        placement = Placement(Setup(absent_device=policy), DEVICES)
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert list(map(placement.check, strays)) == [DEVICES[0]] * 2
        assert [warning.category for warning in caught] == expected


def test_each_node_is_logged_once():
    log = []
    placement = Placement(Setup("gpu", log_placement=lambda *entry: log.append(entry)), DEVICES)
    for placed in [node("a", ""), node("b", "/cpu:1")] * 2:
        placement.log(placed.name, placement.check(placed))
    assert log == [("a", "gpu:0"), ("b", "cpu:1")]


def test_bad_setups():
    with pytest.raises(InputError, match="no tpu to run on, only cpu:0, cpu:1, gpu:0"):
        Placement(Setup("tpu"), DEVICES)
    for wrong in (
        {"device": "cuda"},
        {"absent_device": "loud"},
        {"threads": 0},
        {"cpu_devices": "2"},
    ):
        with pytest.raises(InputError):
            Setup(**wrong)
