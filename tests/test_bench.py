from helpers import SMALL_FLAGS


def test_both_engines_run_the_same_request(checkpoints, cli):
    ours, theirs = cli("bench", "--model", checkpoints() / "dense", *SMALL_FLAGS, "--json").lines
    assert (ours["engine"], theirs["engine"]) == ("cosmos3", "diffusers")
    assert theirs["latents_differ_by"] < 1e-4
    assert list(ours["stages"]) == list(theirs["stages"]) == ["load", "prepare", "step", "decode"]


def test_it_times_one_text_sample(cli):
    finished = cli("bench", "--set", "num_outputs=2")
    assert (finished.code, "one text-to-image or text-to-video sample" in finished.err) == (2, True)
