"""`cosmos3 evaluate`, on tiny-sim and the sample task. The statistics are checked against SciPy."""

import json
import socket
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from engine_rig import picture, with_vision
from hypothesis import given
from hypothesis import strategies as st
from openpi_client import msgpack_numpy
from scipy import stats
from websockets.sync.server import serve

from cosmos3 import Cosmos3Warning, GenerationError, InputError, evaluate
from cosmos3.api import pipeline
from cosmos3.media.atomic import locked
from cosmos3.media.lerobot import Episode, open_dataset
from cosmos3.media.read import video_frames
from cosmos3.pipelines import loop
from cosmos3.tools import judge
from cosmos3.tools.evaluate.report import agreement, sign_test, wilson_interval
from samples.reach import task
from tests.api.test_stepping import ORDINARY

pytestmark = pytest.mark.filterwarnings("ignore:.*kept from an earlier run")
SAMPLES = Path(task.__file__).parent
PICTURE = str(SAMPLES / "red_ball.png")


def scenes(count):
    return [{"name": f"s{n}", "prompt": "Push the red ball.", "image": PICTURE, "seed": n} for n in range(count)]


def rightwards(observation):
    return [1, 0]


def never(observation):
    return False


@pytest.fixture
def run(load, tmp_path):
    def run(policies, given=None, **settings):
        settings = {"model": load("tiny-sim"), "success": never, "max_episode_steps": 1} | settings
        return evaluate(policies, given or scenes(1), tmp_path / "out", **settings)

    return run


@pytest.fixture
def passes(monkeypatch):
    sizes, velocities = [], loop.velocities
    monkeypatch.setattr(loop, "velocities", lambda *args: sizes.append(len(args[1])) or velocities(*args))
    return sizes


def test_the_command_ranks_the_samples_and_then_needs_no_weights(cli, monkeypatch):
    header, *rows = (SAMPLES / "scenes.csv").read_text().replace("red_ball.png", PICTURE).splitlines()
    Path("scenes.csv").write_text("\n".join([header, *rows[:2]]))
    Path("mine.py").write_text("def still(observation):\n    return {'actions': [[0, 0]] * 8}\n")
    command = ("evaluate", "--model=tiny-sim", "--no-guardrails", "-i", "scenes.csv", "--max-episode-steps=2")
    command += ("--success", f"{task.__file__}:reached", "--policy", "mine.py:still", "aim=samples.reach.task:good")
    (results,) = cli(*command, "--json").lines
    assert [(name, row["rate"]) for name, row in results["policies"].items()] == [("aim", 1), ("still", 0)]
    assert results == json.loads(Path("evaluation/evaluation.json").read_text())

    monkeypatch.setattr(pipeline, "Model", mock.Mock(side_effect=AssertionError("All is finished.")))
    done = cli(*command, "--real", "aim=0.2", "still=.5", "--dataset=set")
    assert done.code == 0 and "aim and still do not differ clearly" in done.out
    assert "r is -1.00 and MMRV is 0.300" in done.out
    dataset = open_dataset(Path("set"))
    origins = json.loads(Path("set/meta/cosmos3.json").read_text())["episodes"]
    for number, (origin, result) in enumerate(zip(origins, results["episodes"], strict=True)):
        episode = Episode(dataset, number)
        assert (origin["policy"], origin["scene"]) == (result["policy"], result["scene"])
        assert episode.numbers("next.reward").sum() == episode.numbers("next.success")[-1] == result["is_success"]
        labels = dict(zip(("goal_x", "goal_y"), map(int, rows[number // 2].split(",")[-2:]), strict=True))
        last = np.asarray(list(video_frames(str(episode)))[-1])
        assert task.reached({"observation/image": last, "extra": labels}) == result["is_success"]
    with pytest.raises(AssertionError, match="All is finished"):
        cli(*command, "--quantization=int8")
    Path("mine.py").write_text("def still(observation):\n    return [0, 0.1]\n")
    with pytest.raises(AssertionError, match="All is finished"):
        cli(*command)


def test_its_help_names_the_preset_that_it_uses(cli, capsys):
    with pytest.raises(SystemExit):
        cli("evaluate", "--help")
    assert "(default: diffusers)" in " ".join(capsys.readouterr().out.split())


def test_policies_meet_the_same_scenes_in_shared_passes(run, load, passes):
    seen = {"a": [], "b": []}
    rows = np.linspace([1, 0], [0, 1], 9)  # Two chunks, and a row that is dropped.
    policies = {name: lambda observation, own=own: own.append(observation) or rows for name, own in seen.items()}
    run(policies, scenes(2), max_episode_steps=3, num_envs=4)
    assert max(passes) == 4 and passes.count(4) > passes.count(1)
    assert [(each["scene"], each["frame_index"]) for each in seen["a"]] == [("s0", 0), ("s1", 0), ("s0", 8), ("s1", 8)]
    assert len({each["seed"] for each in seen["a"]}) == 4
    alone = load("tiny-sim").rollout("Push the red ball.", image=PICTURE, seed=1).step(rows[:8])[-1]
    assert np.abs(seen["a"][-1]["observation/image"].astype(int) - alone).max() <= 1
    np.testing.assert_equal(seen["a"], seen["b"])
    run({"a": policies["a"]}, max_episode_steps=2, replan_steps=1)
    assert [each["frame_index"] for each in seen["a"][4:]] == [0, 4]


def test_an_interrupted_evaluation_goes_on_and_a_damaged_episode_runs_again(run, tmp_path):
    asked = []

    def policy(observation):
        asked.append(observation["scene"])
        if len(asked) == 2:
            raise KeyboardInterrupt
        return [1, 0]

    with pytest.raises(KeyboardInterrupt):
        run({"p": policy}, scenes(2), num_envs=1)
    with pytest.warns(Cosmos3Warning, match=r"1 episode\(s\) are kept"):
        first, _ = run({"p": policy}, scenes(2))["episodes"]
    assert asked == ["s0", "s1", "s1"]
    (tmp_path / "out" / first["clip"]).with_suffix(".json").write_text("{")
    run({"p": policy}, scenes(2))
    run({"p": policy}, overwrite=True)
    [other] = run({"p": policy}, seed=9)["episodes"]
    assert asked[3:] == ["s0"] * 3 and other["clip"] != first["clip"]
    with locked(tmp_path / "out/evaluation.json"), pytest.raises(InputError, match="another evaluation"):
        run({"p": policy})


def test_a_function_that_a_notebook_redefines_runs_again(run):
    clips = set()
    for push in (0, 1):
        exec(f"def act(observation): return [{push}, 0]", cell := {"__name__": "notebook"})
        clips.add(run({"p": cell["act"]})["episodes"][0]["clip"])
    assert len(clips) == 2


def test_a_failed_episode_names_its_cause_and_the_others_go_on(run, monkeypatch):
    answers = {"wide": [1, 0, 0], "short": [[1, 0]] * 2, "nan": [np.nan, 0], "keyed": {"rows": [1, 0]}}
    policies = {name: lambda observation, answer=answer: answer for name, answer in answers.items()}
    policies |= {"raises": lambda observation: observation["wrist"], "fine": rightwards}
    with pytest.warns(Cosmos3Warning, match="left out of its rate"):
        results = run(policies)
    errors = {episode["policy"]: episode["error"] for episode in results["episodes"]}
    assert errors["raises"].startswith("policy 'raises' failed with KeyError: 'wrist' (test_evaluate.py, line")
    assert "policy 'wide'" in errors["wide"] and "3" in errors["wide"] and "policy 'nan'" in errors["nan"]
    assert "at least 4" in errors["short"] and "gave no actions" in errors["keyed"] and errors["fine"] is None
    assert [row["rate"] for row in results["policies"].values()] == [0] + [None] * 5
    with pytest.warns(Cosmos3Warning, match="gave None. Return True or False"):
        run({"fine": rightwards}, success=lambda observation: None)

    def fail_for_seed_1(model, states, *args, velocities=loop.velocities):
        if any(state.request.seed == 1 and state.request.num_frames > 1 for state in states):
            raise GenerationError("The world broke.")
        return velocities(model, states, *args)

    monkeypatch.setattr(loop, "velocities", fail_for_seed_1)
    with pytest.warns(Cosmos3Warning, match="In s1, The world broke"):
        assert run({"p": rightwards}, scenes(2))["policies"]["p"]["episodes"] == 1


def test_a_server_that_speaks_with_openpis_own_code(run):
    seen = []

    def converse(client):
        client.send(msgpack_numpy.packb({"model": "test"}))
        for message in client:
            seen.append(msgpack_numpy.unpackb(message))
            if seen[-1]["scene"] == "s0":
                return client.send("Traceback: no wrist camera")
            client.send(msgpack_numpy.packb({"actions": np.ones((4, 2), np.float32)}))

    with serve(converse, "127.0.0.1", 0) as server:
        threading.Thread(target=server.serve_forever).start()
        address = f"ws://127.0.0.1:{server.socket.getsockname()[1]}"
        with pytest.warns(Cosmos3Warning, match="the server's error: Traceback: no wrist camera"):
            results = run({"remote": address}, scenes(2))
    assert results["policies"]["remote"]["episodes"] == 1
    assert seen[1]["observation/image"].shape == (64, 64, 3) and seen[1]["prompt"] == "Push the red ball."
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for scheme, message in (
            ("ws", "policy 'remote': cannot open ws://.*Connection"),
            ("http", "begins with ws://"),
        ):
            with pytest.raises(InputError, match=message):
                run({"remote": f"{scheme}://127.0.0.1:{deaf.getsockname()[1]}"})


def test_scenes_are_the_first_frames_of_a_dataset(run, tmp_path):
    run({"p": rightwards}, [*scenes(1), {"prompt": "Push the blue square."}], dataset=tmp_path / "set")
    seen = []
    run({"p": lambda observation: seen.append(observation) or [0, 0]}, tmp_path / "set", episodes=[1])
    first = next(video_frames(f"{tmp_path / 'set'}#episode=1"))
    assert [(each["scene"], each["prompt"]) for each in seen] == [("set_000001", "Push the blue square.")]
    assert np.abs(seen[0]["observation/image"].astype(int) - first).mean() < 3


def test_the_reasoner_judges_and_a_new_question_simulates_nothing(checkpoints, tmp_path, monkeypatch, passes):
    with_vision(checkpoints() / "dense", model := tmp_path / "model")
    picture_path = tmp_path / "first.png"
    picture(size=(32, 32)).save(picture_path)
    scene = {"prompt": "Push.", "image": str(picture_path)}
    settings = dict(model=checkpoints() / "dense", judge_model=model, max_episode_steps=1, **ORDINARY)
    [episode] = evaluate({"p": rightwards}, scene, tmp_path, judge="Done: {prompt}", **settings)["episodes"]
    assert 0 < episode["score"] < 1 and episode["is_success"] == (episode["score"] >= 0.5)
    passes.clear()
    monkeypatch.setattr(judge.Judge, "probability_of_yes", lambda *_: 1 - episode["score"])
    [again] = evaluate({"p": rightwards}, scene, tmp_path, judge="Not done?", **settings)["episodes"]
    assert again["is_success"] != episode["is_success"] and not passes


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(policies=[rightwards]), "must map one or more names"),
        (dict(policies={"p": "absent.py:act"}), "policy 'p': cannot open absent.py:act"),
        (dict(policies={"p": "json:act"}), "no attribute 'act'"),
        (dict(policies={"p": "act"}), "write FILE.py:FUNCTION"),
        (dict(policies={"p": 3}), "Give a function"),
        (dict(judge="Done?"), "one test of success"),
        (dict(success=None, judge="Done?"), "can see with --judge-model"),
        (dict(real={"q": 0.5}), "no policy 'q'"),
        (dict(real={"p": 50}), "from 0 to 1"),
        (dict(num_envs=0), "num_envs is 0"),
        (dict(dataset="."), "exists"),
        (dict(scenes=[]), "no scenes"),
        (dict(scenes=scenes(1) * 2), "2 scenes are called 's0'"),
        (dict(scenes=[{"prompt": "A.", "image": "absent.png"}]), r"samples\[0\].*absent.png"),
        (dict(num_outputs=2), "num_outputs does not apply"),
        (dict(model="tiny-world", scenes={"prompt": "A."}), r"samples\[0\]: image is missing"),
    ],
)
def test_bad_input_is_refused_before_the_weights_load(tmp_path, monkeypatch, change, message):
    monkeypatch.setattr(pipeline, "Model", mock.Mock(side_effect=AssertionError("Too early.")))
    settings = dict(policies={"p": rightwards}, scenes=scenes(1), model="tiny-sim", success=never) | change
    with pytest.raises(InputError, match=message):
        evaluate(output=tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


@given(st.integers(0, 200), st.integers(1, 200))
def test_the_statistics_are_scipys(wins, losses):
    theirs = stats.binomtest(wins, wins + losses)
    assert sign_test(wins, losses) == pytest.approx(theirs.pvalue)
    assert wilson_interval(wins, wins + losses) == pytest.approx(theirs.proportion_ci(method="wilson"), abs=1e-9)


def test_agreement_with_real_rates():
    real, simulated = (0.9, 0.6, 0.5, 0.1), (0.8, 0.2, 0.4, 0.3)  # The second falls behind both that follow it.
    found = agreement(list(zip(real, simulated, strict=True)))
    assert found == pytest.approx({"pearson": stats.pearsonr(real, simulated)[0], "mmrv": (0 + 0.5 + 0.1 + 0.5) / 4})
    assert agreement([(0.2, 0.5), (0.6, 0.5)]) == {"pearson": None, "mmrv": pytest.approx(0.2)}
