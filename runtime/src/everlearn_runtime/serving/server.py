"""Binding an address, and running the application on uvicorn."""

import os
import socket
from collections.abc import Callable
from pathlib import Path

import uvicorn

from everlearn_runtime.errors import UserError
from everlearn_runtime.prediction import ImageModel
from everlearn_runtime.serving.app import create_app
from everlearn_runtime.serving.options import ServerOptions
from everlearn_runtime.serving.reloading import ModelReloader

# Each thread may hold one image at its full size, so this bounds the memory on a large machine.
_MAX_DECODE_THREADS = 8


class Server:
    """An HTTP server that has loaded its model and is bound to its address.

    Args:
        watched_file: The file that changes whenever the model does.
        load_model: Returns the model that is now on disk.
        options: The address and the limits.
        thread_count: The most decoding threads. By default, one for each core.

    Attributes:
        url: The base URL, with the port that was bound.
    """

    def __init__(
        self,
        watched_file: Path,
        load_model: Callable[[], ImageModel],
        options: ServerOptions,
        thread_count: int | None = None,
    ) -> None:
        self._reloader = ModelReloader(watched_file, load_model, max(1, options.max_requests // 4))
        thread_count = min(thread_count or os.process_cpu_count() or 1, _MAX_DECODE_THREADS)
        app = create_app(self._reloader, options, thread_count)
        # Without `log_config`, uvicorn leaves the process's logging as it is.
        self._uvicorn = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
        self._socket = _bind_socket(options.host, options.port)
        host = f"[{options.host}]" if ":" in options.host else options.host
        self.url = f"http://{host}:{self._socket.getsockname()[1]}"

    @property
    def version(self) -> int | None:
        """The version of the model that is served."""
        return self._reloader.model.version

    def run(self) -> None:
        """Serve until `stop`, SIGINT or SIGTERM. Requests in progress are completed."""
        with self._socket:
            self._uvicorn.run([self._socket])

    def stop(self) -> None:
        """Make `run` return. Any thread may call this."""
        self._uvicorn.should_exit = True


def _bind_socket(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise UserError(
            f"The server cannot bind {host} on port {port} ({error.strerror}). "
            "Give another `port` or `host`."
        ) from None
    # Connections inherit this. Without it, a response's body waits for the header's delayed ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
