from helpers import SMALL_FLAGS

from cosmos3.errors import GenerationError
from cosmos3.tools.bench import timing as bench


def test_both_engines_run_the_same_request(checkpoints, cli):
    ours, theirs = cli("bench", "--model", checkpoints() / "dense", *SMALL_FLAGS, "--sea-cache=10", "--json").lines
    assert (ours["engine"], theirs["engine"]) == ("cosmos3", "diffusers")
    assert theirs["latents_differ_by"] < 1e-4 and ours["passes"] == theirs["passes"] == 8
    assert list(ours["stages"]) == list(theirs["stages"]) == ["load", "prepare", "step", "decode"]


def test_it_times_one_text_sample(cli):
    finished = cli("bench", "--set", "num_outputs=2")
    assert (finished.code, "one text-to-image or text-to-video sample" in finished.err) == (2, True)


def test_our_time_outlives_a_peer_that_fails_and_unused_fields_are_named(cli, monkeypatch):
    def time_engine(engine, *_):
        if engine == "diffusers":
            raise GenerationError("diffusers failed: out of memory")
        return bench.Timing(engine, 2.0, None)

    monkeypatch.setattr(bench, "time_engine", time_engine)
    finished = cli("bench", "--steps", 4, "--set", "shift=3", "--set", "normalize_cfg=true")
    assert (finished.code, finished.out) == (1, "cosmos3: 2.00 s (1.00x ours)\n")
    assert "leaves out flow_shift, normalize_cfg." in finished.err
