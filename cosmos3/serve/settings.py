"""What the operator decides."""

from dataclasses import dataclass, field
from pathlib import Path

from cosmos3.engine.loader import Capacity
from cosmos3.request.sampling import DEFAULT_MAX_TOKENS
from cosmos3.request.sources import ConfigSource


@dataclass(frozen=True)
class Limits:
    body_bytes: int = 128 * 2**20  # Also of a WebSocket message, and of each file or URL that a request names.
    upload_bytes: int = 4 * 2**30  # Of the bodies of all open requests, which wait on the disk.
    values: int = 1_000_000  # In one body. A tenth of them may be lists, objects and keys.
    connections: int = 4096  # Fewer if the process may not open twice as many files.
    idle_seconds: int = 60  # How long a client may keep the server waiting.
    pixels: int = 1920 * 1088  # Of one generated frame.
    input_pixels: int = 250_000_000  # Of all the frames that are read from a request's media.
    frames: int = 401
    steps: int = 200
    n: int = 16
    sessions: int = 8  # Live ones.


@dataclass(frozen=True)
class Settings:
    name: str  # The model's, in requests and replies.
    keep_seconds: float = 24 * 3600  # How long a job stays after it has ended.
    timeout: float = 600  # Of requests that wait for their answer. Jobs have none.
    max_queue: int = Capacity.max_queue  # Of all replicas together.
    max_tokens: int = DEFAULT_MAX_TOKENS
    api_key: str | None = field(default=None, repr=False)
    lora_folder: Path | None = None
    loras: dict[str, Path] = field(default_factory=dict)  # By name, beside those in the folder.
    uploads_only: bool = False  # Inside another server, which has no flag that would allow a folder or a site.
    allowed_folders: tuple[Path, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    limits: Limits = field(default_factory=Limits)
    defaults: ConfigSource = field(default_factory=lambda: ConfigSource("the server's defaults"))
