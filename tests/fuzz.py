"""Damage good sample files, configs, policies, HTTP requests and robot messages, and report what is not refused well.

python tests/fuzz.py --seconds 120 --seed 1
python tests/fuzz.py --seed 1 --case 5731  # One finding again.
"""

import argparse
import base64
import copy
import csv
import faulthandler
import io
import itertools
import json
import logging
import random
import re
import resource
import shutil
import socket
import sys
import tempfile
import threading
import time
import traceback
import wave
from collections import Counter
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path
from unittest import mock
from urllib.parse import quote, urlencode

import msgpack
import numpy as np
import yaml
from engine_rig import adapter, eventually, mp4, picture, png, with_vision
from fastapi.testclient import TestClient
from helpers import policy

from cosmos3.checkpoint.config import open_checkpoint
from cosmos3.checkpoint.source import locate
from cosmos3.cli import main
from cosmos3.engine.loader import Capacity, Loader
from cosmos3.engine.local import LocalEngine
from cosmos3.request.schema import Request
from cosmos3.request.sources import FIELDS, FRAMEWORK_NAMES, RENAMED, parse_source
from cosmos3.request.text import TEXT_FIELDS, Sampling
from cosmos3.runtime.placement import Placement
from cosmos3.serve import bodies, fields, intake, robot
from cosmos3.serve.app import create_app
from cosmos3.serve.jobs import JobStore
from cosmos3.serve.service import Limits, Settings

NUMBERS = [0, 1, 2, 3, 4, 5, 9, 16, 32, 33, 100, 256, 1000, -1, 0.01, 0.5, 1.0, -0.0, 1e-320, 1e38, 1e308, 2**31, 2**63]
NUMBERS += [2**64, -(2**63) - 1, 10**400, float("nan"), float("inf")]
TEXTS = [
    "",
    " ",
    "a",
    "1",
    "true",
    "null",
    "1e999",
    "²",
    "é 猫 🤖",
    "\0",
    "\ud800",
    "a\r\nb",
    "x" * 300,
    "{",
    "{}",
    "[]",
]
TEXTS += [
    "{fps}",
    '{"a": NaN}',
    "%s",
    ".",
    "a/b",
    "a[b]",
    "0x0",
    "16:9",
    "<|im_end|>",
    "<|image_pad|>",
    "data:",
    "file:",
]
OTHERS = [None, True, False, [], {}, [[]], [None], [0, 1], [0, 1000], [[0.1] * 9], [[1], []], {"": {}}, {1: 2}, b"\xff"]
SYNTAX = [*(bytes([byte]) for byte in b"{}[]\"':,=.#&*!|>-?%\\\n\t\0\xff"), b"<<: ", b"&a ", b"*a", b"---\n", b"\\u"]
SYNTAX += [b"!!%s " % tag for tag in b"set binary timestamp omap pairs int float".split()] + [
    b"2024-01-02",
    b"9" * 5000,
]
SCHEMA_KEYS = "$ref $defs allOf anyOf oneOf enum const items pattern format minimum maxLength minItems multipleOf"
MORE_KEYS = "run format_version seconds size n quality sound_duration domain_id guardrails stream control_type weight"
TUNED = {"format_version": 1, "num_steps": 2, "a16_steps": [0], "pinned_layers": ["layers.0.down"], "reasoner": "a16"}
POLICIES = [policy(1, 1), {"cosmos3_mixed_precision": {"enabled": False}}, {"cosmos3_tuned_precision": TUNED}]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"$ref": "#/$defs/a"}, "b": {"type": "array", "items": {"type": "integer", "minimum": 0}}},
    "required": ["a"],
    "$defs": {"a": {"anyOf": [{"type": "string", "pattern": "^[a-c]+$"}, {"enum": [1, None]}]}},
}


def places(value):
    """Each container in `value`, with each of its keys."""
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def as_toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(str(key))} = {as_toml(item)}" for key, item in value.items()) + "}"
    return f"[{', '.join(map(as_toml, value))}]" if isinstance(value, list) else as_json(value or 0)


def as_json(value):
    return json.dumps(value, default=repr, skipkeys=True)


def as_table(value, separator):
    columns = {}
    for key, item in value.items():
        columns |= {f"{key}.{part}": inner for part, inner in item.items()} if isinstance(item, dict) else {key: item}
    cells = [item if isinstance(item, str) else as_json(item) for item in columns.values()]
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([columns, cells])
    return text.getvalue().encode(errors="replace").decode()


WRITERS = {
    ".json": as_json,
    ".jsonl": lambda value: as_json(value) + "\n\n{}",
    ".yaml": partial(yaml.safe_dump, sort_keys=False),
    ".toml": lambda value: "\n".join(as_toml({key: item})[1:-1] for key, item in value.items()),
}
TABLE_WRITERS = {".csv": partial(as_table, separator=","), ".tsv": partial(as_table, separator=";")}


class Fuzzer:
    """Each target returns an outcome to count, or raises."""

    TARGETS = ("files", "media", "files", "text", "files", "media", "text", "robot", "lookups")

    def __init__(self, model, folder, site, client):
        self.model, self.folder, self.client = model, folder, client
        at = {path.stem: str(path) for path in folder.iterdir() if path.is_file()}
        small = {"prompt": "a cat", "num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 2}
        act = {"prompt": "go", "domain_name": "av", "action_chunk_size": 4, "num_inference_steps": 2, "image_size": 256}
        self.samples = [
            small | {"seed": 1, "guidance_interval": [0, 900], "extra": {"a": [1]}, "duration_template": "{fps:.0f}"},
            small | {"vision_path": at["frame"], "sound_path": at["sound"], "enable_sound": True},
            small | {"vision_path": at["clip"], "condition_frame_indexes_vision": [0], "fps": 8},
            small | {"depth": {"control_path": at["clip"], "weight": 1}, "edge": {}, "vision_path": at["clip"]},
            small | {"scheduler": {"_class_name": "UniPCMultistepScheduler", "solver_order": 2}, "pass_budget": 1},
            small | {"prompt_upsampling": True, "prompt_upsampler_max_tokens": 2, "lora_path": at["style"]},
            act | {"mode": "forward_dynamics", "vision_path": at["frame"], "action_path": at["actions"]},
            act | {"mode": "forward_dynamics", "vision_path": f"{site}/frame.png", "actions": [[0.1] * 9] * 4},
            act | {"mode": "policy", "vision_path": at["photo"], "raw_action_dim": 9, "action_stats_path": at["stats"]},
            act | {"mode": "inverse_dynamics", "vision_path": at["clip"], "raw_action_dim": 9},
            {"model_mode": "reasoner", "prompt": "what?", "vision_path": at["clip"], "max_new_tokens": 2},
        ]
        stage = {"stage_id": 0, "default_sampling_params": {"extra_args": {"flow_shift": 4}}, "engine_args": policy()}
        self.configs = [*POLICIES, {"additional_config": policy(), "guidance": 2}, {"stages": [stage]}]
        self.configs += [{"base_config": "config.yaml"}, {"format_version": 1, "run": {"dtype": "float32"}}]
        parts = [{"type": "text", "text": "what?"}, {"type": "video_url", "video_url": {"url": at["clip"]}}]
        parts += [{"type": "image_url", "image_url": {"url": f"data:;base64,{base64.b64encode(png()).decode()}"}}]
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "1"}]
        hello, tool = [{"role": "user", "content": "hi"}], {"name": "f", "parameters": SCHEMA}
        self.texts = [
            {"messages": hello, "stream": True, "stream_options": {"include_usage": True}, "stop": ["x"], "n": 2},
            {"messages": [{"role": "user", "content": parts}], "mm_processor_kwargs": {"size": {"longest_edge": 999}}},
            {"messages": hello + turns, "tools": [{"type": "function", "function": tool}], "tool_choice": "required"},
            {"messages": hello, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}},
            {"messages": hello, "logprobs": True, "chat_template_kwargs": {"a": 1}, "lora": {"name": "style"}},
            {"prompt": "a cat", "echo": True, "logprobs": 2, "logit_bias": {"5": 1}, "extra_params": policy()},
            {"prompt": [[1, 2], [3]], "temperature": 0.5, "top_k": 3},
        ]
        self.observation = {"prompt": "go", "seed": 1, "observation/gripper_position": 0.5, "endpoint": "infer"}
        arrays = {"observation/image": np.asarray(picture()), "observation/joint_position": np.zeros(7)}
        self.observation |= msgpack.unpackb(robot.pack(arrays))
        good = [self.samples, self.configs, self.texts, self.observation]
        self.keys = [key for _, key in places(good) if isinstance(key, str)] + f"{SCHEMA_KEYS} {MORE_KEYS}".split()
        self.media_keys = [
            *FIELDS,
            *FRAMEWORK_NAMES,
            *RENAMED,
            *TEXT_FIELDS,
            *sorted(intake.JSON_FIELDS),
            *fields.REFERENCES,
        ]
        self.text_keys = [*Sampling.model_fields, *bodies.ChatBody.model_fields]
        self.choices = {name: re.findall(r"'([\w,-]+)'", str(f.annotation)) for name, f in Request.model_fields.items()}
        self.known = [container[key] for container, key in places(good)]
        self.known += [*at.values(), str(folder), f"{site}/missing.png", f"{site}/[", f"{site}/clip.mp4?é", "#", "O"]

    def run(self, seed, case):
        self.random, self.sent = random.Random(f"{seed}/{case}"), []
        target = self.TARGETS[case % len(self.TARGETS)]
        return f"{target} {getattr(self, target)()}"

    def pick(self, *pools):
        return copy.deepcopy(self.random.choice(self.random.choice(pools)))

    def value_for(self, key, like=None):
        if self.random.random() < 0.6:  # Of the right type, to get past the first check.
            kind = str(FIELDS[key].annotation) if key in FIELDS else type(like).__name__
            pool = [True, False] if "bool" in kind else NUMBERS if re.search("int|float", kind) else TEXTS
            return self.pick(self.choices.get(key) or pool)
        return self.pick(NUMBERS, TEXTS, OTHERS, self.known)

    def changed(self, value, keys=()):
        value = json.loads(json.dumps(value)) if value is not self.observation else copy.deepcopy(value)
        for _ in range(self.random.choice((0, 1, 1, 1, 2, 2, 3))):
            container, key = self.random.choice([*places(value)] or [(value, "prompt")])
            match self.random.randrange(6):
                case 0 | 1 if keys:
                    value[key] = self.value_for(key := self.pick(keys))
                case 2 if isinstance(container, dict):
                    container[key] = self.value_for(key := self.pick(self.keys, self.keys, TEXTS, [1, None]))
                case 3 if container:
                    del container[key]
                case _ if container:
                    container[key] = self.value_for(key, container[key])
        return value

    def damaged(self, data, chance=0.15):
        while self.random.random() < chance:
            at, end = self.random.randint(0, len(data)), self.random.choice((0, 0, 1, 1, 4, len(data)))
            data = data[:at] + self.pick(SYNTAX, [b"", self.random.randbytes(end % 5)]) + data[at + end :]
        return data

    def written(self, name, value, suffixes=tuple(WRITERS)):
        text = (WRITERS | TABLE_WRITERS)[suffix := self.pick(suffixes)](value)
        data = self.damaged(text.encode(self.pick(["utf-8"] * 9 + ["utf-8-sig", "utf-16", "utf-32"])), 0.25)
        (path := self.folder / "case" / f"{name}{suffix}").write_bytes(data)
        self.sent.append((path.name, data))
        return str(path)

    def sample(self):
        """Now and then, the files that it names are damaged too."""
        sample = self.pick(self.samples) | (self.pick(POLICIES) if self.random.random() < 0.3 else {})
        for name, location in sample.items():
            if name.endswith("_path") and (path := Path(location)).is_file() and self.random.random() < 0.25:
                if path.suffix == ".json":
                    sample[name] = self.written(path.stem, self.changed(json.loads(path.read_text())), [".json"])
                else:
                    sample[name] = str(self.folder / "case" / path.name)
                    Path(sample[name]).write_bytes(self.damaged(path.read_bytes(), 0.8))
        return sample

    def files(self):
        sample = self.changed(self.sample(), self.media_keys)
        args = ["--input", self.written("sample", sample, (*WRITERS, *TABLE_WRITERS))]
        if self.random.random() < 0.3:
            args += ["--config", self.written("config", self.changed(self.pick(self.configs), self.media_keys))]
        if self.random.random() < 0.1:
            args += [f"--set={(key := self.pick(self.media_keys))}={as_json(self.value_for(key))}"]
        self.sent.append(args)
        with redirect_stdout(io.StringIO()), redirect_stderr(errors := io.StringIO()):
            code = main(["generate", "--model", str(self.model), "--device", "cpu", "--dry-run", *args])
        assert code in (0, 2), errors.getvalue()
        return code

    def send(self, method, path, content=b"", kind="application/json"):
        self.sent.append((method, path, kind, content))
        response = self.client.request(method, path, content=content, headers={"Content-Type": kind})
        assert response.status_code != 500 and not re.search(rb'"code": ?500', response.content), response.text
        return response

    def media(self):
        sample = self.sample()
        if "vision_path" in sample:
            sample["input_reference"] = sample.pop("vision_path")
        if sample.pop("lora_path", None):
            sample["lora"] = {"name": "style", "scale": 0.5}
        route = self.pick(["videos/sync"] * 4 + ["videos", "videos", "images/generations", "images/edits"])
        if "images" in route:
            sample = {"prompt": "a cat", "size": "32x32", "num_inference_steps": 2, "n": 2, "output_format": "webp"}
            sample |= {"image": str(self.folder / "photo.jpg")} if "edits" in route else {}
        sample = self.changed(sample, self.media_keys)
        if "edits" in route or (route != "images/generations" and self.random.random() < 0.4):
            body, kind = self.form(sample)
        else:
            body, kind = as_json(sample).encode(), "application/json"
        response = self.send("POST", f"/v1/{route}", self.damaged(body), kind)
        if route == "videos" and response.is_success:
            job = f"/v1/videos/{response.json()['id']}"
            eventually(lambda: self.send("GET", job).json()["completed_at"])
            self.send("GET", f"{job}/content")
            self.send("DELETE", job)
        return response.status_code

    def form(self, sample):
        """Nested values go as JSON, or flattened as OpenAI's client does."""

        def parts(name, value):
            if isinstance(value, dict | list) and self.random.random() < 0.8 and name not in intake.JSON_FIELDS:
                items = value.items() if isinstance(value, dict) else (("", item) for item in value)
                return [part for key, item in items for part in parts(f"{name}[{key}]", item)]
            text = value if isinstance(value, str) else as_json(value)
            return [(name.encode(errors="surrogatepass"), text.encode(errors="surrogatepass"))]

        flat = [part for name, value in sample.items() for part in parts(str(name), value)]
        if self.random.random() < 0.2:
            return urlencode(flat).encode(), "application/x-www-form-urlencoded"
        body, files = b"", {bytes(path): path for path in self.folder.glob("**/*.*") if "jobs" not in path.parts}
        for name, value in flat:
            upload, value = (b'; filename="a"', files[value].read_bytes()) if value in files else (b"", value)
            body += b'--EDGE\r\nContent-Disposition: form-data; name="%s"%s\r\n\r\n%s\r\n' % (name, upload, value)
        return body + b"--EDGE--\r\n", "multipart/form-data; boundary=EDGE"

    def text(self):
        body = self.pick(self.texts)
        path = "/v1/chat/completions" if "messages" in body else "/v1/completions"
        return self.send("POST", path, self.damaged(as_json(self.changed(body, self.text_keys)).encode())).status_code

    def lookups(self):
        word = quote(str(self.pick(TEXTS, NUMBERS)), safe="", errors="surrogatepass")
        paths = ["videos/{}", "videos/{}/content", "videos?limit={}", "videos?after={}", "videos?order={}", "models/{}"]
        return self.send(
            self.pick(["GET", "GET", "DELETE", "POST"]), f"/v1/{self.pick(paths).format(word)}"
        ).status_code

    def robot(self):
        packed = msgpack.packb(self.changed(self.observation), default=float_or_text, unicode_errors="surrogatepass")
        self.sent.append(message := self.damaged(packed))
        route = self.pick(["/v1/realtime/robot/openpi", "/"])
        with self.client.websocket_connect(f"ws://localhost{route}") as connection:
            connection.receive_bytes()
            connection.send_text("{}") if self.random.random() < 0.02 else connection.send_bytes(message)
            reply = connection.receive()
        assert reply["type"] == "websocket.send" and "The server failed" not in str(reply), reply
        return "acted" if b"__ndarray__" in (reply.get("bytes") or b"") else "refused"


def float_or_text(value):
    """For integers that msgpack cannot hold."""
    return float(value) if abs(value) < 1e300 else str(value)


def write_inputs(folder):
    (folder / "case").mkdir(parents=True)
    (folder / "frame.png").write_bytes(png())
    (folder / "clip.mp4").write_bytes(mp4(5))
    picture().save(folder / "photo.jpg")
    picture().save(folder / "moving.gif", save_all=True, append_images=[picture(1)], duration=100)
    (folder / "actions.json").write_text(json.dumps([[0.1] * 9] * 4))
    (folder / "stats.json").write_text(json.dumps({"q01": [-1] * 9, "q99": [1] * 9}))
    adapter(folder / "style.safetensors")
    with wave.open(str(folder / "sound.wav"), "wb") as sound:
        sound.setparams((1, 2, 8000, 0, "NONE", ""))
        sound.writeframes(bytes(range(200)) * 20)


@contextmanager
def own_site(folder):
    """Serve `folder` on loopback. Damage can turn its address into any other, so no other can be reached."""

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

    def only_ours(function, at):
        def checked(*args, **options):
            if at(args) != server.server_address:
                raise ConnectionRefusedError("the fuzzer reaches only its own server")
            return function(*args, **options)

        return checked

    with (
        HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)) as server,
        mock.patch("socket.getaddrinfo", only_ours(socket.getaddrinfo, lambda args: args[:2])),
        mock.patch("socket.socket.connect", only_ours(socket.socket.connect, lambda args: args[1])),
    ):
        server.handle_error = lambda *_: None  # It is not under test.
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def fuzz(models, root, seed, cases, seconds=float("inf")):
    """The count of each outcome, and a report for each kind of finding."""
    outcomes, findings, logged = Counter(), {}, []
    write_inputs(folder := root / "inputs")
    with_vision(models / "dense", quantized := root / "model")
    shutil.rmtree(quantized / "transformer")
    shutil.copytree(models / "fp8", quantized, dirs_exist_ok=True)
    checkpoint = open_checkpoint(locate(quantized))
    listener = logging.Handler()
    listener.emit = lambda record: record.exc_info and logged.append(record.exc_info[1])
    with ExitStack() as stack:
        host = stack.enter_context(own_site(folder))
        stack.enter_context(mock.patch.object(logging.root, "handlers", [listener]))
        stack.enter_context(mock.patch("threading.excepthook", lambda failure: logged.append(failure.exc_value)))
        settings = Settings(
            "tiny",
            timeout=2,
            max_tokens=4,
            lora_folder=folder,
            allowed_folders=(folder,),
            allowed_hosts=(host,),
            limits=Limits(body_bytes=2**20, pixels=320 * 320, input_pixels=10**6, frames=17, steps=4, n=3),
            defaults=parse_source({"image_size": 256, "action_chunk_size": 4, "num_inference_steps": 2}, "defaults"),
        )
        engine = LocalEngine(Loader(checkpoint, Placement.choose("cpu"), False, Capacity(cache_tokens=2048)))
        app = create_app(engine, JobStore(root / "jobs"), settings)
        fuzzer = Fuzzer(quantized, folder, f"http://{host}", stack.enter_context(TestClient(app, "http://localhost")))
        deadline = time.monotonic() + seconds
        for case in itertools.takewhile(lambda _: time.monotonic() < deadline, cases):
            try:
                outcomes[fuzzer.run(seed, case)] += 1
            except Exception as error:
                logged.append(error)
            if logged:
                where = traceback.extract_tb(logged[0].__traceback__)
                ours = [frame for frame in where if "site-packages" not in frame.filename] or where
                kind = (type(logged[0]), ours[-1].lineno, str(logged[0])[:40] if "fuzz" in ours[-1].filename else "")
                trace = "".join(traceback.format_list(ours[-3:]))
                findings.setdefault(
                    kind, f"--seed {seed} --case {case}: {fuzzer.sent!r:.900}\n{trace}{logged[0]!r:.400}"
                )
                logged.clear()
    return outcomes, list(findings.values())


if __name__ == "__main__":
    from make_fixtures import make_fixtures

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, nargs="+")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30,) * 2)  # A request for too much memory is then a finding.
    faulthandler.dump_traceback_later(args.seconds + 60, exit=True)  # And so is one that never ends.
    with tempfile.TemporaryDirectory() as name:
        make_fixtures(models := Path(name) / "models", shape_name="a")
        outcomes, findings = fuzz(models, Path(name), args.seed, args.case or itertools.count(), args.seconds)
    print(*findings, f"{outcomes.total()} cases passed: {dict(sorted(outcomes.items()))}", sep="\n\n")
    print(f"seed {args.seed}: {len(findings)} finding(s)")
    sys.exit(bool(findings))
