"""Reading, merging and validation, none of which starts a job."""

import json

import pytest

from graphwright.protos import jobs_pb2, options_pb2
from graphwright.protos.rewriter_config_pb2 import RewriterConfig
from graphwright.service.batch import job_file, planning
from graphwright.support.errors import InputError
from tests.support.batches import graph

A = 'input: "models/a.pb" output: "out/a.pb"'
EXAMPLE = """
defaults { target: "cpu" config { debug_stripper: ON } }
job { input: "models/a.pb" output: "out/a.pb" fetch: "logits" config { constant_folding: AGGRESSIVE } }
"""  # noqa: E501


def plan(store, content, passes_are_local=True):
    file = job_file.read(store.write(store.file, content))
    return planning.plan(file, {"the state file": store / "state"}, passes_are_local)


def jobs(store, content):
    batch = plan(store, content)
    assert batch.faults == []
    return batch.jobs


def test_a_job_has_every_field_of_the_shared_options():
    def shape(field):
        return field.number, field.type, field.is_repeated, field.has_presence

    ours = jobs_pb2.Job.DESCRIPTOR.fields_by_name
    shared = options_pb2.Options.DESCRIPTOR.fields_by_name
    assert {name: shape(ours[name]) for name in shared} == {n: shape(shared[n]) for n in shared}
    assert set(ours) - set(shared) == {"input", "output", "config_file", "checkpoint"}


@pytest.mark.parametrize(
    "content",
    [
        EXAMPLE,
        EXAMPLE.replace("\n", "\r\n").encode("utf-16"),
        EXAMPLE.replace("{", "<").replace("}", ">"),
        EXAMPLE.replace("job {", "# job { }\njob: [{") + "]",
        """\ufeff{"job": [{"input": "models/a.pb", "output": "out/a.pb", "fetch": ["logits"],
                     "target": null, "config": {"constantFolding": "AGGRESSIVE"}}],
            "defaults": {"target": "cpu", "config": {"debug_stripper": "ON"}}}""",
    ],
)
def test_each_spelling_gives_the_same_job(store, content):
    (job,) = jobs(store, content)
    assert (job.input, job.output) == (store / "models/a.pb", store / "out/a.pb")
    assert (job.options.target, job.options.fetches) == ("cpu", ("logits",))
    assert job.options.config == RewriterConfig(debug_stripper="ON", constant_folding="AGGRESSIVE")


@pytest.mark.parametrize("as_json", [False, True])
def test_a_job_can_replace_or_take_back_any_default(store, as_json):
    content = """
        defaults { fetch: "y" feed: "x" exact: true fold_limit: 9 shape: "x=1,?"
                   config { disable_model_pruning: true debug_stripper: ON optimizers: "shape" } }
        job { input: "models/a.pb" output: "1.pb" fetch: "logits" feed: [] exact: false
              config { disable_model_pruning: false debug_stripper: DEFAULT optimizers: "loop" } }
        job { input: "models/a.pb" output: "2.pb" }"""
    if as_json:
        config = {"disableModelPruning": True, "debugStripper": "ON", "optimizers": ["shape"]}
        defaults = {"fetch": ["y"], "feed": ["x"], "exact": True, "foldLimit": 9, "config": config}
        config = {"disableModelPruning": False, "debugStripper": "DEFAULT", "optimizers": ["loop"]}
        own = {"output": "1.pb", "fetch": ["logits"], "feed": [], "exact": False, "config": config}
        listed = [{"input": "models/a.pb"} | job for job in (own, {"output": "2.pb"})]
        content = json.dumps({"defaults": defaults | {"shape": ["x=1,?"]}, "job": listed})
    first, second = (job.options for job in jobs(store, content))
    assert (first.fetches, first.feeds, first.exact) == (("logits",), (), False)
    assert (first.fold_limit, first.shapes) == (9, {"x": (1, None)})
    assert first.config == RewriterConfig(optimizers=["loop"])
    assert (second.fetches, second.feeds, second.exact) == (("y",), ("x",), True)
    assert second.config.disable_model_pruning


def test_a_config_file_brings_its_optimizer_options(store):
    store.write("session.pbtxt", "graph_options { optimizer_options { global_jit_level: ON_1 } }")
    (job,) = jobs(store, f'defaults {{ config_file: "session.pbtxt" }} job {{ {A} }}')
    assert job.options.has_global_jit


def test_configs_apply_from_the_defaults_file_to_the_jobs_own_fields(store):
    store.write("base.pbtxt", "min_graph_nodes: 1 debug_stripper: ON loop_optimization: OFF")
    store.write("own.json", '{"loopOptimization": "AGGRESSIVE", "constantFolding": "OFF"}')
    (job,) = jobs(
        store,
        f"""defaults {{ config_file: "base.pbtxt" config {{ min_graph_nodes: 2 }} }}
            job {{ {A} config_file: "own.json" config {{ constant_folding: ON }} }}""",
    )
    assert job.options.config == RewriterConfig(
        min_graph_nodes=2,
        debug_stripper="ON",
        loop_optimization="AGGRESSIVE",
        constant_folding="ON",
    )


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("models/[ab].pb", "out/{stem}.pbtxt", ["out/a.pbtxt", "out/b.pbtxt"]),
        ("models/**/[ad].pb", "out/{path}", ["out/a.pb", "out/new/d.pb"]),
        ("models/*/d.pb", "out/{dir}_{name}", ["out/new_d.pb"]),
        ("models/?.pb", "models/{stem}2.pb", ["models/a2.pb", "models/b2.pb", "models/c2.pb"]),
        ("odd/e[1].pb", "out/{name}", ["out/e[1].pb"]),
    ],
)
def test_outputs_are_named_after_their_inputs(store, source, output, expected):
    for name in "models/new/d.pb", "odd/e[1].pb", "odd/e1.pb":
        store.write(name, graph())
    found = jobs(store, f'defaults {{ output: "{output}" }} job {{ input: "{source}" }}')
    assert [job.output for job in found] == [store / name for name in expected]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "has no job"),
        (graph(), "Is it a model"),
        (
            '\njob { inptu: "a" }',
            "line 2, column 7: Job has no field 'inptu'. Did you mean 'input'",
        ),
        ("job { config { debug_stripper: ONN } }", "Did you mean 'ON'"),
        ('{"job": [{},\n\n{"fetc": []}]}', "line 3: Job has no field 'fetc'. Did you mean 'fetch'"),
        ('{"jobs": []}', "Did you mean 'job'"),
        ('{"job": {}}', "takes a list"),
        ('{"job": [{}], "job": [{}]}', "'job' is given twice"),
        ('{"job": [\n{},]}', "line 2, column [34]: invalid JSON"),
        ("[]", "must be an object"),
        ("format_version: 2 job {}", "reads only 1"),
    ],
)
def test_a_malformed_file_is_explained(store, content, message):
    with pytest.raises(InputError, match=message):
        plan(store, content)


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('output: "b.pb"', "the job has no input"),
        ('input: "models/b.pb"', "the job has no output"),
        ('input: "models/bb.pb" output: "b.pb"', "does not exist. Did you mean 'b.pb'?"),
        (r'input: "models\b.pb" output: "b.pb"', "Write / for"),
        ('input: "cafe\u0301.pb" output: "b.pb"', "accents are in Unicode form NFC"),
        ('input: "none/*.pb" output: "{name}"', "nothing matches"),
        ('input: "models/*.pb" output: "b.pb"', "would all be written to b.pb"),
        ('input: "models/*.pb" output: "o/*.pb"', "cannot hold '*'"),
        ('input: "models/*.pb" output: "{nam}"', "Did you mean 'name'?"),
        ('input: "models/a*.pb" output: "models/a2.pb"', "would become an input"),
        ('input: "models/b.pb" output: "x/../out/a.pb"', "is also the output of line 1"),
        ('input: "models/b.pb" output: "link/a.pb"', "is also the output of line 1"),
        ('input: "models/b.pb" output: "out"', "contains the output of line 1"),
        ('input: "models/b.pb" output: "out/a.pb/b.pb"', "lies inside the output of line 1"),
        ('input: "models/b.pb" output: "models/a.pb"', "is also the input of line 1"),
        ('input: "models/b.pb" output: "models/b.pb"', "is also the input of line 2"),
        ('input: "sm/saved_model.pb" output: "sm/b.pb"', "lies inside the input of line 2"),
        ('input: "models/b.pb" output: "jobs.pbtxt"', "is also the job file"),
        ('input: "models/b.pb" output: "state"', "is also the state file"),
        ('input: "models/b.pb" output: "c.pbtxt" config_file: "c.pbtxt"', "also the config file"),
        ('input: "models/b.pb" output: "notes"', "is not a SavedModel to replace"),
        ('input: "models/b.pb" output: "c.pbtxt/b.pb"', "is a file, not a folder"),
        ('input: "models/b.pb" output: "b.pb" config_file: "no.pbtxt"', "no such config file"),
        ('input: "models/b.pb" output: "b.pb" target: "cpuu"', "Did you mean 'cpu'?"),
        ('input: "models/b.pb" output: "b.pb" shape: "x"', "NAME="),
        ('input: "models/b.pb" output: "b.pb" config { optimizers: "shap" }', "mean 'shape'?"),
        ('input: "models/b.pb" output: "b.pb" config { remapping: 77 }', "is not a value"),
    ],
)
def test_a_bad_job_is_explained_with_its_line(store, second, message):
    for name in "c.pbtxt", "notes/todo.txt", "sm/saved_model.pb", "caf\xe9.pb":
        store.write(name, "")
    (store / "link").symlink_to("out")
    (fault,) = plan(store, f"job {{ {A} }}\njob {{ {second} }}").faults
    assert fault.startswith(f"{store.file}: line 2: ")
    assert message in fault


def test_a_fault_in_the_defaults_is_told_once(store):
    (fault,) = plan(store, f'job {{ {A} }}\njob {{ }}\ndefaults {{ target: "x" }}').faults
    assert "line 3: unknown target" in fault


def test_a_remote_worker_may_have_passes_that_are_not_installed_here(store):
    content = f'job {{ {A} config {{ optimizers: "theirs" }} }}'
    assert plan(store, content, passes_are_local=False).faults == []
