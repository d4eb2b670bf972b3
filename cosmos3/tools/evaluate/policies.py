"""The user's side of an evaluation: policies and tests of success, as Python functions or behind a socket."""

import functools
import inspect
import marshal
import sys
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from cosmos3.errors import GenerationError, InputError
from cosmos3.pipelines.observations import array_from_map, array_to_map
from cosmos3.request.locations import digest

Observation = dict[str, Any]
FunctionLike = Callable[[Observation], Any] | str
REPLY_SECONDS = 600


@dataclass(frozen=True)
class UserFunction:
    label: str  # What errors call it.
    function: Callable[[Observation], Any]
    identity: Any  # Finished episodes hold for as long as this stays the same.

    @classmethod
    def open(cls, label: str, given: FunctionLike, stack: ExitStack) -> Self:
        """A server's connection closes with `stack`."""
        try:
            if isinstance(given, str) and "://" in given:
                server = PolicyServer(given)
                stack.callback(server.close)
                return cls(label, server, [given, repr(server.connect())])
            function = _import(given) if isinstance(given, str) else given
        except Exception as error:
            raise InputError(f"{label}: cannot open {given}: {_describe(error)}") from error
        if not callable(function):
            raise InputError(f"{label}: is {function!r:.80}. Give a function of the observation.")
        return cls(label, function, _identity(function))

    def __call__(self, observation: Observation) -> Any:
        try:
            return self.function(observation)
        except Exception as error:
            raise GenerationError(f"{self.label} failed with {_describe(error)}") from error


class PolicyServer:
    """A client of openpi's protocol. After a failure it connects anew, so that no late reply answers another call."""

    def __init__(self, address: str) -> None:
        if not address.startswith(("ws://", "wss://")):
            raise InputError("a policy server's address begins with ws:// or wss://.")
        if not (find_spec("websockets") and find_spec("msgpack")):
            raise InputError("a policy server needs websockets and msgpack. Install cosmos3[serve].")
        self.address = address
        self._socket: Any = None
        self._connection = ExitStack()

    def connect(self) -> Any:
        """The server speaks first, to describe itself."""
        from websockets.sync.client import connect

        self._socket = self._connection.enter_context(connect(self.address, compression=None, max_size=None))
        return self._receive()

    def close(self) -> None:
        self._connection.close()
        self._socket = None

    def __call__(self, observation: Observation) -> Any:
        import msgpack

        try:
            if self._socket is None:
                self.connect()
            self._socket.send(msgpack.packb(observation, default=array_to_map))
            return self._receive()
        except Exception:
            self.close()
            raise

    def _receive(self) -> Any:
        import msgpack

        message = self._socket.recv(REPLY_SECONDS)
        if isinstance(message, str):
            raise GenerationError(f"the server's error: {message}")
        reply = msgpack.unpackb(message, object_hook=array_from_map)
        if isinstance(reply, Mapping) and reply.get("type") == "error":
            raise GenerationError(f"the server's error: {reply.get('message')}")
        return reply


def _import(location: str) -> Any:
    """As Python would run it: a file finds its neighbours, and a module may lie in the working directory."""
    place, _, name = location.rpartition(":")
    if not (place and name.isidentifier()):
        raise InputError("write FILE.py:FUNCTION or MODULE:FUNCTION, or a policy server's ws://HOST:PORT.")
    path = Path(place).resolve()
    is_file = path.suffix == ".py"
    folder = str(path.parent if is_file else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return getattr(_run_file(path, digest(path)) if is_file else import_module(place), name)


@functools.cache
def _run_file(path: Path, contents: str) -> ModuleType:
    """Once for all its functions, and under a name that no other module has."""
    name = f"{path.stem}_{contents[:12]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _identity(function: Callable[..., Any]) -> list[Any]:
    """Its name, and the contents of the file that defines it. In a notebook, its code."""
    named = inspect.unwrap(getattr(function, "func", function))  # A partial has no name of its own.
    named = named if inspect.isroutine(named) else type(named)
    file = Path(getattr(inspect.getmodule(named), "__file__", None) or "")
    return [named.__qualname__, digest(file) if file.is_file() else marshal.dumps(getattr(named, "__code__", None))]


def _describe(error: Exception) -> str:
    if isinstance(error, InputError | GenerationError):
        return str(error)
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {error} ({Path(place.filename).name}, line {place.lineno})"
