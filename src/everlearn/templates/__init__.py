"""Self-contained HTML pages, in which every value is escaped."""

import base64
import hashlib
from importlib import resources
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from everlearn.text import escape_control_characters


def compute_script_hash(script: str) -> str:
    """Return the hash by which a page's security policy permits the included file `script`."""
    text = resources.files(__name__).joinpath(script).read_text("utf-8")
    # Jinja drops the final newline of a file that it includes.
    return base64.b64encode(hashlib.sha256(text.removesuffix("\n").encode()).digest()).decode()


def render_template(template: str, **values: Any) -> str:
    """Render the file `template` of this package with the variables `values`."""
    environment = Environment(
        loader=PackageLoader(__name__, ""),
        autoescape=True,
        finalize=escape_control_characters,
        undefined=StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template).render(values)
