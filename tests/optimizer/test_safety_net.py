"""A fault in advice, an estimate or a report is a warning, and the model is still written."""

import pytest

import graphwright
from graphwright.optimizer import advice, costing, next_steps
from graphwright.service import messages
from graphwright.tools.inspection import history
from graphwright.tools.report import graphs, terminal
from tests.support import shell
from tests.support.plain import SAMPLE, parse

BINARY = parse(SAMPLE).SerializeToString()


def broken(*_):
    raise IndexError("<broken>")


@pytest.mark.parametrize(
    ("owner", "name", "report"),
    [
        (advice, "notes", "report.json"),
        (advice, "warnings", "report.html"),
        (costing, "assumptions", "report.json"),
        (costing, "assumptions", "report.html"),
        (costing, "assumptions", None),
        (next_steps, "served", "report.json"),
        (history, "NodeHistory", "report.html"),
        (graphs, "Explainer", "report.html"),
        (terminal, "figures", "report.html"),
        (terminal, "table", None),
    ],
)
def test_the_command_writes_the_model_and_warns(tmp_path, monkeypatch, owner, name, report):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.pb").write_bytes(BINARY)
    monkeypatch.setattr(owner, name, broken)
    flags = ["--report", report] if report else []
    status, _, err = shell.graphwright("optimize", "in.pb", "-o", "out.pb", *flags)
    assert status == 0
    assert "failed with IndexError: <broken>" in err
    assert (tmp_path / "out.pb").read_bytes() == graphwright.optimize(BINARY).serialize()
    if report:
        text = (tmp_path / report).read_text()
        assert "failed with IndexError" in text
        assert report.endswith(".json") or "<broken>" not in text


def test_the_services_report_has_the_warning(monkeypatch):
    monkeypatch.setattr(costing, "assumptions", broken)
    message = messages.report_to_proto(graphwright.optimize(BINARY).report)
    assert not message.HasField("cost_after")
    assert [line.partition(" failed")[0] for line in message.warnings] == ["estimating the costs"]
