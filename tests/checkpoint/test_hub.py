"""The real huggingface_hub client, against a loopback server that speaks the Hub's routes."""

import hashlib
import json
import os
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from exports import write_export
from helpers import SMALL, SMALL_FLAGS
from huggingface_hub import close_session, constants, hf_api

from cosmos3 import Cosmos3Pipeline, Cosmos3Warning, InputError
from cosmos3.checkpoint.source import BASE_MODELS

REPO, COMMIT = "acme/Cosmos3-Tiny", "c0ffee" * 6 + "abcd"
# Files that NVIDIA's repositories hold beside the pipeline. Generation needs none of them.
UNNEEDED = (
    *("README.md", "assets/example_t2v_output.mp4", "assets/example_t2v_prompt.json", "images/benchmark-overall.png"),
    *(
        "config.json",
        "tokenizer.json",
        "model.safetensors.index.json",
        "modelopt_state.pth",
    ),
    *("convert_cosmos3_to_diffusers.py", "vision_encoder/model.safetensors"),
    "transformer/cosmos_framework_model.safetensors",
)


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        path += "/revision/main" if path == f"/api/models/{REPO}" else ""
        route, _, rest = path.partition(f"/{REPO}/")
        kind, revision, name = (*rest.split("/", 2), "", "")[:3]
        if not rest:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if revision not in ("main", "v1", COMMIT):
            return self.reply(404, b"{}", {"X-Error-Code": "RevisionNotFound"})
        if route == "/api/models" and kind == "tree":
            tree = [{"type": "file", "path": n, "size": len(data), "oid": etag(data)} for n, data in files.items()]
            return self.reply(200, json.dumps(tree).encode())
        if route == "/api/models":
            info = {"id": REPO, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, json.dumps(info).encode())
        if self.command == "GET":
            self.server.downloaded.add(name)
        return self.reply(200, files[name], {"X-Repo-Commit": COMMIT, "ETag": f'"{etag(files[name])}"'})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": str(len(body))} | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


def etag(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


@pytest.fixture
def hub(checkpoints, monkeypatch, tmp_path):
    root = checkpoints("b") / "fp8"
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}
    server.files |= {name: name.encode() for name in UNNEEDED}
    server.files["assets/negative_prompt.json"] = b'{\n  "style": "blurry"\n}'
    server.downloaded = set()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(hf_api.api, "endpoint", endpoint)  # diffusers uses this client, which was made on import.
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


def test_only_what_a_run_needs_is_downloaded(hub):
    pipe = Cosmos3Pipeline.from_pretrained(REPO, revision="v1", token=False, enable_safety_checker=False)
    assert pipe("a cube", **SMALL).record["run"]["commit"] == COMMIT
    sound = "sound_tokenizer/diffusion_pytorch_model.safetensors"
    assert hub.files.keys() - hub.downloaded == {*UNNEEDED, "hf_quant_config.json", sound}
    assert pipe("a bell", **SMALL, enable_sound=True).sound is not None
    assert sound in hub.downloaded

    hub.files.clear()
    offline = Cosmos3Pipeline.from_pretrained(REPO, revision="v1", local_files_only=True, enable_safety_checker=False)
    assert offline("a cube", **SMALL).precision_trace[3] == "W8A8"


def test_a_causal_checkpoint_brings_the_training_config_that_holds_its_window(hub, checkpoints):
    root = checkpoints() / "bimanual"
    hub.files = {str(file.relative_to(root)): file.read_bytes() for file in root.rglob("*") if file.is_file()}
    for is_offline in (False, True):
        pipe = Cosmos3Pipeline.from_pretrained(REPO, local_files_only=is_offline, enable_safety_checker=False)
        record = pipe("a cube", num_frames=1, height=32, width=32).record
        assert (record["window_frames"], record["sink_frames"]) == (5, 2)
        hub.files.clear()


def test_a_dry_run_downloads_no_weights(hub, cli):
    (plan,) = cli("generate", "--model", REPO, "--prompt", "a cube", "--dry-run").lines
    assert plan["negative_prompt"] == '{"style": "blurry"}'
    assert plan["precision_trace"][2:4] == ["W8A16", "W8A8"]
    assert all(name.endswith(".json") for name in hub.downloaded)


def test_a_record_runs_again_from_its_commit(hub, cli, tmp_path):
    assert cli("generate", "--model", REPO, "--prompt", "a cube", *SMALL_FLAGS, "-o", "a.mp4").code == 0
    assert cli("generate", "-i", "a.json", "-o", "b.mp4").code == 0
    assert json.loads((tmp_path / "b.json").read_text())["run"]["revision"] == COMMIT
    assert (tmp_path / "a.mp4").read_bytes() == (tmp_path / "b.mp4").read_bytes()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        (REPO, {"revision": "fp8"}, f"has no revision 'fp8'.* as {REPO}-FP8"),
        (f"{REPO}-FP8", {}, f"neither a folder nor.* revision 'fp8' of {REPO}\\."),
        (REPO, {"local_files_only": True}, "not in the local cache"),
        ("out/nano--fp8", {}, "neither a folder nor"),
        ("~no-such-user/nano", {}, "no such folder"),
    ],
)
def test_a_missing_repository_names_the_other_place(hub, name, options, message):
    with pytest.raises(InputError, match=message):
        Cosmos3Pipeline.from_pretrained(name, **options)


def test_a_cache_that_diffusers_filled_serves_offline(hub, tmp_path):
    from diffusers import DiffusionPipeline

    hub.files |= {"checkpoint.json": b"{}", "modular_model_index.json": b"{}"}
    snapshot = Path(DiffusionPipeline.download(REPO, cache_dir=tmp_path / "theirs"))
    hub.files.clear()
    options = {"cache_dir": tmp_path / "theirs", "local_files_only": True, "enable_safety_checker": False}
    with pytest.warns(Cosmos3Warning, match="lacks assets/negative_prompt.json, checkpoint.json, modular_model_index"):
        pipe = Cosmos3Pipeline.from_pretrained(REPO, **options)
    assert pipe("a cube", **SMALL).record["run"]["commit"] == COMMIT

    (shard := min(snapshot.glob("transformer/*.safetensors"))).unlink()
    with pytest.warns(Cosmos3Warning), pytest.raises(InputError, match=f"lacks transformer/{shard.name}. Run once"):
        Cosmos3Pipeline.from_pretrained(REPO, **options)


@pytest.fixture
def new_session(monkeypatch):
    """The client reads the proxy settings when it is made."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    close_session()
    yield
    close_session()


@pytest.mark.parametrize(("scheme", "reason"), [("http", "ProxyError: 407"), ("ftp", "Unknown scheme for proxy")])
def test_a_proxy_that_refuses_gets_a_message(hub, new_session, monkeypatch, scheme, reason):
    monkeypatch.setattr(Hub, "do_CONNECT", lambda self: self.reply(407, b""), raising=False)
    monkeypatch.setattr(constants, "ENDPOINT", f"https://127.0.0.1:{hub.server_port}")
    monkeypatch.setenv("HTTPS_PROXY", f"{scheme}://127.0.0.1:{hub.server_port}")
    with pytest.raises(InputError, match=f"{REPO} cannot be downloaded .*{reason}.*HTTPS_PROXY"):
        Cosmos3Pipeline.from_pretrained(REPO)


def test_a_download_that_stalls_gets_a_message(hub, new_session, monkeypatch):
    over, reply = threading.Event(), Hub.reply

    def stall(self, status, body, headers=None):
        stalls = self.command == "GET" and self.path.endswith("/model_index.json")
        reply(self, status, b"" if stalls else body, {"Content-Length": str(len(body))} | (headers or {}))
        if stalls:
            over.wait()

    monkeypatch.setattr(Hub, "reply", stall)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # Between the client's retries.
    try:
        with pytest.raises(InputError, match="ReadTimeout.*HF_HUB_DOWNLOAD_TIMEOUT"):
            Cosmos3Pipeline.from_pretrained(REPO)
    finally:
        over.set()


def test_a_repository_with_only_a_variant_names_it(hub):
    name = "vae/diffusion_pytorch_model{}.safetensors"
    hub.files[name.format(".fp16")] = hub.files.pop(name.format(""))
    with pytest.raises(InputError, match="holds diffusion_pytorch_model.fp16.safetensors"):
        Cosmos3Pipeline.from_pretrained(REPO, enable_safety_checker=False)


def test_an_export_takes_all_but_the_transformer_from_the_hub(hub, checkpoints, tmp_path, monkeypatch):
    monkeypatch.setitem(BASE_MODELS, "Qwen3-VL-8B-Instruct.json", REPO)
    export = write_export(checkpoints("b") / "dense", tmp_path / "export")
    run = Cosmos3Pipeline.from_pretrained(export, enable_safety_checker=False)("a cube", **SMALL).record["run"]
    assert (run["model"], run["base_model"], run["base_commit"]) == (str(export), REPO, COMMIT)
    weights = {name for name in hub.downloaded if name.endswith(".safetensors")}
    assert weights == {"vae/diffusion_pytorch_model.safetensors"}


def test_an_export_on_the_hub_loads(hub, checkpoints, tmp_path):
    twin = checkpoints("b") / "dense"
    export = write_export(twin, tmp_path / "export", base=twin)
    hub.files = {file.name: file.read_bytes() for file in export.iterdir()}
    run = Cosmos3Pipeline.from_pretrained(REPO, enable_safety_checker=False)("a cube", **SMALL).record["run"]
    assert (run["commit"], run["base_model"]) == (COMMIT, str(twin))
