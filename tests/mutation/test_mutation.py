"""A few hundred mutants of real graphs, and the judge's own checks."""

import pytest

from graphwright.analysis.cost import CostModel
from graphwright.optimizer import advice
from graphwright.passes import pruning
from tests.mutation import models
from tests.mutation.trial import attempt


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    paths = models.build(tmp_path_factory.mktemp("models"))
    return lambda seeds: (attempt(paths[seed % len(paths)], seed) for seed in seeds)


def test_a_mutant_gives_a_result_or_an_input_error(outcomes):
    found = list(outcomes(range(360)))
    assert not [f"{each.description}\n{each.fault}" for each in found if each.fault]
    assert 0 < sum(each.is_refused for each in found) < len(found) / 4


@pytest.mark.parametrize(
    ("owner", "name"), [(pruning, "run"), (advice, "notes"), (CostModel, "estimate_main")]
)
def test_a_fault_that_the_run_would_survive_is_seen(outcomes, monkeypatch, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    assert any("ZeroDivisionError" in (each.fault or "") for each in outcomes(range(24)))
