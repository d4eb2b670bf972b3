"""Running another project's server on loopback, and comparing what it returns with our engine in this process."""

import base64
import io
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import psutil

from cosmos3 import Cosmos3Engine

START_SECONDS = 1200
AS_OVER_HTTP = {"preset": "vllm-omni"}


@dataclass
class Server:
    url: str
    process: psutil.Popen
    log: Path

    def request(self, route, body=None, content_type="application/json"):
        """The status and the body."""
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        try:
            with urllib.request.urlopen(
                urllib.request.Request(self.url + route, data, {"Content-Type": content_type})
            ) as reply:
                return reply.status, reply.read()
        except urllib.error.HTTPError as error:
            return error.code, error.read()

    def listening_on(self):
        family = [self.process, *self.process.children(recursive=True)]
        return {c.laddr.ip for process in family for c in process.net_connections() if c.status == psutil.CONN_LISTEN}


@contextmanager
def running(command, health, log, **environment):
    """`command` takes the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with log.open("w") as file:
        words = [str(word) for word in command(port)]
        process = psutil.Popen(words, stdout=file, stderr=subprocess.STDOUT, env=os.environ | environment)
    server, deadline = Server(f"http://127.0.0.1:{port}", process, log), time.monotonic() + START_SECONDS
    try:
        while not _is_up(server, health):
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-6000:]
            time.sleep(0.5)
        yield server
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            process.terminate()
            for straggler in psutil.wait_procs(family, timeout=60)[1]:
                straggler.kill()


def _is_up(server, health):
    with suppress(OSError):
        return server.request(health)[0] == 200


def engine(model, **options):
    return Cosmos3Engine.from_pretrained(model, enable_safety_checker=False, **options)


def frames_of(content):
    with av.open(io.BytesIO(content)) as container:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)])


def data_url(content, media_type):
    return f"data:{media_type};base64,{base64.b64encode(content).decode()}"
