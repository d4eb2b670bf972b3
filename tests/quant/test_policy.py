import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from cosmos3 import Cosmos3MixedPrecisionConfig as Config
from cosmos3.quant.tuned import TunedPolicy, read_policy, write_policy

KEY, TUNED = "cosmos3_mixed_precision", "cosmos3_tuned_precision"
counts = st.integers(0, 50)
plain = st.builds(Config, counts, counts, st.sampled_from(["a16", "native"]))


@st.composite
def tuned(draw):
    count = draw(st.integers(1, 50))
    return TunedPolicy(count, tuple(sorted(draw(st.sets(st.integers(0, count - 1))))), ("layers.0.down",))


def a16_steps(policy, count):
    return [step for step in range(count) if policy.use_high_precision(step, count)]


def test_the_default_protects_three_steps_at_each_end():
    assert a16_steps(Config(), 10) == [0, 1, 2, 7, 8, 9]
    assert a16_steps(Config(), 1) == [0]
    assert a16_steps(Config(0, 0), 1) == []
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().first_steps = 1


@given(plain, st.integers(1, 120))
def test_the_native_steps_are_the_one_run_between_the_windows(policy, count):
    native = sorted(set(range(count)) - set(a16_steps(policy, count)))
    assert native == list(range(policy.first_steps, count - policy.last_steps))


@pytest.mark.parametrize("policy", [Config(), TunedPolicy(5)])
@pytest.mark.parametrize(("index", "count", "error"), [(0, 0, ValueError), (-1, 5, IndexError), (5, 5, IndexError)])
def test_a_step_outside_the_loop_is_an_error(policy, index, count, error):
    with pytest.raises(error):
        policy.use_high_precision(index, count)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (None, (False, None)),
        ({"another_key": 1}, (False, None)),
        ({KEY: {}}, (True, Config(3, 3, "a16"))),
        ({KEY: {"enabled": True, "last_steps": 1}}, (True, Config(3, 1))),
        ({KEY: {"reasoner": "NATIVE"}}, (True, Config(3, 3, "native"))),
        ({KEY: {"first_steps": 0, "last_steps": 0}}, (True, Config(0, 0))),
        ({KEY: {"enabled": False}}, (True, None)),
        ({KEY: {"first_steps": 0, "last_steps": 0, "reasoner": "native"}}, (True, None)),
    ],
)
def test_additional_config(config, expected):
    assert Config.resolve_additional_config(config) == expected
    assert Config.from_additional_config(config) == expected[1]


@pytest.mark.parametrize(
    ("config", "error", "message"),
    [
        ([], TypeError, "additional_config"),
        ({KEY: None}, TypeError, "mapping"),
        ({KEY: {"enabled": 1}}, TypeError, "enabled"),
        *(({KEY: {"first_steps": count}}, TypeError, "first_steps") for count in (-1, True, 2.0, "2")),
        ({KEY: {"frist_steps": 1}}, ValueError, "Did you mean 'first_steps'"),
        ({KEY: {"enabled": False, "first_steps": 1}}, ValueError, "remove first_steps"),
        ({KEY: {"reasoner": "fp8"}}, ValueError, "reasoner"),
        ({KEY: {}, TUNED: {}}, ValueError, "both"),
        ({TUNED: {"format_version": 2}}, ValueError, "format_version is 2"),
        ({TUNED: {"format_version": 1, "num_steps": 4, "a16_steps": [4]}}, ValueError, "from 0 to 3"),
    ],
)
def test_bad_policies(config, error, message):
    with pytest.raises(error, match=message):
        read_policy(config)


@given(plain | tuned())
def test_a_written_policy_reads_back(policy):
    assert read_policy(write_policy(policy)) == policy


def test_a_version_1_tuned_policy_opens():
    stored = {"format_version": 1, "num_steps": 9, "a16_steps": [0, 4], "pinned_layers": ["layers.1.up"]}
    assert read_policy({TUNED: stored | {"reasoner": "a16"}}) == TunedPolicy(9, (0, 4), ("layers.1.up",))


@given(tuned(), st.integers(2, 120))
def test_mapping_by_position_keeps_both_ends(policy, count):
    assert a16_steps(policy, policy.num_steps) == list(policy.a16_steps)
    assert policy.use_high_precision(0, count) == (0 in policy.a16_steps)
    assert policy.use_high_precision(count - 1, count) == (policy.num_steps - 1 in policy.a16_steps)
