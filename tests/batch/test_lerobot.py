"""LeRobot datasets in and out. tests/hosts/check_lerobot.py does the same against the real package."""

import json
import re
import shutil
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from footage import save_video
from helpers import decode, edit_json
from hypothesis import given
from hypothesis import strategies as st
from lerobot_files import FIRST, TOP, numbers_of, png, write_dataset

from cosmos3 import Cosmos3Review
from cosmos3.batch.decisions import Decision, Decisions
from cosmos3.errors import Cosmos3Warning, InputError
from cosmos3.media import lerobot, lerobot_writer, read
from cosmos3.media.lerobot import open_episode
from cosmos3.media.read import episode_digest, video_frames
from cosmos3.request.locations import digest

SIDE = "observation.images.side"
ROBOT = ("--set=domain_name=pusht", "--set=action_chunk_size=4")
LABEL = ("--set=mode=inverse_dynamics", *ROBOT)
DRY = ("--dry-run", "--episodes=0")
VIDEO, DATA, EPISODES = f"videos/{TOP}/{FIRST}.mp4", f"data/{FIRST}.parquet", f"meta/episodes/{FIRST}.parquet"


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("lerobot") / "robot")


@pytest.fixture
def robot(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "robot")


@pytest.fixture
def generate(cli, checkpoints):
    def run(*flags, source="robot", output="clips"):
        model = ("--model", checkpoints() / "dense", "--no-guardrails", "--steps=1", "--guidance=1")
        return cli("generate", *model, "-i", source, "-o", output, *flags)

    return run


def contents(root):
    return {path: digest(path) for path in root.rglob("*") if path.is_file()}


def rows_of(root):
    return pa.concat_tables(map(pq.read_table, sorted(Path(root).glob("data/*/*")))).to_pydict()


def frames_of(root, key=TOP):
    return np.concatenate([decode(path) for path in sorted(Path(root).glob(f"videos/{key}/*/*"))])


def predicted(name):
    return json.loads(Path(f"clips/{name}/sample_outputs.json").read_text())["outputs"][0]["content"]["action"]


def edit_table(path, change):
    pq.write_table(change(pq.read_table(path)), path)


@pytest.mark.parametrize(
    ("kind", "fps", "options"),
    [("image", 10, ()), ("video", 29.97, ("-g", 4, "-bf", 3)), ("video", 3, ("-c:v", "libaom-av1", "-g", 2))],
)
def test_an_episode_is_its_own_frames(tmp_path, kind, fps, options):
    write_dataset(tmp_path, (7, 1, 19, 3), kind, fps=fps, options=options)
    episodes = [f"{tmp_path}#episode={number}" for number in range(4)]
    assert [numbers_of(video_frames(episode)) for episode in episodes] == [
        list(range(*edges)) for edges in ((0, 7), (7, 8), (8, 27), (27, 30))
    ]
    assert numbers_of(video_frames(episodes[2], slice(15, 17))) == [23, 24]
    assert len(set(map(episode_digest, episodes))) == 4


def test_an_episode_is_found_in_a_file_that_is_too_long_to_read_whole(tmp_path, monkeypatch):
    write_dataset(tmp_path, (256, 5))
    monkeypatch.setattr(read, "MAX_VIDEO_FRAMES", 50)
    decoded, real = [], read._decoded
    monkeypatch.setattr(read, "_decoded", lambda *args: (decoded.append(frame) or frame for frame in real(*args)))
    assert numbers_of(video_frames(f"{tmp_path}#episode=1")) == [0, 1, 2, 3, 4] and len(decoded) <= 10


def test_labelled_episodes_keep_their_frames_and_rows(generate, cli, tmp_path, monkeypatch):
    before = contents(write_dataset(tmp_path / "robot", cameras=(TOP, SIDE)))
    assert "Choose with --camera: observation.images.top, observation.images.side" in generate(*LABEL).err
    assert generate(*LABEL, "--camera=top").code == 0
    monkeypatch.setattr(lerobot_writer, "SECONDS_PER_FILE", 1)
    assert cli("lerobot", "clips", "-o", "new").out == "new\n"
    kept, rows = [n for n in range(19) if n not in (5, 14, 18)], rows_of("new")
    assert numbers_of(frames_of("new")) == numbers_of(frames_of("new", SIDE)) == rows["observation.state"] == kept
    assert rows["action"] == [row for number in range(3) for row in predicted(f"robot_{number:06d}")]
    assert rows["index"] == list(range(16)) and rows["task_index"] == rows["episode_index"]
    assert [numbers_of(video_frames(f"new#episode={n}&camera=side")) for n in (1, 2)] == [kept[5:13], kept[13:]]
    assert json.loads(Path("new/meta/info.json").read_text())["features"]["action"]["names"] == ["x", "y"]
    assert contents(tmp_path / "robot") == before


def test_episodes_resume_and_replay_as_any_sample(generate, robot):
    assert generate(*LABEL, "--episodes=1").code == 0
    assert "made 1, skipped 1" in generate(*LABEL, "--episodes=1-2").err
    assert generate(source="clips/robot_000001/sample_args.json", output="again.mp4").code == 0
    assert json.loads(Path("again.action.json").read_text()) == predicted("robot_000001")
    other = generate(*LABEL, "--episodes=1", "--video=robot#episode=2")
    assert other.code == 2 and "was made with another" in other.err


def test_a_rejected_episode_stays_out_and_is_not_labelled_again(generate, robot):
    generate(*LABEL, "--episodes=0")
    generate(*LABEL, "--episodes=0", "--seed=1", output="other")
    [clip], [twin] = (review := Cosmos3Review("clips")).clips(), Cosmos3Review("other").clips()
    assert clip.sha256 == twin.sha256
    review.decide([clip], "rejected")
    done = generate(*LABEL, "--episodes=0")
    assert "not made again" in done.err and "made 0, skipped 1" in done.err and review.clips()[0].is_rejected


def test_resampled_labels_get_the_rows_of_their_frames(generate, cli, robot):
    generate(*LABEL, "--episodes=1", "--fps=5", "--set=resample_video=true")
    cli("lerobot", "clips", "-o", "new")
    assert numbers_of(frames_of("new")) == rows_of("new")["observation.state"] == [6, 8, 10, 12]
    assert json.loads(Path("new/meta/info.json").read_text())["fps"] == 5


def test_forward_dynamics_follows_all_of_an_episodes_rows(generate, cli, robot):
    follow = ("--set=mode=forward_dynamics", "--set=domain_id=4", "--set=raw_action_dim=2", ROBOT[1], "--episodes=1")
    assert generate(*follow).code == 0 and "made 0, skipped 1" in generate(*follow).err
    assert cli("lerobot", "clips", "-o", "new").code == 0
    assert np.allclose(rows_of("new")["action"], [[n / 10, -n / 10] for n in range(6, 15)])
    assert rows_of("new")["observation.state"] == list(range(6, 15)) and len(frames_of("new")) == 9
    assert generate(*follow, "--set=num_chunks=2", "--dry-run", output="two").lines[0]["num_frames"] == 9


def test_a_restyled_episode_keeps_its_actions_and_its_task(generate, cli, robot):
    small = ("--height=32", "--width=32", "--set=control_guidance=1")
    assert generate("--set=edge=true", "--prompt=At night.", "--episodes=1", *small).code == 0
    assert cli("lerobot", "clips", "-o", "new").code == 0
    assert np.allclose(rows_of("new")["action"], [[n / 10, -n / 10] for n in range(6, 15)])
    assert pq.read_table("new/meta/tasks.parquet")["task"].to_pylist() == ["Task 1."] and len(frames_of("new")) == 9


def test_statistics_are_read_as_lerobot_stores_them(generate, robot):
    generate(*LABEL, "--episodes=0")
    normalised = np.array(predicted("robot_000000"))
    generate(*LABEL, "--episodes=0", "--set=action_normalization=minmax", "--overwrite")
    assert np.allclose(predicted("robot_000000"), 0.9 * normalised + [0.9, -0.9], atol=1e-5)
    [record] = generate("--set=mode=policy", "--set=domain_name=libero", "--set=raw_action_dim=2", *DRY).lines
    assert (record["action_stats_path"], record["fps"]) == (str(robot / "meta/stats.json"), 10)


def test_only_kept_clips_that_agree_are_written_and_nothing_is_overwritten(generate, cli, robot):
    assert generate("--set=mode=policy", *ROBOT).code == 0
    bad = digest(Path("clips/robot_000001/vision.mp4"))
    Decisions(Path("clips")).add([Decision(name="robot_000001", seed=0, sha256=bad, verdict="rejected")])
    assert "1 rejected sample(s) are left out" in cli("lerobot", "clips", "-o", "new").err
    assert rows_of("new")["action"] == predicted("robot_000000") + predicted("robot_000002")
    assert "observation.state" not in rows_of("new")  # The policy moves otherwise than the source did.
    generate("--set=mode=image2video", "--episodes=0", "--height=32", "--width=32", "--num-frames=5", output="bare")
    before = contents(Path())
    for arguments, message in (
        (("clips", "-o", "new"), "new: exists"),
        (("clips", "-o", "robot/more"), "lies inside the dataset"),
        (("clips", "bare", "-o", "mixed"), "its action is missing"),
        (("robot", "-o", "none"), "holds no finished clip"),
    ):
        done = cli("lerobot", *arguments)
        assert done.code == 2 and message in done.err
    assert contents(Path()) == before


def test_labels_are_not_written_beside_other_frames_or_in_part(generate, cli, robot, monkeypatch):
    generate(*LABEL, "--episodes=2")
    with monkeypatch.context() as patch:
        patch.setattr(lerobot_writer._Writer, "finish", Mock(side_effect=OSError("The disk is full.")))
        assert cli("lerobot", "clips", "-o", "new").code == 1
    write_dataset(robot, (7, 9, 4))
    assert "has changed since" in cli("lerobot", "clips", "-o", "new").err
    assert sorted(path.name for path in Path().iterdir()) == ["clips", "robot"]


@pytest.mark.parametrize("output", ["robot", "robot/meta/clips", "link/clips", "robot/clip.mp4"])
def test_no_output_goes_inside_the_source(generate, robot, output):
    Path("link").symlink_to(robot)
    done = generate(*LABEL, "--episodes=0", output=output)
    assert done.code == 2 and "lies inside the dataset" in done.err


def info(**fields):
    return lambda root: edit_json(root / "meta/info.json", lambda stored: stored.update(fields))


def cut(name, share):
    return lambda root: (root / name).write_bytes((data := (root / name).read_bytes())[: int(share * len(data))])


def columns(file, **values):
    """None drops a column. In the file of episodes, a name is the camera's."""

    def change(table):
        for name, column in values.items():
            name = f"videos/{TOP}/{name}" if file == EPISODES else name
            table = table.drop_columns(name)
            table = table if column is None else table.append_column(name, [column])
        return table

    return lambda root: edit_table(root / file, change)


def last_times(*seconds):
    return columns(DATA, timestamp=[*np.arange(6) / 10, *np.arange(9) / 10, *seconds])


DAMAGE = {
    "older format v2.1.* convert_dataset_v21_to_v30": info(codebase_version="v2.1"),
    "codebase_version is v4.0.* Upgrade": info(codebase_version="v4.0"),
    "storage_format is 'lance'": info(storage_format="lance"),
    "info.json: fps is 0": info(fps=0),
    "holds no episodes": info(total_episodes=0),
    "describes 3 episode.* counts 4.* finalize": info(total_episodes=4),
    "no colour camera": info(features={TOP: {"dtype": "video", "shape": [1], "info": {"is_depth_map": True}}}),
    "feature '../x' names a folder": info(features={"../x": {"dtype": "video", "shape": [1]}}),
    "data_path is '../robot/data.*inside": info(data_path=f"../robot/{DATA}"),
    "video_path is '/.*inside": lambda root: info(video_path=str(root / VIDEO))(root),
    "video_path is '{video_key.__class__}'": info(video_path="{video_key.__class__}"),
    "data_path is '{file_index:999999999d}'": info(data_path="{file_index:999999999d}"),
    "data_path is '{'": info(data_path="{"),
    "info.json: is not valid JSON": cut("meta/info.json", 0.5),
    "000.parquet: is not readable as Parquet.* never finalized": cut(DATA, 0.9),
    "tasks.parquet: is not readable as Parquet": lambda root: (root / "meta/tasks.parquet").unlink(),
    "000.mp4: is missing, but episode 2": lambda root: (root / VIDEO).unlink(),
    "000.mp4: is not a readable video.* again": cut(VIDEO, 0.5),
    "does not hold rows 0 to 3 of episode 2": lambda root: edit_table(root / DATA, lambda table: table[:-1]),
    "lacks the column frame_index": lambda root: edit_table(root / DATA, lambda t: t.drop_columns("frame_index")),
    "has 4 rows, but .* has 2 frame": columns(EPISODES, from_timestamp=[0, 0.6, 1.7], to_timestamp=None),
    "file_index is -1": columns(EPISODES, file_index=[0, 0, -1]),
    "file_index holds no numbers": columns(EPISODES, file_index=["a", "b", "c"]),
    "timestamp column must rise": last_times(0, 0, 0, 0),
    "episode 2's timestamp column must": last_times(0, 0.1, 0.2, np.nan),
    "timestamp column runs to 1.8 s": last_times(1.5, 1.6, 1.7, 1.8),
    "episodes 2 and 0 both claim": columns(EPISODES, from_timestamp=None, to_timestamp=None),
    "over the limit of 1,000,000 episodes": info(total_episodes=5_000_000),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_dataset_is_refused_by_name(generate, robot, message):
    DAMAGE[message](robot)
    done = generate(*LABEL, "--episodes=2")
    assert done.code == 2 and re.search(message, done.err) and not Path("clips").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((), "say what to make of its episodes"),
        ((*LABEL, "--episodes=1-999999999"), "has no episode 3. Use 0 to 2."),
        ((*LABEL, "--camera=wrist"), "no one camera called 'wrist'"),
        ((*LABEL, "--video=robot#episode=first"), "names no episode"),
        ((*LABEL, "--video=gone#episode=0"), "is not a LeRobot dataset"),
    ],
)
def test_a_bad_choice_is_refused(generate, robot, flags, message):
    done = generate(*flags)
    assert done.code == 2 and message in done.err


def shown(root, number):
    return numbers_of(video_frames(f"{root}#episode={number}"))


def test_frames_follow_the_timestamps_through_a_pause_and_jitter(tmp_path):
    write_dataset(tmp_path, (14, 3))
    edit_table(tmp_path / DATA, lambda table: table.take([*range(4), *range(9, 17)]))
    seconds = [0, 0.12, 0.19, 0.3, 0.9, 1.03, 1.1, 1.2, 1.27, -0.01, 0.1, 0.2]
    columns(DATA, frame_index=[*range(9), *range(3)], timestamp=seconds)(tmp_path)
    edit_table(tmp_path / EPISODES, lambda table: table.drop_columns("length").append_column("length", [[9, 3]]))
    assert [shown(tmp_path, 0), shown(tmp_path, 1)] == [[0, 1, 2, 3, 9, 10, 11, 12, 13], [14, 15, 16]]
    assert numbers_of(video_frames(f"{tmp_path}#episode=0", slice(5, 7))) == [10, 11]


def test_an_episode_out_of_step_with_its_video_leaves_the_others_usable(robot):
    columns(EPISODES, from_timestamp=[0, 0.6, 1.2], to_timestamp=[0.6, 1.2, 1.9])(robot)
    with pytest.raises(InputError, match=r"episode 1 has 9 rows.*/to_timestamp"):
        shown(robot, 1)
    assert shown(robot, 0) == list(range(6))
    with pytest.warns(Cosmos3Warning, match="3 frames past its last row"):
        assert shown(robot, 2) == [12, 13, 14, 15]


def test_episodes_that_claim_the_same_frames_are_named(robot):
    columns(EPISODES, from_timestamp=[0, 0.6, 0], to_timestamp=[0.6, 1.5, 0.4])(robot)
    for number, other in ((0, 2), (2, 0)):
        with pytest.raises(InputError, match=f"episodes {number} and {other} both claim"):
            shown(robot, number)
    assert shown(robot, 1) == list(range(6, 15))


@pytest.mark.parametrize("first_rows", [0, 6, 10])
def test_rows_are_found_in_another_file_than_the_one_named(robot, first_rows):
    table = pq.read_table(robot / DATA)
    (robot / DATA).unlink()
    if first_rows:
        pq.write_table(table[:first_rows], robot / DATA)
    pq.write_table(table[first_rows:], robot / DATA.replace("file-000", "file-001"))
    assert open_episode(f"{robot}#episode=1").numbers("observation.state").ravel().tolist() == list(range(6, 15))


def test_the_layout_of_nvidias_cookbook_is_read(robot):
    place = "chunk-{episode_chunk:03d}/file-{episode_file:03d}"
    info(data_path=f"data/{place}.parquet", video_path=f"videos/{{video_key}}/{place}.mp4")(robot)
    edit_table(robot / EPISODES, lambda table: table.select(["episode_index", "length"]))
    columns(DATA, timestamp=np.arange(19) / 10)(robot)
    assert [shown(robot, 0), shown(robot, 2)] == [list(range(6)), list(range(15, 19))]


def test_the_prompt_is_one_wording_of_the_task(generate, robot):
    tasks = [" | Lift the cup | Pick the mug up", " | | ", "Say a|b."]
    columns("meta/tasks.parquet", __index_level_0__=tasks)(robot)
    assert [record["prompt"] for record in generate(*LABEL, "--dry-run").lines] == ["Lift the cup", "", "Say a|b."]


def test_depth_is_left_out_however_it_is_stored(generate, cli, tmp_path):
    kinds = ("flagged", "deep", "grey", "wrist_depth")
    keys = [f"observation.images.{kind}" for kind in kinds]
    robot = write_dataset(tmp_path / "robot", (6,), cameras=(TOP, *keys))
    save_video(robot / VIDEO.replace(TOP, keys[1]), np.zeros((6, 32, 32, 3), np.uint8), "-pix_fmt", "yuv420p10le")
    cells = [{"bytes": png(np.full((32, 32), 1000, np.uint16))}] * 6
    edit_table(robot / DATA, lambda table: table.append_column("range", [cells]))

    def describe(stored):
        stored["features"][keys[0]]["video_info"] = {"video.is_depth_map": True}
        stored["features"][keys[2]]["shape"] = [32, 32, 1]
        stored["features"]["range"] = {"dtype": "image", "shape": [32, 32, 3]}

    edit_json(robot / "meta/info.json", describe)
    assert "no one camera called 'flagged'" in generate(*LABEL, "--camera=flagged").err
    generate(*LABEL, "--camera=top")
    assert f"does not get its {', '.join(keys)}, range." in cli("lerobot", "clips", "-o", "new").err
    assert [path.name for path in Path("new/videos").iterdir()] == [TOP]


def test_a_clip_that_is_replaced_during_an_export_stops_it(generate, cli, robot, monkeypatch):
    generate("--set=mode=policy", *ROBOT, "--episodes=0-1")
    real = lerobot_writer._Writer.add

    def add(*arguments):
        shutil.copyfile("clips/robot_000001/vision.mp4", "clips/robot_000000/vision.mp4")
        real(*arguments)

    monkeypatch.setattr(lerobot_writer._Writer, "add", add)
    done = cli("lerobot", "clips", "-o", "new")
    assert done.code == 2 and "robot_000000/vision.mp4: is not the file" in done.err and not Path("new").exists()


@pytest.mark.parametrize("file", [EPISODES, "meta/tasks.parquet", DATA])
def test_a_small_file_of_very_many_rows_is_refused_unread(robot, monkeypatch, file):
    edit_table(robot / file, lambda table: table.take([0] * 2000))
    monkeypatch.setattr(lerobot, "MAX_EPISODES", 1000)
    monkeypatch.setattr(lerobot, "MAX_PARQUET_VALUES", 3000, raising=False)
    with pytest.raises(InputError, match="over the limit of [13],000"):
        open_episode(f"{robot}#episode=0").tasks()


def test_generated_clips_are_labelled_and_exported_with_their_names_and_labels(generate, cli):
    rows = ["name,prompt,extra.weather,extra.speed", "bad,Fall.,,", "b/0,Roll.,rain,", "c,Slide.,sun,2"]
    Path("t.csv").write_text("\n".join(rows))
    generate("--height=32", "--width=32", "--num-frames=5", source="t.csv", output="made")
    bad, *originals = sorted((review := Cosmos3Review("made")).clips(), key=lambda clip: clip.name != "bad")
    review.decide([bad], "rejected")
    assert "say what to make of its clips" in generate(source="made").err
    assert "is an input" in generate(*LABEL, "--overwrite", source="made", output="made").err
    assert "1 rejected sample(s) are left out" in generate(*LABEL, source="made").err
    assert "made 0, skipped 2" in generate(*LABEL, source="made").err
    labels = [{"weather": "rain"}, {"weather": "sun", "speed": 2}]
    found = [(clip.name, clip.prompt, clip.labels) for clip in Cosmos3Review("clips").clips()]
    assert found == [("b/0", "Roll.", labels[0]), ("c", "Slide.", labels[1])] and originals[0].actions is None

    assert cli("lerobot", "clips", "-o", "new").code == 0
    assert rows_of("new")["action"] == predicted("b/0") + predicted("c")
    episodes = pq.read_table(f"new/{EPISODES}").to_pydict()
    assert (episodes["extra.weather"], episodes["extra.speed"]) == (["rain", "sun"], [None, 2])
    assert [each["extra"] for each in json.loads(Path("new/meta/cosmos3.json").read_text())["episodes"]] == labels


def test_a_scoring_function_sees_the_frames_and_the_actions(generate, robot):
    generate("--set=mode=forward_dynamics", *ROBOT, "--set=action_normalization=minmax", "--episodes=0-1")
    generate("--set=mode=policy", *ROBOT, "--episodes=2")
    generate("--set=mode=image2image", "--height=32", "--width=32", "--episodes=0", "--set=name=still")
    _, followed, acted, still = (review := Cosmos3Review("clips")).clips()
    assert np.allclose(followed.actions, [[n / 10, -n / 10] for n in range(6, 15)])
    assert acted.actions.tolist() == predicted("robot_000002") and still.actions is None
    assert np.abs(acted.frames.astype(int) - decode(acted.path)).mean() < 8
    assert list(review.score(lambda clip: len(clip.frames), threshold=6).values()) == [7, 10, 5, 1]
    shutil.copyfile(followed.path, acted.path)
    with pytest.raises(InputError, match="is not the file"):
        len(acted.frames)


@given(seed=st.integers(0, 1000), levels=st.integers(1, 256))
def test_a_histogram_gives_the_statistics_of_its_pixels(seed, levels):
    pixels = np.random.default_rng(seed).integers(levels, size=(201, 3))
    histogram = np.stack([np.bincount(channel, minlength=256) for channel in pixels.T])
    expected = lerobot_writer.row_statistics(pixels / 255)
    for name, values in lerobot_writer.pixel_statistics(histogram, 201).items():
        assert np.allclose(np.ravel(values), expected[name]), name
