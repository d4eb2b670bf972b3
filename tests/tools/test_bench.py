import pickle
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

from helpers import SMALL_FLAGS

from cosmos3.errors import GenerationError
from cosmos3.tools import bench


class SameProcess(ThreadPoolExecutor):
    """Passes only what a new process could be given, without the seconds that it takes to import torch."""

    def __init__(self, workers, context):
        assert context.get_start_method() == "spawn"
        super().__init__(workers)

    def submit(self, *call):
        function, *args = pickle.loads(pickle.dumps(call))
        return super().submit(lambda: pickle.loads(pickle.dumps(function(*args))))


def test_both_engines_run_the_same_request(checkpoints, cli, monkeypatch):
    monkeypatch.setattr(bench, "ProcessPoolExecutor", SameProcess)
    command = ("bench", "--model", checkpoints() / "dense", *SMALL_FLAGS, "--sea-cache=10", "--repeats=2", "--json")
    ours, theirs = cli(*command).lines
    assert len(ours["repeat_seconds"]) == len(theirs["repeat_seconds"]) == 2
    assert (ours["engine"], theirs["engine"]) == ("cosmos3", "diffusers")
    assert theirs["latents_differ_by"] < 1e-4 and ours["passes"] == theirs["passes"] == 8
    assert list(ours["stages"]) == list(theirs["stages"]) == ["load", "prepare", "step", "decode"]


def test_the_warm_up_is_left_out_of_the_figures(checkpoints, cli, monkeypatch):
    calls = (bench.EngineTiming("cosmos3", seconds, None, {"step": seconds / 10}) for seconds in (60, 2, 7, 3))
    monkeypatch.setattr(bench, "time_engine", lambda *args: bench._repeat(lambda: next(calls), args[-1]))
    assert cli("bench", "--model", checkpoints() / "fp8", *SMALL_FLAGS).out.splitlines() == [
        "cosmos3: 3.00 s (1.00x ours), 900 clips an hour",
        "  the median of 3 calls, from 2.00 to 7.00 s, after a warm-up of 60.00 s",
        "  a computed step 0.300 s",
    ]


def test_the_step_time_is_a_computed_steps():
    ends = list(accumulate([7, 0, 0, 2, 0, 0, 0, 2]))
    assert bench.stages_of(0, ends, 15, {0, 3, 7}) == {"prepare": 5, "step": 2, "decode": 4}


def test_it_times_one_text_sample(cli):
    assert "Give 0 to 1000" in cli("bench", "--repeats=-1").err
    finished = cli("bench", "--set", "num_outputs=2")
    assert (finished.code, "one text-to-image or text-to-video sample" in finished.err) == (2, True)


def test_our_time_outlives_a_peer_that_fails_and_unused_fields_are_named(cli, monkeypatch):
    def time_engine(engine, *_):
        if engine == "diffusers":
            raise GenerationError("diffusers failed: out of memory")
        return bench.EngineTiming(engine, 2.0, None)

    monkeypatch.setattr(bench, "time_engine", time_engine)
    finished = cli("bench", "--steps", 4, "--set", "shift=3", "--set", "normalize_cfg=true")
    assert finished.code == 1 and finished.out.startswith("cosmos3: 2.00 s (1.00x ours), 1,800 clips an hour\n")
    assert "leaves out flow_shift, normalize_cfg." in finished.err
