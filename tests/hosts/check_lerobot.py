"""The real lerobot writes a dataset, we label it and generate from it, and lerobot loads what we wrote.

Run by `make test-lerobot`. The episodes come from the simulator, so frames and actions can be judged by content.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

CACHE = tempfile.TemporaryDirectory()
os.environ |= {"HF_HOME": CACHE.name, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "SVT_LOG": "1"}
sys.modules["lerobot.policies.groot.groot_n1"] = Mock()  # The evaluator imports it, and it needs transformers 4.

import numpy as np  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
from lerobot.datasets.aggregate import aggregate_datasets  # noqa: E402
from lerobot.datasets.lerobot_dataset import LeRobotDataset  # noqa: E402
from lerobot.policies.pretrained import PreTrainedPolicy  # noqa: E402
from lerobot.scripts.lerobot_eval import eval_policy  # noqa: E402

from cosmos3 import Cosmos3Pipeline, Cosmos3VectorEnv, evaluate, save_episodes  # noqa: E402
from cosmos3.cli import main  # noqa: E402
from cosmos3.media import lerobot_writer as writer  # noqa: E402
from cosmos3.media.read import video_frames  # noqa: E402
from cosmos3.request.locations import digest  # noqa: E402
from samples.reach import task  # noqa: E402
from training.checker import track  # noqa: E402
from training.scenes import COLOURS, FPS, PUSH_SPEED, SHAPES, Scene, push, random_pushes, render  # noqa: E402

TOP, MIRROR, MAIN = "observation.images.top", "observation.images.mirror", "observation.images.main"
LENGTHS = (16, 40, 23, 32, 17, 28)
# The dataset's actions are in pixels, and tiny-world's are not, so nothing works unless meta/stats.json is read.
PUSHER = ("--camera=top", "--set=domain_name=pusht", "--set=action_normalization=minmax", "--steps=12")


def scenes():
    rng = random.Random("lerobot")
    for length in LENGTHS:
        pushes = torch.cat([random_pushes(rng).diff(dim=0) / PUSH_SPEED for _ in range(3)])[:length]
        if length == 40:  # So that the least and the greatest action are those of tiny-world's training.
            pushes[:8] = torch.tensor([1.0, -1.0]).repeat_interleave(4)[:, None]
        path = push(torch.tensor([30.0, 28.0]), pushes)
        yield Scene(rng.choice(list(COLOURS)), rng.choice(SHAPES), path)


SCENES = list(scenes())


def record(root, kind):
    picture = {"dtype": kind, "shape": (64, 64, 3), "names": ["height", "width", "channels"]}
    pair = {"dtype": "float32", "shape": (2,), "names": ["x", "y"]}
    features = {TOP: picture, MIRROR: dict(picture), "observation.state": pair, "action": dict(pair)}
    features["next.reward"] = {"dtype": "float32", "shape": (1,), "names": None}
    dataset = LeRobotDataset.create("local/pushes", FPS, features, root=root, robot_type="pusher")
    for scene in SCENES:
        frames = (render(scene) * 255).round().byte().permute(0, 2, 3, 1).numpy()
        for index, action in enumerate(scene.actions):
            row = {TOP: frames[index], MIRROR: frames[index, :, ::-1].copy(), "next.reward": np.float32([index])}
            row |= {"observation.state": scene.path[index].numpy(), "action": PUSH_SPEED * action.numpy()}
            dataset.add_frame(row | {"task": f"Push the {scene.colour} {scene.shape}."})
        dataset.save_episode(parallel_encoding=False)
    dataset.finalize()
    return root


def contents(root):
    return {path: digest(path) for path in root.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", params=["video", "image"])
def source(request, tmp_path_factory):
    root = record(tmp_path_factory.mktemp(request.param) / "pushes", request.param)
    before = contents(root)
    yield root
    assert contents(root) == before


def load(root):
    """Each episode's features, stacked, as lerobot gives them frame by frame."""
    dataset = LeRobotDataset("local/any", root=root, video_backend="pyav")
    items = [dataset[index] for index in range(len(dataset))]
    episodes = [[item for item in items if item["episode_index"] == n] for n in range(dataset.num_episodes)]
    stacked = [{key: [item[key] for item in rows] for key in rows[0]} for rows in episodes]
    return dataset, [{k: v if k == "task" else torch.stack(v) for k, v in episode.items()} for episode in stacked]


def make(source, folder, *flags):
    assert main(["generate", "-i", str(source), "-o", str(folder / "clips"), *flags]) == 0
    assert main(["lerobot", str(folder / "clips"), "-o", str(folder / "new")]) == 0
    return load(folder / "new")


def are_in_step(frames, truth):
    """Each frame is nearest to its own true frame, or to one where the shape lies less than a pixel from there.

    AV1 may repeat a keyframe over so small a move. A frame's step is up to 4 pixels.
    """
    nearest, path = torch.cdist(frames.flatten(1), truth.flatten(1)).argmin(1), track(truth)
    return (frames - truth).abs().mean((1, 2, 3)).max() < 0.02 and (path[nearest] - path).abs().max() < 1


def lag_errors(ours, truth):
    """The mean distance with `ours` a frame early, in place, and a frame late."""
    pairs = [[(a[1:], b[:-1]), (a, b), (a[:-1], b[1:])] for a, b in zip(ours, truth, strict=True)]
    return [float(torch.cat([(a - b).norm(dim=1) for a, b in lag]).mean()) for lag in zip(*pairs, strict=True)]


def test_we_read_the_frames_that_lerobot_reads(source):
    for number, episode in enumerate(load(source)[1]):
        for key in (TOP, MIRROR):
            frames = np.stack(list(video_frames(f"{source}#episode={number}&camera={key}")))
            ours = torch.from_numpy(frames).permute(0, 3, 1, 2) / 255
            assert are_in_step(ours, episode[key])


def test_labels_lie_beside_the_real_frames(source, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "SECONDS_PER_FILE", 4)
    dataset, episodes = make(source, tmp_path, "--set=mode=inverse_dynamics", *PUSHER)
    assert len(list((tmp_path / "new").glob(f"videos/{TOP}/*/*.mp4"))) == 3
    assert [len(episode["action"]) for episode in episodes] == [length - 1 for length in LENGTHS]
    for episode, scene in zip(episodes, SCENES, strict=True):
        truth = render(scene)[:-2]
        assert torch.equal(episode["observation.state"], scene.path[:-2])
        assert torch.equal(episode["next.reward"], episode["frame_index"].float())
        assert set(episode["task"]) == {f"Push the {scene.colour} {scene.shape}."}
        for frames in (episode[TOP], episode[MIRROR].flip(-1)):
            assert are_in_step(frames, truth) and not are_in_step(frames[1:], truth[:-1])
    labels, truth = [episode["action"] for episode in episodes], [PUSH_SPEED * scene.actions[:-1] for scene in SCENES]
    early, error, late = lag_errors(labels, truth)
    size = float(torch.cat(truth).norm(dim=1).mean())
    print(f"labels: {error:.2f} px from the truth; {early:.2f} and {late:.2f} if shifted; a mean push is {size:.2f}")
    assert error < min(early, late) and error < size / 3
    for key in (TOP, "action"):
        values = torch.cat([episode[key] for episode in episodes]).transpose(0, 1).flatten(1)
        for name, ours in (("mean", values.mean(1)), ("std", values.std(1)), ("q50", values.quantile(0.5, 1))):
            assert np.allclose(dataset.meta.stats[key][name].ravel(), ours, atol=0.02)


@pytest.mark.parametrize("source", ["video"], indirect=True)
def test_generated_frames_follow_the_actions_beside_them(source, tmp_path):
    _, episodes = make(source, tmp_path, "--set=mode=forward_dynamics", *PUSHER)
    for episode, scene in zip(episodes, SCENES, strict=True):
        assert torch.equal(episode["action"], PUSH_SPEED * scene.actions) and MIRROR not in episode
    moves, actions = [track(e[TOP]).diff(dim=0) for e in episodes], [e["action"][:-1] for e in episodes]
    early, error, late = lag_errors(moves, actions)
    print(f"generated: each move is {error:.2f} px from its action; {early:.2f} and {late:.2f} if shifted")
    assert error < min(early, late) and error < 1
    for episode, clip in zip(episodes, sorted(tmp_path.glob("clips/*/vision.mp4")), strict=True):
        made = torch.from_numpy(np.stack(list(video_frames(str(clip))))).permute(0, 3, 1, 2) / 255
        assert are_in_step(episode[TOP], made[:-1])


@pytest.mark.parametrize(
    ("source", "mode"), [("video", "image2video"), ("video", "video2video"), ("image", "policy")], indirect=["source"]
)
def test_other_modes_start_from_the_episodes_frames(source, tmp_path, mode):
    flags = PUSHER if mode == "policy" else ("--camera=top", "--steps=4")
    _, episodes = make(source, tmp_path, f"--set=mode={mode}", "--episodes=2,5", *flags)
    for episode, number in zip(episodes, (2, 5), strict=True):
        assert (episode[TOP][0] - render(SCENES[number])[0]).abs().mean() < 0.03
        assert "observation.state" not in episode and ("action" in episode) == (mode == "policy")
        if mode == "policy":
            summary = json.loads((tmp_path / f"clips/pushes_{number:06d}/sample_outputs.json").read_text())
            assert episode["action"].tolist() == summary["outputs"][0]["content"]["action"]


@pytest.mark.parametrize("source", ["video"], indirect=True)
def test_lerobot_merges_our_dataset_with_its_source(source, tmp_path):
    make(source, tmp_path, "--set=mode=inverse_dynamics", "--episodes=2", *PUSHER)
    aggregate_datasets(["a/a", "b/b"], "c/c", [source, tmp_path / "new"], tmp_path / "both")
    *_, last = episodes = load(tmp_path / "both")[1]
    assert len(episodes) == len(LENGTHS) + 1 and are_in_step(last[TOP], episodes[2][TOP][:-1])


def test_lerobot_loads_the_episodes_of_an_evaluation(tmp_path):
    policies = {"good": task.good, "random": task.random}
    scene = {"prompt": "Push the red ball.", "image": str(Path(task.__file__).with_name("red_ball.png")), "seed": 0}
    goals = ({"goal_x": 11, "goal_y": 30}, {"goal_x": 53, "goal_y": 20})
    settings = dict(model="tiny-sim", success=task.reached, max_episode_steps=3, dataset=tmp_path / "set")
    results = evaluate(policies, [scene | {"extra": goal} for goal in goals], tmp_path, **settings)["episodes"]
    assert {result["is_success"] for result in results} == {True, False}
    for episode, result in zip(load(tmp_path / "set")[1], results, strict=True):
        path = track(episode[MAIN])
        assert (path - push(path[0], episode["action"][:-1])).norm(dim=1).max() < 4  # The final frame too.
        assert episode["next.done"].tolist() == [False] * (len(path) - 2) + [True] * 2
        assert episode["next.reward"].sum() == episode["next.success"][-1] == result["is_success"]
        assert set(episode["task"]) == {"Push the red ball."}


class FollowTheTask(PreTrainedPolicy):
    name, config_class = "follow", object
    forward = get_optim_params = predict_action_chunk = None

    def __init__(self):
        torch.nn.Module.__init__(self)

    def reset(self):
        pass

    def select_action(self, batch):
        assert batch["observation.image"].shape == (2, 3, 64, 64) and batch["observation.state"].shape == (2, 3)
        return torch.tensor([[1.0 if "right" in text else -1.0, 0.0] for text in batch["task"]])


@pytest.mark.filterwarnings("error:The environment does not have")
def test_lerobots_evaluator_runs_our_environment(tmp_path):
    envs = Cosmos3VectorEnv(
        Cosmos3Pipeline.from_pretrained("tiny-sim"),
        ["Push the red ball right.", "Push the red ball left."],
        num_envs=2,
        image=render(Scene("red", "ball", torch.tensor([[20.0, 30.0]])))[0],
        reward=lambda frame, action: 1.0,
        success=lambda frame: frame[:, 56:, 0].max() > 200,
        observe=lambda frame: {"pixels": frame, "agent_pos": frame.mean((0, 1))},
        max_episode_steps=3,
        autoreset_mode="SameStep",
        render_mode="rgb_array",
        keep_episodes=True,
    )
    unchanged = [lambda value: value] * 4
    found = eval_policy(
        envs, FollowTheTask(), *unchanged, 2, max_episodes_rendered=1, videos_dir=tmp_path, start_seed=5
    )
    assert [(each["success"], each["seed"]) for each in found["per_episode"]] == [(True, 5), (False, 6)]
    assert found["aggregated"]["pc_success"] == 50 and Path(found["video_paths"][0]).exists()
    won, *_, lost = load(save_episodes(envs.episodes, tmp_path / "set"))[1]
    assert [(len(each[MAIN]), each["next.reward"].sum()) for each in (won, lost)] == [(9, 2), (13, 3)]
