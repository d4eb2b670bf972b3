"""On real Ray, which all tests here share. Its two GPUs exist only in its books: the replicas compute on the CPU."""

import ipaddress
import json
import os
import signal
import socket
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, suppress

import numpy as np
import psutil
import pytest
import torch
from engine_rig import eventually, mp4
from helpers import MIXED, ROOT, SMALL, edit_tensors, policy
from safetensors.torch import load_file

from cosmos3 import Cosmos3Engine, Cosmos3Pipeline, Cosmos3Replicas, GenerationError, InputError
from cosmos3.cluster.launch import PATCHED_RAY, Hosting, _join, _own_ray, launch, ray_session
from cosmos3.cluster.replica import Ended
from cosmos3.cluster.router import Router
from cosmos3.engine.loader import Loader
from cosmos3.runtime.placement import Placement
from tests.api.test_stepping import ACTIONS, IMAGE, ORDINARY, histories_are_counted_and_freed
from tests.cluster.test_replicas import WEIGHTS, latents, scramble


@pytest.fixture(scope="module")
def ray():
    with ray_session(None, cpus=2, gpus=2):
        import ray

        yield ray


def inside(ray, worker, function):
    return ray.get(worker.__ray_call__.remote(lambda _: function()))


def family():
    """This process, and those that it started."""
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            yield process.as_dict(["pid", "cmdline", "net_connections"], ad_value=[])


def test_a_pipeline_an_engine_and_replicas_give_the_same_frames_actions_and_text(ray, checkpoints):
    def use(kind):
        options = {"additional_config": policy(1, 0), "enable_safety_checker": False, "cache_tokens": 1024}
        with kind.from_pretrained(checkpoints() / "fp8", **options) as model:
            [clip] = model.generate("a cat", seed=0, **SMALL).result()
            [answer] = model.chat("a cat", max_tokens=4, seed=0).result()
            rollout = model.rollout("Push.", image=IMAGE, seed=3, **ORDINARY)
            made = {"clip": clip.content, "trace": clip.precision_trace, "text": answer.text}
            made["step"] = rollout.step(ACTIONS[:4])
            made["fork"] = rollout.fork().step(-ACTIONS[4:8])
            made["parent"] = rollout.step(ACTIONS[4:8])
            made["actions"] = rollout.act(rollout.frame)
            made["predicted"] = rollout.predicted_video()
            return made

    expected = use(Cosmos3Pipeline)
    assert not np.array_equal(expected["fork"], expected["parent"]) and len(set(expected["trace"])) == 2
    assert expected["actions"].shape == (4, 2) and len(expected["predicted"]) == 5
    for kind in (Cosmos3Engine, Cosmos3Replicas):
        for name, made in use(kind).items():
            assert np.array_equal(made, expected[name]), (kind, name)


def test_a_batch_survives_a_kill_and_gives_the_files_of_one_process(ray, cli, checkpoints, tmp_path, monkeypatch):
    (tmp_path / "depth.mp4").write_bytes(mp4(5, (32, 32)))
    samples = [{"prompt": f"The cat on the mat is number {i}."} for i in range(6)]
    samples += [{"prompt": "a", "num_frames": 1, "guidance_scale": 1}, {"prompt": "a", "enable_sound": True}]
    samples += [{"prompt": "a", "depth": {"control_path": "depth.mp4"}}]
    lines = [json.dumps({"name": f"s{i}"} | SMALL | sample) for i, sample in enumerate(samples)]
    (tmp_path / "batch.jsonl").write_text("\n".join(lines))
    pass_on, endings, killed = Router._pass_on, [], []

    def kill_in_second_sample(router, member, id, event):
        if member.index == 1 and 1 in dict(endings).values():
            if not killed:
                killed.append(id)
                os.kill(inside(ray, member.replica._worker, os.getpid), signal.SIGKILL)
            return  # What it said after this point would make the test depend on the machine's speed.
        if isinstance(event, Ended):
            endings.append((id, member.index))
        pass_on(router, member, id, event)

    monkeypatch.setattr(Router, "_pass_on", kill_in_second_sample)
    command = ("generate", "--model", checkpoints() / "fp8", "--no-guardrails", "-i", "batch.jsonl", "-o")
    one, two = cli(*command, "one"), cli(*command, "two", "--replicas", 2)
    assert (one.code, two.code) == (0, 0), one.err + two.err
    assert sorted(two.out.replace("two", "one").split()) == sorted(one.out.split())
    assert len(endings) == len(samples) and dict(endings)[killed[0]] == 0

    def files(folder):
        return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    expected, found, makers = files(tmp_path / "one"), files(tmp_path / "two"), Counter()
    assert found.keys() == expected.keys()
    for path, content in found.items():
        if path.suffix == ".json":
            record = json.loads(content)
            makers[record.get("args", record)["run"].pop("replica")] += path.name == "sample_args.json"
            assert record == json.loads(expected[path])
        else:
            assert content == expected[path], path
    assert makers == {0: len(samples) - 1, 1: 1}
    assert f"skipped {len(samples)}" in cli(*command, "two").err


def test_a_mixed_batch_loads_the_model_once_and_only_on_the_replica(ray, cli, checkpoints, tmp_path, monkeypatch):
    (tmp_path / "batch.jsonl").write_text("\n".join(map(json.dumps, MIXED)))
    close, stats = Router.close, []
    monkeypatch.setattr(Router, "close", lambda router: (stats.append(router.stats()), close(router)))
    monkeypatch.setattr("cosmos3.engine.local.Model", None)
    done = cli("generate", "--model", checkpoints() / "fp8", "--no-guardrails", "-i", "batch.jsonl", "--replicas", 1)
    assert (done.code, len(done.out.split())) == (0, 3), done.err
    assert [each["requests_finished_total"] for each in stats] == [4]  # One launch made the caption as well.


def test_the_sample_trains_replicas_that_share_the_trainers_gpus(ray, capsys):
    from samples.push_weights import main

    group = ray.util.placement_group([{"CPU": 1, "GPU": 1}] * 2)
    options = dict(device="cpu", placement_group=group, num_gpus=0.4, num_cpus=0.5, enable_safety_checker=False)
    with pytest.raises(InputError, match="has 2 bundle.* need 3"):
        Cosmos3Replicas.from_pretrained(replicas=3, **options)
    with Cosmos3Replicas.from_pretrained(replicas=2, **options) as replicas:
        workers = [member.replica._worker for member in replicas.engine.members]
        assert [int(inside(ray, worker, ray.get_gpu_ids)[0]) for worker in workers] == [0, 1]
        assert (replicas.tp_size(), replicas.pp_size(), replicas.dp_size()) == (1, 1, 2)
        main(replicas)
        out = capsys.readouterr().out
        assert out.count("refused") == 2 and "replica 0 equals" in out and "replica 1 equals" in out
        with pytest.raises(InputError, match="^prompt must"):
            replicas.sample([10**6])
        assert replicas.stats()["requests_finished_total"] == 3

        listening = [c.laddr.ip for p in family() for c in p["net_connections"] if c.status == "LISTEN"]
        assert listening and all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
        assert not any("dashboard.py" in " ".join(p["cmdline"]) for p in family())

        os.kill(inside(ray, workers[1], os.getpid), signal.SIGKILL)
        update = {"proj_out.bias": torch.zeros(replicas.engine.checkpoint.model.patch_dim)}
        with pytest.raises(GenerationError, match="init_weight_update_communicator"):
            replicas.update_named_weights(update)
        replicas.init_weight_update_communicator()
        replicas.update_named_weights(update)
        assert replicas.generate("a", num_inference_steps=1).result()[0].record["run"]["weight_version"] == 2
        assert (replicas.dp_size(), replicas.stats()["requests_finished_total"]) == (1, 4)
    assert ray.util.placement_group_table(group)["state"] == "CREATED"
    ray.util.remove_placement_group(group)


def test_a_replica_of_two_ranks_takes_updates_on_both(ray, checkpoints, editable):
    edit_tensors(path := editable(), scramble)
    with Cosmos3Engine.from_pretrained(checkpoints() / "fp8", enable_safety_checker=False) as fresh:
        expected = latents(fresh)
    with Cosmos3Replicas.from_pretrained(path, parallel="pipeline=2", enable_safety_checker=False) as replicas:
        assert (replicas.tp_size(), replicas.pp_size(), replicas.dp_size()) == (1, 2, 1)
        assert not np.allclose(latents(replicas), expected, atol=1e-2)
        replicas.init_weight_update_communicator()
        replicas.sleep(2)
        replicas.update_named_weights(load_file(checkpoints() / "dense" / WEIGHTS))
        replicas.wake_up()
        np.testing.assert_allclose(latents(replicas), expected, atol=1e-4)

        leader = inside(ray, replicas.engine.members[0].replica._worker, os.getpid)
        [follower] = {p["pid"] for p in family() if "ray::Worker" in " ".join(p["cmdline"])} - {leader}
        os.kill(follower, signal.SIGKILL)
        with pytest.raises(GenerationError, match="Every replica has stopped"):
            latents(replicas)
        assert replicas.dp_size() == 0


def test_a_history_lies_in_a_replicas_process_and_a_servers_last_replica_is_replaced(ray, checkpoints, load):
    expected = load(path := checkpoints() / "bimanual-raw").rollout("Push.", image=IMAGE, seed=3).step(ACTIONS[:16])
    router = launch(Loader.open(path, None, Placement.choose("cpu"), False), Hosting(1, replaces_dead=True))
    with Cosmos3Engine(router) as engine:
        histories_are_counted_and_freed(engine)
        rollout = engine.rollout("Push.", image=IMAGE, seed=3)
        assert np.array_equal([*rollout.step(ACTIONS[:8]), *rollout.fork().step(ACTIONS[8:16])], expected)
        os.kill(inside(ray, router.members[0].replica._worker, os.getpid), signal.SIGKILL)
        rollout.reset()
        assert np.array_equal(rollout.step(ACTIONS[:16]), expected) and engine.stats()["replicas_alive"] == 1


def test_a_group_that_cannot_be_placed_times_out_and_is_removed(ray):
    with pytest.raises(GenerationError, match="no place for 3 process.* 1 CPU each in 0.5 s"):
        Cosmos3Replicas.from_pretrained(replicas=3, placement_timeout=0.5)
    eventually(lambda: all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values()))


def test_another_process_joins_by_address_and_leaves_it_running(ray):
    script = (
        "import sys; from cosmos3.cluster.launch import ray_session\n"
        "with ray_session(sys.argv[1], 1) as is_ours:\n"
        "    import ray; print(is_ours, ray.util.get_node_ip_address(), ray.cluster_resources()['GPU'])"
    )
    command = [sys.executable, "-c", script, ray.get_runtime_context().gcs_address]
    assert subprocess.check_output(command, text=True, timeout=300).split() == ["False", "127.0.0.1", "2.0"]
    assert all(node["Alive"] for node in ray.nodes())


def test_only_the_release_that_the_patches_were_checked_against_is_started(monkeypatch):
    assert f"ray=={PATCHED_RAY}" in (ROOT / "pyproject.toml").read_text()
    monkeypatch.setattr("ray.__version__", "9.0.0")
    monkeypatch.setattr("ray.init", None)
    with pytest.raises(InputError, match="Ray is at 9.0.0.* give ray_address"):
        _own_ray(1, None, ExitStack())


def test_a_wrong_address_is_bad_input():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(InputError, match="cannot join"):
            _join(f"127.0.0.1:{closed.getsockname()[1]}", True)
    with pytest.raises(InputError, match="HOST:PORT"):
        _join("127.0.0.1", False)
