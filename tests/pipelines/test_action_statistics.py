"""Statistics with columns that never moved, or hardly."""

import json

import pytest
import torch

from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.errors import collect_warnings
from tests.pipelines.test_modes import read


@pytest.fixture
def given(checkpoints, tmp_path):
    """Column 2 gets these statistics and this value; the others span [-1, 1] and hold 0.5."""

    def run(method, last, value, field="actions"):
        usual = {"q01": -1, "q99": 1, "min": -1, "max": 1, "mean": 0, "std": 1}
        stored = {
            name: [last.get(name, level) if i == 2 else level for i in range(10)] for name, level in usual.items()
        }
        (file := tmp_path / "stats.json").write_text(json.dumps(stored))
        row = [value if i == 2 else 0.5 for i in range(10)]
        rows = {"actions": [row] * 4} if field == "actions" else {"mode": "policy", field: [row]}
        with collect_warnings(warned := []):
            checkpoint = open_checkpoint(locate(checkpoints() / "dense"))
            _, inputs = read(checkpoint, action_stats_path=file, action_normalization=method, **rows)
        return inputs.action_scale, inputs.action_scale.normalise(torch.tensor(row)), "\n".join(warned)

    return run


@pytest.mark.parametrize(
    ("method", "statistics", "constant", "field"),
    [
        ("quantile", {"q01": 0, "q99": 0}, 0, "actions"),
        ("minmax", {"min": 0.3, "max": 0.3}, 0.3, "actions"),
        ("meanstd", {"mean": 1, "std": 1e-12}, 1, "action_state"),
    ],
)
def test_a_constant_column_is_zero_as_in_training(given, method, statistics, constant, field):
    scale, normalised, warned = given(method, statistics, constant + 0.001, field)
    assert normalised.tolist() == [0.5, 0.5, 0, *[0.5] * 7] and "column(s) [2] no spread" in warned
    assert scale.to_raw(torch.full((10,), 0.7))[2] == constant
    assert not given(method, statistics, constant, field)[2]


def test_a_value_far_outside_the_statistics_gets_a_warning(given):
    _, normalised, warned = given("quantile", {"q01": 0, "q99": 1e-6}, 0.001)
    assert normalised[2] == pytest.approx(1999) and "column(s) [2] normalise to as much as 2e+03" in warned
