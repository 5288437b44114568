"""The HTTP endpoints."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from http import HTTPStatus
from typing import Annotated, Any, TypedDict

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException as StarletteHTTPException

from everlearn_runtime import __version__
from everlearn_runtime.results import PhotoPrediction
from everlearn_runtime.serving.batching import Batcher
from everlearn_runtime.serving.options import ServerOptions
from everlearn_runtime.serving.reloading import ModelReloader
from everlearn_runtime.serving.uploads import RequestBody, decode_upload


class Health(TypedDict):
    """The state of the server.

    Attributes:
        status: Always "ok": a server that responds can predict.
        version: The version of the model that is served.
        classes: Its class names.
        reload_error: Why the model on disk cannot be loaded, or None if it is the served one.
    """

    status: str
    version: int | None
    classes: list[str]
    reload_error: str | None


class ErrorBody(TypedDict):
    """The cause of an error, and its remedy."""

    detail: str


# The endpoint parses the form itself, after the limits are checked, so FastAPI cannot infer this.
_FORM_SCHEMA = {
    "type": "object",
    "required": ["file"],
    "properties": {"file": {"type": "string", "format": "binary", "description": "One image."}},
}
_REQUEST_BODY = {"required": True, "content": {"multipart/form-data": {"schema": _FORM_SCHEMA}}}
_ERROR_DESCRIPTIONS: dict[int | str, str] = {
    400: "The request is malformed, or the file is not a readable image.",
    408: "The upload was too slow.",
    413: "The upload has too many bytes, or the image too many pixels.",
    503: "Too many requests are in progress. Retry later.",
    "default": "Another error.",  # this also omits FastAPI's 422, which is never sent
}


class _AsciiJsonResponse(JSONResponse):
    def render(self, content: Any) -> bytes:
        """Escape non-ASCII text, because a name with undecodable bytes has no UTF-8 encoding."""
        return json.dumps(content, allow_nan=False).encode()


class _Endpoints:
    def __init__(self, reloader: ModelReloader, options: ServerOptions, thread_count: int) -> None:
        self._reloader = reloader
        self._options = options
        self._batcher = Batcher()
        self._decoder_pool = ThreadPoolExecutor(thread_count, "everlearn-decode")
        self._request_count = 0

    async def get_health(self) -> JSONResponse:
        """Return the version and the classes of the model that is served."""
        model = await self._reloader.get_model()
        health = Health(
            status="ok",
            version=model.version,
            classes=list(model.classes),
            reload_error=self._reloader.error,
        )
        return _AsciiJsonResponse(health)

    async def predict_image(
        self,
        request: Request,
        top: Annotated[int, Query(ge=1, description="The number of ranked classes.")] = 3,
    ) -> JSONResponse:
        """Classify one image. The result has the keys of `predict --json`."""
        body = RequestBody(request, self._options.max_upload_mb)
        try:
            return _AsciiJsonResponse(await self._predict_within_capacity(body, top))
        except StarletteHTTPException:
            await body.discard_remainder()
            raise

    async def _predict_within_capacity(self, body: RequestBody, top: int) -> PhotoPrediction:
        if self._request_count >= self._options.max_requests:
            raise HTTPException(
                HTTPStatus.SERVICE_UNAVAILABLE,
                f"The server is at its limit of {self._options.max_requests} requests in progress. "
                "Retry later.",
                {"Retry-After": "1"},
            )
        self._request_count += 1
        try:
            return await self._predict_upload(body, top)
        finally:
            self._request_count -= 1

    async def _predict_upload(self, body: RequestBody, top: int) -> PhotoPrediction:
        loop = asyncio.get_running_loop()
        max_megapixels = self._options.max_megapixels
        async with body.open_upload() as upload:
            model = await self._reloader.get_model()
            pixels = await loop.run_in_executor(
                self._decoder_pool, decode_upload, upload, model.preprocess, max_megapixels
            )
        output = await self._batcher.run_image(model, pixels)
        return model.make_prediction(upload.filename or "<image 0>", output, top)


async def _report_invalid_parameter(
    request: Request, error: RequestValidationError
) -> JSONResponse:
    causes = [f"`{item['loc'][-1]}` is invalid: {item['msg']}." for item in error.errors()]
    return _AsciiJsonResponse(ErrorBody(detail=" ".join(causes)), HTTPStatus.BAD_REQUEST)


async def _report_server_error(request: Request, error: Exception) -> JSONResponse:
    body = ErrorBody(
        detail=f"The prediction failed with {type(error).__name__}. See the server's log."
    )
    return _AsciiJsonResponse(body, HTTPStatus.INTERNAL_SERVER_ERROR)


def create_app(reloader: ModelReloader, options: ServerOptions, thread_count: int) -> FastAPI:
    """Return the application that serves the model of `reloader`.

    Args:
        reloader: Holds the model.
        options: The limits.
        thread_count: The number of decoding threads.
    """
    endpoints = _Endpoints(reloader, options, thread_count)
    app = FastAPI(
        title="everlearn",
        version=__version__,
        exception_handlers={
            RequestValidationError: _report_invalid_parameter,
            Exception: _report_server_error,
        },
    )
    app.add_api_route("/health", endpoints.get_health, response_model=Health)
    app.add_api_route(
        "/predict",
        endpoints.predict_image,
        methods=["POST"],
        response_model=PhotoPrediction,
        responses={
            status: {"model": ErrorBody, "description": description}
            for status, description in _ERROR_DESCRIPTIONS.items()
        },
        openapi_extra={"requestBody": _REQUEST_BODY},
    )
    return app
