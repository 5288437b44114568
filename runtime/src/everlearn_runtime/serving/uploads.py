"""Receiving and decoding an uploaded image, within the server's limits."""

import asyncio
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus

import numpy as np
from fastapi import HTTPException, Request
from starlette.datastructures import FormData, UploadFile
from starlette.requests import ClientDisconnect
from starlette.types import Message

from everlearn_runtime.decoding.decode import Preprocess, decode_image, read_upright_size
from everlearn_runtime.decoding.image_file import ImageTooLargeError, UnreadableImageError

UPLOAD_TIMEOUT_SECONDS = 60
_DISCARD_TIMEOUT_SECONDS = 5
_MAX_FIELD_BYTES = 2**16
_MAX_FIELD_COUNT = 16


class RequestBody:
    """The multipart body of `request`, which may have up to `max_megabytes`."""

    def __init__(self, request: Request, max_megabytes: float) -> None:
        self._request = request
        self._max_megabytes = max_megabytes
        self._byte_count = 0
        # With this header, the client sends nothing until the body is first read.
        self._is_arriving = request.headers.get("expect", "").lower() != "100-continue"

    @asynccontextmanager
    async def open_upload(self) -> AsyncIterator[UploadFile]:
        """Receive the field "file". Beyond its first megabyte, it is kept in a temporary file."""
        self._check_size(int(self._request.headers.get("content-length", 0)))
        form = await self._receive_form()
        try:
            upload = form.get("file")
            if not isinstance(upload, UploadFile):
                raise HTTPException(
                    HTTPStatus.BAD_REQUEST,
                    'The request has no file in the field "file". Send one image as '
                    "multipart/form-data, as curl -F file=@photo.jpg does.",
                )
            yield upload
        finally:
            await form.close()

    async def discard_remainder(self) -> None:
        """Drop what the client still sends, before an error response closes the connection.

        Otherwise the client may see a reset, not the response. On a persistent connection, uvicorn
        does this after responding.
        """
        is_closing = self._request.headers.get("connection", "").lower() == "close"
        if not is_closing and self._request.scope["http_version"] != "1.0":
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_DISCARD_TIMEOUT_SECONDS):
                while self._is_arriving:
                    await self._receive_message()

    async def _receive_form(self) -> FormData:
        request = Request(self._request.scope, self._receive_limited_message)
        try:
            async with asyncio.timeout(UPLOAD_TIMEOUT_SECONDS):
                return await request.form(
                    max_files=1, max_fields=_MAX_FIELD_COUNT, max_part_size=_MAX_FIELD_BYTES
                )
        except TimeoutError:
            self._is_arriving = False
            raise HTTPException(
                HTTPStatus.REQUEST_TIMEOUT,
                f"The upload took over {UPLOAD_TIMEOUT_SECONDS} seconds. Send it again.",
                {"Connection": "close"},
            ) from None
        except ClientDisconnect:
            raise HTTPException(HTTPStatus.BAD_REQUEST, "The upload is incomplete.") from None

    async def _receive_message(self) -> Message:
        message = await self._request.receive()
        self._is_arriving = message.get("more_body", False)
        return message

    async def _receive_limited_message(self) -> Message:
        message = await self._receive_message()
        self._byte_count += len(message.get("body", b""))
        self._check_size(self._byte_count)
        return message

    def _check_size(self, byte_count: int) -> None:
        if byte_count > self._max_megabytes * 1e6:
            raise HTTPException(
                HTTPStatus.CONTENT_TOO_LARGE,
                f"The upload is over the limit of {self._max_megabytes:g} MB. Send a smaller file.",
            )


def decode_upload(upload: UploadFile, preprocess: Preprocess, max_megapixels: float) -> np.ndarray:
    """Return the input pixels of `upload`, unless its header declares over `max_megapixels`."""
    try:
        if math.prod(read_upright_size(upload.file)) > max_megapixels * 1e6:
            raise ImageTooLargeError(max_megapixels * 1e6)
        return decode_image(upload.file, preprocess)
    except ImageTooLargeError as error:
        raise HTTPException(
            HTTPStatus.CONTENT_TOO_LARGE, f"The file is refused: {error}."
        ) from None
    except UnreadableImageError as error:
        raise HTTPException(HTTPStatus.BAD_REQUEST, f"The file cannot be read: {error}.") from None
