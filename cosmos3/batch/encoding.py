"""Encoding a clip on another thread, so that an engine in this process can begin the next one."""

import queue
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace

import numpy as np

from cosmos3.engine.tasks import encode_clip
from cosmos3.media.write import Clip

MAX_WAITING_BYTES = 256 * 2**20  # Of frames that are decoded but not yet encoded.


class BackgroundEncoder:
    """A job ends once it is decoded, and its content is the future of its file."""

    def __init__(self) -> None:
        self._encoder = ThreadPoolExecutor(1, "encoder")
        self._encoding: list[Future[bytes]] = []

    def __call__(self, clip: Clip, suffix: str) -> Future[bytes]:
        wait(self._encoding)  # One clip at a time bounds the memory.
        relay = Relay()
        self._encoding = [file := self._encoder.submit(encode_clip, replace(clip, chunks=relay.receive()), suffix)]
        file.add_done_callback(lambda _: relay.close())
        relay.send(clip.chunks)
        return file


class Relay:
    """Carries one clip's chunks to the encoder's thread, and makes the decoder wait when it is too far ahead."""

    def __init__(self) -> None:
        self._chunks: queue.SimpleQueue[np.ndarray | BaseException | None] = queue.SimpleQueue()
        self._room = threading.Condition()
        self._waiting_bytes = 0
        self._is_closed = False

    def send(self, chunks: Iterable[np.ndarray]) -> None:
        """An error in `chunks` is raised by `receive`."""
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
