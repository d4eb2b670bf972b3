"""Jobs outlive the server's process."""

import re
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import pytest
from engine_rig import eventually, png, serving

from cosmos3 import InputError
from cosmos3.serve.jobs import MAX_CRASHES
from cosmos3.serve.store import Store

FORM = {"prompt": "a cat", "size": "32x32", "num_frames": "5", "num_inference_steps": "2"}
ENDLESS = FORM | {"size": "256x256", "num_frames": "101", "num_inference_steps": "200"}


def test_a_sigkill_loses_no_job_and_changes_no_result(checkpoints, tmp_path):
    model, folder, upload = checkpoints() / "dense", tmp_path / "jobs", {"input_reference": png()}
    command = [sys.executable, "-m", "cosmos3", "serve", "--model", model, "--served-model-name", "tiny"]
    command += ["--port", "0", "--jobs-dir", folder, "--no-guardrails"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(r"http://127.0.0.1:\d+", next(line for line in process.stderr if "serving" in line))[0]
            http = httpx.Client(base_url=f"{url}/v1/videos", timeout=120)
            done = http.post(f"{url}/v1/videos", data=FORM).json()["id"]
            eventually(lambda: http.get(done).json()["status"] == "completed")
            content = http.get(f"{done}/content").content
            with pytest.raises(InputError, match="another server"):
                Store(folder)
            endless = http.post(f"{url}/v1/videos", data=ENDLESS).json()["id"]
            eventually(lambda: http.get(endless).json()["status"] == "in_progress")
            form = FORM | {"num_inference_steps": "40"}
            last = http.post(f"{url}/v1/videos", data=form, files=upload).json()
        finally:
            process.kill()
    (stray := folder / f"video_gen_{'0' * 32}").mkdir()
    with serving(model, folder) as server:
        assert server.http.get(f"/v1/videos/{done}/content").content == content and not stray.exists()
        eventually(lambda: server.http.get(f"/v1/videos/{last['id']}").json()["status"] == "completed")
        expected = server.http.post("/v1/videos/sync", data=form | {"seed": last["seed"]}, files=upload).content
        assert server.http.get(f"/v1/videos/{last['id']}/content").content == expected
        eventually(lambda: server.http.get(f"/v1/videos/{endless}").json()["status"] == "in_progress")

    with closing(Store(folder)) as store:  # The kill counted against it, and the orderly stop did not.
        [job] = store.unfinished()
        assert (job.id, job.crashes, job.view["status"]) == (endless, 1, "queued")
        job.crashes = MAX_CRASHES
        store.update(job)
    with serving(model, folder) as server:
        assert "died" in eventually(lambda: server.http.get(f"/v1/videos/{endless}").json()["error"])["message"]


def test_a_newer_job_database_is_refused(tmp_path):
    with closing(sqlite3.connect(tmp_path / "jobs.sqlite3")) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="format version 2"):
        Store(tmp_path)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--limit", "step=5"], "Did you mean 'steps'"),
        (["--lora-dir", "missing"], "no such folder"),
        (["--api-key", ""], "empty"),
        (["--set", "cosmos3_mixed_precision.first_steps=1"], "cosmos3 quantize"),
        (["--port", "70000"], "Cannot listen"),
    ],
)
def test_bad_flags_stop_it_before_it_starts(checkpoints, cli, flags, message):
    finished = cli("serve", "--model", checkpoints() / "dense", *flags)
    assert finished.code == 2 and message in finished.err
