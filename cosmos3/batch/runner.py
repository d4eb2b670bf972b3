"""Generating many samples: each is encoded while the next is denoised, and one that fails does not stop the others."""

import errno
import os
import queue
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np
from tqdm import tqdm

from cosmos3.api.guardrail import Guardrail
from cosmos3.api.output import clip_of
from cosmos3.api.run import run
from cosmos3.batch.destinations import Unfinished
from cosmos3.batch.planning import input_digests
from cosmos3.media.pixels import to_bytes
from cosmos3.media.write import Clip
from cosmos3.pipelines.inputs import Inputs, read_inputs
from cosmos3.request.schema import Request
from cosmos3.runtime.model import Model

MAX_WAITING_BYTES = 256 * 2**20  # Of frames that are decoded but not yet encoded.
CONTROL_FRAMES_AT_ONCE = 32


def generate_all(model: Model, jobs: Sequence[Unfinished], guardrail: Guardrail) -> int:
    """Print each file's path as it is finished, and return how many samples are still missing."""
    with ThreadPoolExecutor(1, "encoder") as encoder:
        batch = _Batch(model, guardrail, encoder)
        for number, job in enumerate(jobs, 1):
            if batch.disk_is_full:  # Every further sample would be denoised only to be lost.
                break
            label = job.request.name + (f" ({number}/{len(jobs)})" if len(jobs) > 1 else "")
            batch.generate(job, {"desc": label, "leave": len(jobs) == 1, "disable": None})
    return batch.report(len(jobs))


class Tally:
    """Tells the user how each sample ended."""

    finished = 0
    disk_is_full = False

    def succeed(self, job: Unfinished) -> None:
        self.finished += 1
        _print_paths(job)

    def fail(self, job: Unfinished, error: Exception) -> None:
        self.disk_is_full |= getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
        message = str(error).removeprefix(f"{job.request.name}: ") or type(error).__name__
        job.write_failure(message, error)
        _say(f"error: {job.request.name} failed: {message}")

    def report(self, total: int) -> int:
        """Return how many are missing."""
        missing = total - self.finished
        if self.disk_is_full:
            _say(f"error: the disk is full. Free some space and run again to make the {missing} missing sample(s).")
        elif missing and total > 1:
            _say(f"error: {missing} of {total} samples failed. Running again retries only those.")
        return missing


class Relay:
    """Carries one clip's chunks to the encoder's thread, and makes the decoder wait when it is too far ahead."""

    def __init__(self) -> None:
        self._chunks: queue.SimpleQueue[np.ndarray | BaseException | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._waiting_bytes = 0
        self._is_closed = False

    def send(self, chunks: Iterator[np.ndarray]) -> None:
        """An error in `chunks` is raised by `receive`. Only an interruption is raised here too."""
        try:
            for chunk in chunks:
                with self._room:
                    self._waiting_bytes += chunk.nbytes
                    self._chunks.put(chunk)
                    self._room.wait_for(lambda: self._is_closed or self._waiting_bytes < MAX_WAITING_BYTES)
                    if self._is_closed:
                        break
            self._chunks.put(None)
        except BaseException as error:
            self._chunks.put(error)
            if not isinstance(error, Exception):
                raise

    def receive(self) -> Iterator[np.ndarray]:
        while (chunk := self._chunks.get()) is not None:
            if isinstance(chunk, BaseException):
                raise chunk
            with self._room:
                self._waiting_bytes -= chunk.nbytes
                self._room.notify()
            yield chunk

    def close(self) -> None:
        """The receiver wants no more."""
        with self._room:
            self._is_closed = True
            self._room.notify()


class _Batch(Tally):
    def __init__(self, model: Model, guardrail: Guardrail, encoder: ThreadPoolExecutor) -> None:
        self.model, self.guardrail, self.encoder = model, guardrail, encoder
        self._encoding: Future[None] | None = None

    def generate(self, job: Unfinished, progress: dict[str, Any]) -> None:
        try:
            digests = input_digests(job.request)  # Again, as the plan may be hours old.
            request, inputs = read_inputs(job.request, self.model.checkpoint)
            result, record = run(self.model, request, inputs, self.guardrail, progress)
        except Exception as error:
            self.fail(job, error)
            return
        record["run"]["input_sha256"] = digests
        content = {} if result.action is None else {"action": result.action.tolist()}
        if self._encoding is not None:
            self._encoding.result()  # One clip at a time bounds the memory.
        relay = Relay()
        clip = clip_of(relay.receive(), result.sound, record)
        controls = control_clips(request, inputs, record)

        def encode() -> None:
            try:
                job.write(clip, controls, record, content)
            except Exception as error:
                self.fail(job, error)
            else:
                self.succeed(job)
            finally:
                relay.close()

        def decode() -> Iterator[np.ndarray]:
            # Started in here, so that no interruption can leave the encoder waiting for a clip that never ends.
            self._encoding = self.encoder.submit(encode)
            yield from map(to_bytes, result.frames)

        relay.send(decode())


def control_clips(request: Request, inputs: Inputs, record: dict[str, Any]) -> dict[str, Clip]:
    return {hint: clip_of(_control_frames(hint, request, inputs), None, record) for hint in request.hints}


def _control_frames(hint: str, request: Request, inputs: Inputs) -> Iterator[np.ndarray]:
    """A control video as the model saw it."""
    assert inputs.controls is not None
    for start in range(0, request.num_frames, CONTROL_FRAMES_AT_ONCE):
        indexes = range(request.num_frames)[start : start + CONTROL_FRAMES_AT_ONCE]
        yield to_bytes(inputs.controls.pixels(hint, indexes, request) / 2 + 0.5)


def _print_paths(job: Unfinished) -> None:
    try:
        for path in filter(None, (job.destination.media, job.destination.actions)):
            tqdm.write(str(path), sys.stdout)
        sys.stdout.flush()
    except BrokenPipeError:  # The batch matters more than whoever stopped reading about it.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _say(text: str) -> None:
    tqdm.write(text, sys.stderr)  # Above the progress bar.
