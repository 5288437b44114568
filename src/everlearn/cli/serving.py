"""The command `serve`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import everlearn
import everlearn_runtime
from everlearn.cli.options import AsJson, Device, Precision
from everlearn.cli.photos import Compute, MaxDisagreement
from everlearn.errors import UserError
from everlearn_runtime.serving.console import run_until_interrupted
from everlearn_runtime.serving.options import OPTION_DESCRIPTIONS, ServerOptions, check_serve_extra

Host = Annotated[str, Option(metavar="ADDRESS", help=OPTION_DESCRIPTIONS["host"])]
Port = Annotated[int, Option(metavar="N", help=OPTION_DESCRIPTIONS["port"])]
MaxUpload = Annotated[float, Option(metavar="MB", help=OPTION_DESCRIPTIONS["max_upload_mb"])]
MaxMegapixels = Annotated[float, Option(metavar="MP", help=OPTION_DESCRIPTIONS["max_megapixels"])]
MaxRequests = Annotated[int, Option(metavar="N", help=OPTION_DESCRIPTIONS["max_requests"])]


def serve(
    model: Annotated[Path, Argument(help="The model's directory, or an exported ONNX file.")],
    host: Host = ServerOptions.host,
    port: Port = ServerOptions.port,
    compute: Compute = None,
    max_disagreement: MaxDisagreement = None,
    max_upload_mb: MaxUpload = ServerOptions.max_upload_mb,
    max_megapixels: MaxMegapixels = ServerOptions.max_megapixels,
    max_requests: MaxRequests = ServerOptions.max_requests,
    device: Device = "auto",
    precision: Precision = "auto",
    as_json: AsJson = False,
) -> None:
    """Classify photos over HTTP, following the model's updates and rollbacks."""
    from everlearn.cli import preflight

    check_serve_extra()  # before torch is imported
    options = ServerOptions(host, port, max_upload_mb, max_megapixels, max_requests)
    if not model.expanduser().is_file():
        preflight.check_model(model, precision)
        photo_model = everlearn.PhotoModel(model, device=device, precision=precision)
        server = photo_model.create_server(
            options, compute=compute, max_disagreement=max_disagreement
        )
    elif max_disagreement is not None:
        raise UserError(
            "An ONNX file has no images from which to bound the disagreement. "
            "Give --max-disagreement to everlearn export, or serve the model's directory."
        )
    elif device in ("auto", "cpu") and precision == "auto":
        server = everlearn_runtime.create_server(model, options, compute=compute)
    else:
        raise UserError(
            "An ONNX file runs on the CPU, in the precision of its export. "
            "Omit --device and --precision, or give the model's directory."
        )
    run_until_interrupted(server, as_json)
