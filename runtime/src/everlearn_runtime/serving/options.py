"""The server's options. This module works without the extra "serve"."""

import importlib.util
import math
from dataclasses import dataclass

from everlearn_runtime.errors import UserError

# The help texts of both command lines.
OPTION_DESCRIPTIONS = {
    "host": "The address to bind. 0.0.0.0 admits other machines, without authentication.",
    "port": "The port to bind. 0 selects a free one.",
    "max_upload_mb": "The largest request body, in megabytes. A larger one gets 413.",
    "max_megapixels": "The largest image, in megapixels. A larger one gets 413.",
    "max_requests": "The most requests in progress at once. A further one gets 503.",
}


@dataclass(frozen=True)
class ServerOptions:
    """The address and the limits of a server.

    Attributes:
        host: The address to bind. The default admits only this machine.
        port: The port to bind. 0 selects a free one.
        max_upload_mb: The largest request body, in megabytes. A larger one gets 413.
        max_megapixels: The largest image, according to its header. A larger one gets 413.
        max_requests: The most requests in progress at once. A further one gets 503.
    """

    host: str = "127.0.0.1"
    port: int = 8000
    max_upload_mb: float = 32
    max_megapixels: float = 64
    max_requests: int = 128

    def __post_init__(self) -> None:
        if not self.host:  # which would bind every interface
            raise UserError("`host` is empty. Give an address, such as 127.0.0.1.")
        if not 0 <= self.port <= 65535:
            raise UserError(f"`port` is {self.port}. Give 0 to 65535.")
        for name in ("max_upload_mb", "max_megapixels", "max_requests"):
            value = getattr(self, name)
            if not 0 < value < math.inf:
                raise UserError(f"`{name}` is {value}. Give a positive, finite number.")


def check_serve_extra() -> None:
    """Raise `UserError` unless the packages of the extra "serve" are installed."""
    if not all(map(importlib.util.find_spec, ("fastapi", "python_multipart", "uvicorn"))):
        raise UserError(
            "serve needs the extra everlearn[serve] or everlearn-runtime[serve]: "
            "pip install fastapi python-multipart uvicorn"
        )
