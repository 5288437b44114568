"""The command `everlearn-runtime`. It uses argparse, because it may depend on no other package."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Sequence
from typing import get_type_hints

import everlearn_runtime
from everlearn_runtime.errors import UserError
from everlearn_runtime.results import PhotoPrediction
from everlearn_runtime.serving.console import run_until_interrupted
from everlearn_runtime.serving.options import OPTION_DESCRIPTIONS, ServerOptions
from everlearn_runtime.text import escape_control_characters

# A library message names a parameter as `name`. These have an option of that name.
_PARAMETER_PATTERN = re.compile(
    f"`({'|'.join(['compute', 'threads', 'top', *OPTION_DESCRIPTIONS])})`"
)


def _format_option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _print_status(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr)


def create_parser() -> argparse.ArgumentParser:
    """Return the parser. The attribute `run_command` of its result takes that result."""
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("file", metavar="FILE.onnx", help="A file that everlearn export wrote.")
    shared.add_argument(
        "--compute",
        type=float,
        metavar="FRACTION",
        help="With exits: the fraction of multiply-adds to use, as 0.7. Default: as exported.",
    )
    shared.add_argument(
        "--threads",
        type=int,
        metavar="N",
        help="The number of threads. Default: one for each core.",
    )
    shared.add_argument("--json", action="store_true", help="Print the result as JSON.")

    parser = argparse.ArgumentParser("everlearn-runtime", description=everlearn_runtime.__doc__)
    parser.add_argument("--version", action="version", version=everlearn_runtime.__version__)
    commands = parser.add_subparsers(required=True)

    predict = commands.add_parser("predict", parents=[shared], help="Classify photos.")
    predict.set_defaults(run_command=_run_predict)
    predict.add_argument("paths", nargs="+", metavar="PATH", help="Photos, or directories of them.")
    predict.add_argument(
        "--top", type=int, default=3, metavar="K", help="The number of ranked classes. Default: 3."
    )

    serve = commands.add_parser("serve", parents=[shared], help="Classify photos over HTTP.")
    serve.set_defaults(run_command=_run_serve)
    for name, value_type in get_type_hints(ServerOptions).items():
        serve.add_argument(
            _format_option(name),
            type=value_type,
            default=getattr(ServerOptions, name),
            help=f"{OPTION_DESCRIPTIONS[name]} Default: %(default)s.",
        )
    return parser


def _run_predict(arguments: argparse.Namespace) -> None:
    classifier = everlearn_runtime.Classifier(arguments.file, threads=arguments.threads)
    results = classifier.predict(arguments.paths, top=arguments.top, compute=arguments.compute)
    for result in results:
        if "error" in result:
            _print_status(f"Skipped {result['path']}: {result['error']}")
        elif not arguments.json:
            print(_format_row(result))
    if arguments.json:
        print(json.dumps(results, allow_nan=False))


def _format_row(prediction: PhotoPrediction) -> str:
    cells = [
        prediction["path"],
        prediction["label"],
        f"{prediction['confidence']:.2f}",
        "unknown" if prediction["unknown"] else "",
        ", ".join(f"{entry['label']} {entry['confidence']:.2f}" for entry in prediction["top"][1:]),
    ]
    return "\t".join(map(escape_control_characters, cells))


def _run_serve(arguments: argparse.Namespace) -> None:
    options = ServerOptions(**{name: getattr(arguments, name) for name in OPTION_DESCRIPTIONS})
    server = everlearn_runtime.create_server(
        arguments.file, options, compute=arguments.compute, threads=arguments.threads
    )
    run_until_interrupted(server, arguments.json)


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line on `argv`, by default the process's. Invalid input exits with code 2."""
    arguments = create_parser().parse_args(argv)
    warnings.showwarning = lambda message, *_, **__: _print_status(f"Warning: {message}")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        arguments.run_command(arguments)
    except (UserError, OSError) as error:
        message = _PARAMETER_PATTERN.sub(lambda match: _format_option(match[1]), str(error))
        _print_status(f"Error: {message}")
        sys.exit(2)
