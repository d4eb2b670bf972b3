"""Two `generate` commands in one folder. The second runs here in the middle of the first, in the same process."""

import json
import threading
from pathlib import Path

import pytest
from conftest import Finished

from cosmos3.cli import main
from cosmos3.pipelines import loop
from tests.batch.test_batch import PATIENCE, files, made, write_batch


@pytest.fixture
def overlap(checkpoints, monkeypatch, capsys, tmp_path):
    """The first command waits within its first sample, until the second has begun to decode `count` or has ended."""
    command = ("generate", "--model", str(checkpoints() / "fp8"), "--no-guardrails")
    monkeypatch.chdir(tmp_path)

    def run(first, second, count):
        real, finished, codes, go_on = loop.finish, [], [], threading.Event()
        other = threading.Thread(target=lambda: (codes.append(main([*command, *second])), go_on.set()), daemon=True)

        def finish(model, state):
            finished.append(state.request.name)
            if len(finished) == 1:
                other.start()
                assert go_on.wait(PATIENCE)
            elif len(finished) == count + 1:
                go_on.set()
            return real(model, state)

        monkeypatch.setattr(loop, "finish", finish)
        code = main([*command, *first])
        other.join(PATIENCE)
        return Finished(code, *capsys.readouterr()), codes[0], finished

    return run


def test_the_same_batch_twice_shares_the_work(overlap):
    write_batch(3)
    done, code, finished = overlap(["-i", "b.jsonl"], ["-i", "b.jsonl"], 2)
    assert sorted(finished) == sorted(made(done)) == ["s0", "s1", "s2"] and (done.code, code) == (0, 0)
    assert len(files()) == 9  # No lock is left.


def test_another_request_overwrites_nothing(overlap):
    write_batch(3)
    done, code, _ = overlap(["-i", "b.jsonl", "--seed=1"], ["-i", "b.jsonl", "--seed=2"], 2)
    assert [json.loads(files()[f"s{index}/sample_args.json"])["seed"] for index in range(3)] == [1, 2, 2]
    assert (done.code, code, done.err.count("was made with another seed")) == (1, 1, 3)


def test_different_files_in_one_folder_are_made_side_by_side(overlap):
    write_batch(1)
    done, code, _ = overlap(["-i", "b.jsonl", "-o", "a.mp4"], ["-i", "b.jsonl", "-o", "c.mp4"], 99)
    assert (done.code, code, done.out.split()) == (0, 0, ["c.mp4", "a.mp4"])
    assert sorted(map(str, Path().iterdir())) == ["a.json", "a.mp4", "b.jsonl", "c.json", "c.mp4"]
