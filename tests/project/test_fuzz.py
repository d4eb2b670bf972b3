"""A few seconds of `fuzz.py`."""

from fuzz import fuzz


def test_damaged_input_gives_no_traceback_and_no_500(checkpoints, tmp_path):
    outcomes, findings = fuzz(checkpoints(), tmp_path, seed=0, cases=range(180))
    assert not findings, "\n\n".join(findings)
    # Each target both accepts and refuses, so the damage is neither always fatal nor always harmless.
    assert set(outcomes) >= {"files 0", "files 2", "robot acted", "robot refused"}
    assert set(outcomes) >= {f"{target} {status}" for target in ("media", "text") for status in (200, 400)}
