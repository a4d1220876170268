"""A replacement that is stopped at each of its file operations in turn, or meets another."""

import json
import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import tensorflow as tf

import graphwright
from graphwright.support import output, staging
from tests.support.interruption import interrupted
from tests.support.plain import SAMPLE
from tests.support.saved_models import add_files, answer, contents

pytestmark = pytest.mark.usefixtures("models")

MINE = {"train.py": b"1", "variables/notes": b"2", "assets/new.txt": b"in the way"}


@pytest.fixture
def tmp_path():
    """In memory where there is such a place: thousands of syncs would take a minute on a disk."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    ) as name:
        yield Path(name)


def visible(folder):
    return {name: data for name, data in contents(folder).items() if ".graphwright-" not in name}


def leftovers(folder):
    return list(folder.rglob(".graphwright-*"))


def prepared(case):
    """The source, the folder to start from, the output's name, and the files before and after."""
    (start := Path("start").absolute()).mkdir()
    source, name = Path("in").absolute(), "out"
    if case == "file":
        (source := source.with_suffix(".pbtxt")).write_text(SAMPLE)
        (start / (name := "out.pb")).write_bytes(b"old")
    elif case == "empty folder":
        (start / name).mkdir()
    elif case == "existing folder":
        add_files(Path("out").rename(start / name), MINE)
    graphwright.optimize(source).save(shutil.copytree(start, Path("end")) / name)
    return source, start, name, contents(start), contents(Path("end"))


def assert_nothing_loads(folder):
    with pytest.raises(OSError, match="SavedModel file does not exist"):
        tf.saved_model.load(str(folder))
    with pytest.raises(graphwright.InputError, match="write to the folder again"):
        graphwright.optimize(folder)


@pytest.mark.parametrize("case", ["file", "new folder", "empty folder", "existing folder"])
def test_a_kill_leaves_the_old_or_the_new_and_the_next_run_clears_up(case):
    source, start, name, old, new = prepared(case)
    result, seen = graphwright.optimize(source), set()
    for step, copy in enumerate(interrupted("kill", source, start, name)):
        state = "old" if visible(copy) == old else "new" if visible(copy) == new else "between"
        seen.add(state)
        if state == "between":
            assert_nothing_loads(copy / name)
        if step % 2:
            output.recover(copy / name)
            assert contents(copy) == (new if state == "new" else old) and not leftovers(copy)
        result.save(copy / name)
        assert contents(copy) == new and not leftovers(copy)
    is_one_step = case in ("file", "new folder")
    assert seen == ({"old", "new"} if is_one_step else {"old", "between", "new"})
    assert case == "file" or answer(copy / name) == 9


@pytest.mark.parametrize("case", ["file", "new folder", "existing folder"])
def test_an_error_at_any_step_is_explained_and_loses_nothing(case):
    source, start, name, old, new = prepared(case)
    states = [visible(copy) for copy in interrupted("fail", source, start, name)]
    # If the old graph cannot be read, its assets stay.
    assert old in states and all(state == old or state.items() >= new.items() for state in states)


@pytest.fixture
def half_switched():
    """The last state before the new graph arrives, and the files to go back to."""
    source, start, name, old, _ = prepared("existing folder")
    copies = interrupted("kill", source, start, name)
    return [copy for copy in copies if not (copy / "out/saved_model.pb").exists()][-1], old


def test_the_recovery_may_be_killed_too_and_spares_a_model_saved_since(half_switched):
    start, old = half_switched
    copies = interrupted("recover", Path("in").absolute(), start, "out")
    assert len(copies) > 10
    for copy in copies:
        if visible(copy) != old:
            assert_nothing_loads(copy / "out")
        output.recover(copy / "out")
        assert contents(copy) == old

    shutil.copytree("in", start / "out", dirs_exist_ok=True)
    theirs = visible(start)
    output.recover(start / "out")
    assert contents(start) == theirs


def test_a_journal_moves_nothing_outside_its_folder():
    Path("mine").write_text("mine")
    with staging.opened(Path("out").absolute(), "") as stage:
        moves = [[f"{stage.name}/taken", "../mine"], [f"{stage.name}/new", "absent"]]
        (stage / "journal").write_text(json.dumps({"replaces": None, "moves": moves}))
    assert Path("mine").read_text() == "mine"


@pytest.mark.parametrize("name", ["out", "fresh"])
def test_a_run_that_is_still_writing_is_not_disturbed(name):
    key = Path("saved_model.pb")
    with output.folder(name, [key], lambda *_: [key], pytest.fail) as draft:
        (draft / key).write_text("last")
        graphwright.optimize("in").save(name)
        assert answer(Path(name)) == 9
    assert (name / key).read_text() == "last" and not leftovers(Path())


def test_runs_that_write_one_folder_at_once_take_turns():
    results = [graphwright.optimize(name) for name in ("in", "out")] * 3
    wholes, ready = [], threading.Barrier(len(results))
    for number, result in enumerate(results[:2]):
        result.save(f"alone{number}")
        wholes.append(contents(Path(f"alone{number}")))

    def save(result):
        ready.wait()
        for _ in range(4):
            result.save("shared")

    with ThreadPoolExecutor(len(results)) as pool:
        list(pool.map(save, results))
    assert contents(Path("shared")) in wholes and not leftovers(Path())


def test_the_new_model_is_on_the_disk_before_the_old_one_goes(monkeypatch):
    synced, unsynced, fsync, rename = set(), [], os.fsync, os.rename

    def watched_fsync(descriptor):
        fsync(descriptor)
        synced.add(os.fstat(descriptor).st_ino)

    def watched_rename(source, target):
        drafts = Path("out").glob(".graphwright-*/new/**/*")
        unsynced.extend(path for path in drafts if path.stat().st_ino not in synced)
        rename(source, target)
        synced.discard(Path(target).parent.stat().st_ino if "/new/" in str(source) else None)

    monkeypatch.setattr(os, "fsync", watched_fsync)
    monkeypatch.setattr(os, "rename", watched_rename)
    graphwright.optimize("in").save("out")
    assert not unsynced
    assert {path.stat().st_ino for path in (Path("out"), *Path("out").rglob("*"))} <= synced
