"""What the command `serve` of both command lines does with its server."""

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from everlearn_runtime.serving.server import Server


def run_until_interrupted(server: Server, as_json: bool) -> None:
    """Print the address of `server`, also to stdout if `as_json`, and run it."""
    print(f"Serving at {server.url}. The API is described at {server.url}/docs.", file=sys.stderr)
    if as_json:
        print(json.dumps({"url": server.url, "version": server.version}), flush=True)
    with suppress(KeyboardInterrupt):
        server.run()
