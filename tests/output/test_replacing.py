"""What an output replaces, what it keeps, and what is refused."""

import json
import os
import resource
import shutil
import stat
from pathlib import Path

import numpy as np
import pytest

import graphwright
from tests.support.plain import SAMPLE, command
from tests.support.saved_models import add_files, answer, contents
from tests.support.shell import graphwright as shell

pytestmark = pytest.mark.usefixtures("models")

IN, OUT = Path("in"), Path("out")
MINE = {
    name: name.encode()
    for name in (
        *("train.py", ".gitignore", "2/saved_model.pb", "2/variables/variables.index"),
        *("variables/ckpt-7.index", "assets/notes.txt", "assets.extra/labels", "debug/log"),
    )
}


def mode(path):
    return stat.S_IMODE(Path(path).stat().st_mode)


def refused(*arguments):
    before = contents(Path())
    status, _, err = shell(*arguments)
    assert status == 2 and contents(Path()) == before
    return err


@pytest.mark.parametrize("flags", [[], ["--freeze"]])
@pytest.mark.parametrize("mine", [{}, MINE])
def test_only_the_old_model_is_replaced(flags, mine):
    add_files(
        OUT, {**mine, "saved_model.pbtxt": b"", "variables/variables.data-00001-of-00002": b""}
    )
    inode = OUT.stat().st_ino
    for name in "out", "fresh":
        assert shell("optimize", "in", "-o", name, *flags)[::2] == (0, "")
    assert contents(OUT) == contents(Path("fresh")) | mine
    assert OUT.stat().st_ino == inode and answer(OUT) == 9
    assert (OUT / "debug").exists() == bool(mine)


def test_a_file_of_the_same_name_is_never_lost():
    add_files(IN, {"README": b"theirs", "same": b"", "2/a": b"", "assets.extra/labels": b"theirs"})
    add_files(OUT, {**MINE, "README": b"mine", "same": b"", "assets/new.txt": b"mine"})
    assert shell("optimize", "in", "-o", "out", "--report=report.json").status == 0
    after = contents(OUT)
    assert after.items() >= MINE.items() and "2/a" not in after
    assert (after["README"], after["assets/new.txt.~1~"]) == (b"mine", b"mine")
    assert after["assets/new.txt"] == b"words of 3"
    assert json.loads(Path("report.json").read_text())["warnings"] == [
        "out/2 stays, although the input has another",
        "out/README stays, although the input has another",
        "out/assets.extra/labels stays, although the input has another",
        "out/assets/new.txt was in the way, and is now new.txt.~1~",
    ]


def test_nothing_is_written_through_a_link_in_the_output():
    other = OUT.rename("other")
    OUT.mkdir()
    for entry in other.iterdir():
        (OUT / entry.name).symlink_to(entry.absolute())
    before = contents(other)
    graphwright.optimize(IN).save(OUT)
    assert contents(other) == before and answer(OUT) == 9


def test_permissions_stay():
    Path("in.pbtxt").write_text(SAMPLE)
    add_files(Path(), {"out.pb": b"", "report.json": b""})
    (OUT / "variables/variables.data-00000-of-00001").rename(
        OUT / "variables/variables.data-00000-of-00002"
    )
    modes = {"out": 0o2750, "out/variables": 0o700, "out/saved_model.pb": 0o440, "out.pb": 0o600}
    modes |= {"report.json": 0o666, "out/variables/variables.index": 0o600}
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for name, bits in modes.items():
        os.chown(name, *owner)
        Path(name).chmod(bits)
    graphwright.optimize(IN, report="report.json").save(OUT)
    graphwright.optimize("in.pbtxt").save("out.pb")
    assert {name: mode(name) for name in modes} == modes
    assert {(s.st_uid, s.st_gid) for s in map(os.stat, modes)} == {owner}
    assert mode("out/variables/variables.data-00000-of-00001") == 0o600


def test_the_working_directory_and_a_fresh_volume_are_outputs(monkeypatch):
    Path("volume/lost+found").mkdir(parents=True)
    monkeypatch.chdir("volume")
    for _ in range(2):
        assert shell("optimize", "../in", "-o", ".").status == 0
    assert answer(Path()) == 9 and Path("lost+found").is_dir()


def test_a_trailing_slash_means_a_folder():
    Path("in.pbtxt").write_text(SAMPLE)
    Path("jobs").write_text('job { input: "in.pbtxt" output: "job.pb/" }')
    assert shell("optimize", "in.pbtxt", "-o", "command.v2/").status == 0
    assert command("batch", "jobs").returncode == 0
    graphwright.optimize("in.pbtxt").save("api.pb/")
    for name in "command.v2", "job.pb", "api.pb":
        assert Path(name, "saved_model.pb").is_file()
    assert "it is a file" in refused("optimize", "in.pbtxt", "-o", "jobs/")
    assert "names a folder" in refused("optimize", "in", "-o", "out", "--report=r.json/")
    assert "names a folder" in refused("run", "in", "-o", "y.npz/")


@pytest.mark.parametrize(
    ("link", "target", "is_hard"),
    [
        ("in/variables", "out/variables", False),
        ("in/assets/deep/er", "out/assets/old.txt", False),
        ("in/assets/later", "out/absent", False),
        ("in/variables/variables.index", "out/variables/variables.index", True),
        ("out/variables", "in/variables", False),
        ("out/saved_model.pb", "in/saved_model.pb", False),
        ("out/assets/deep/er", "in/assets/new.txt", True),
        ("out", "in/assets", False),
    ],
)
def test_links_between_the_input_and_the_output_are_refused(link, target, is_hard):
    link, target = Path(link), Path(target).absolute()
    shutil.rmtree(link) if link.is_dir() else link.unlink(missing_ok=True)
    link.parent.mkdir(exist_ok=True)
    link.hardlink_to(target) if is_hard else link.symlink_to(target)
    assert "would change the input" in refused("optimize", "in", "-o", "out", "--freeze")
    Path("jobs").write_text('job { input: "in" output: "out" }')
    assert "the input of line 1" in refused("batch", "jobs", "--dry-run")


def test_a_link_behind_a_link_is_followed():
    (IN / "variables").rename("store")
    (IN / "variables").symlink_to("../store")
    Path("store/variables.index").unlink()
    Path("store/variables.index").symlink_to("../out/variables/variables.index")
    assert "would change the input" in refused("optimize", "in", "-o", "out")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("optimize in -o out --hardware=t4.json --report=t4.json", "change the hardware"),
        ("optimize in -o out --hardware=t4.json --report=hard.json", "change the hardware"),
        ("optimize in -o out --config=out/config.json", "change the config"),
        ("optimize in -o new --config=out/config.json --dump=out", "change the config"),
        ("optimize in -o x.npz --freeze --verify --inputs=x.npz", "change the inputs"),
        ("optimize in -o out --freeze --checkpoint=out", "change the checkpoint"),
        ("optimize in -o new --server=127.0.0.1:1 --tls-ca=t4.json --report=t4.json", "the tls ca"),
        ("optimize in -o out --report=out/r.json", "report must lie apart from the output"),
        ("tune in -o new --inputs=x.npz --job=x.npz", "change the inputs"),
        ("tune in -o new --job=new/job", "job file must lie apart from the output"),
        ("run in --inputs=x.npz -o x.npz", "change the inputs"),
        ("lower in -o in/assets/new.txt", "change the input"),
        ("lower in -o out/saved_model.pb", "would damage the SavedModel"),
        ("optimize in.pbtxt -o out/saved_model.pb", "would damage the SavedModel"),
        ("optimize in.pbtxt -o out/saved_model.pbtxt", "would damage the SavedModel"),
        ("optimize in.pbtxt -o link.pb", "would damage the SavedModel"),
        ("optimize in.pbtxt -o out/variables/variables.index", "would damage the SavedModel"),
        ("optimize in.pbtxt -o out/assets/old.txt", "would damage the SavedModel"),
        ("optimize in.pbtxt -o t4.json/out.pb", "is a file, not a folder"),
    ],
)
def test_an_output_over_another_file_in_use_is_refused(arguments, cause):
    files = {"t4.json": b'{"name": "t4"}', "out/config.json": b"{}", "in.pbtxt": SAMPLE.encode()}
    add_files(Path(), files)
    Path("hard.json").hardlink_to("t4.json")
    Path("link.pb").symlink_to("out/saved_model.pb")
    np.savez("x.npz", x=np.float32(0))
    assert cause in refused(*arguments.split())


def test_a_graph_def_may_lie_beside_a_saved_model_or_have_its_name():
    Path("in.pbtxt").write_text(SAMPLE)
    for name in "out/frozen.pb", "plain/saved_model.pb", "plain/saved_model.pb":
        assert shell("optimize", "in.pbtxt", "-o", name).status == 0
    assert answer(OUT) == 4


def test_a_result_remembers_its_sources_wherever_it_is_saved_from(monkeypatch):
    add_files(Path(), {"c.pbtxt": b"remapping: OFF", "t4.pb": b'name: "t4"'})
    Path("latest").symlink_to("in")
    result = graphwright.optimize("latest", "c.pbtxt", hardware="t4.pb", report="r.json")
    Path("latest").unlink()
    Path("latest").symlink_to("out")
    monkeypatch.chdir(OUT)
    roles = {"in/x": "input", "c.pbtxt": "config", "t4.pb": "hardware", "r.json": "report"}
    for name, role in roles.items():
        with pytest.raises(graphwright.InputError, match=f"would change the {role}"):
            result.save(f"../{name}")
    result.save(".")
    assert answer(Path()) == 9


def test_a_result_is_not_saved_with_other_weights_than_it_was_made_with():
    kept, frozen = (graphwright.optimize(IN, freeze=freeze) for freeze in (False, True))
    before = contents(OUT)
    shutil.copytree(OUT / "variables", IN / "variables", dirs_exist_ok=True)
    with pytest.raises(graphwright.InputError, match="has changed since the model was read"):
        kept.save(OUT)
    assert contents(OUT) == before
    frozen.save(OUT)
    assert answer(OUT) == 9
    shutil.rmtree(IN)
    with pytest.raises(graphwright.InputError, match="needs a folder"):
        kept.save("out.pb")


def test_a_dump_replaces_only_the_earlier_dump():
    Path("in.pbtxt").write_text(SAMPLE)
    mine = {"notes": b"1", "07_mine.pb": b"2", "tensorboard/mine/events": b"3"}
    graphwright.optimize("in.pbtxt", dump="dump")
    add_files(Path("dump"), mine)
    for name in "dump", "fresh":
        graphwright.optimize("in.pbtxt", {"optimizers": ["constfold"]}, dump=name)
    assert contents(Path("dump")) == contents(Path("fresh")) | mine


def test_a_job_keeps_other_files_and_is_up_to_date_whatever_they_hold():
    Path("jobs").write_text('job { input: "in" output: "out" }')
    for status in "done", "skipped":
        (OUT / "log").write_text(status)
        assert command("batch", "jobs", "--summary=s.json").returncode == 0
        assert json.loads(Path("s.json").read_text())["jobs"][0]["status"] == status
        assert (OUT / "log").read_text() == status


def test_without_room_the_old_model_stays():
    before = contents(Path())
    done = command(
        *("optimize", "in", "-o", "out"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500)),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
    )
    assert (done.returncode, done.stderr) == (1, "error: cannot write out: File too large\n")
    assert contents(Path()) == before


@pytest.mark.parametrize("name", ["variables.index", "variables.data-00000-of-00001"])
def test_a_missing_checkpoint_gets_a_warning(name):
    graphwright.optimize(IN, freeze=True).save("frozen")
    (IN / "variables" / name).unlink()
    (warning,) = graphwright.optimize(IN).report.warnings
    assert f"has variables, but in/variables/{name} is missing" in warning
    assert not graphwright.optimize("frozen").report.warnings
