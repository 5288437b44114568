"""`serve`, over real connections to a free loopback port."""

import http.client
import json
import socket
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import numpy as np
import pytest
from helpers import load_photo_model, write_photos
from image_files import encode_image
from onnx_files import CLASSES, make_color_pixels, write_onnx_file
from PIL import Image

import everlearn
from everlearn_runtime import Classifier, ServerOptions, UserError, create_server
from everlearn_runtime.decoding.decode import Preprocess
from everlearn_runtime.prediction import ImageModel, ImageOutput
from everlearn_runtime.serving import reloading, uploads
from everlearn_runtime.serving.server import Server

PHOTOS = {name: encode_image(Image.fromarray(make_color_pixels(name)), "PNG") for name in CLASSES}
MULTIPART = {"Content-Type": "multipart/form-data; boundary=boundary"}


@contextmanager
def run_server(server):
    thread = threading.Thread(target=server.run)
    thread.start()
    try:
        yield server.url
    finally:
        server.stop()
        thread.join()


def encode_form(*contents, field="file"):
    header = f'--boundary\r\nContent-Disposition: form-data; name="{field}"; filename="é.png"'
    parts = [header.encode() + b"\r\n\r\n" + content + b"\r\n" for content in contents]
    return b"".join(parts) + b"--boundary--\r\n"


def send_request(url, body=None, headers=MULTIPART):
    """Return the status and the JSON. urllib sends the whole body before it reads the response."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        response = opener.open(urllib.request.Request(url, body, headers), timeout=30)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response)


def post_photo(url, content=PHOTOS["red"]):
    return send_request(f"{url}/predict", encode_form(content))


def start_upload(url, headers):
    """Return a connection that has sent `headers` and no body."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=30)
    connection.request("POST", "/predict", headers=MULTIPART | headers)
    return closing(connection)


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return write_onnx_file(tmp_path_factory.mktemp("server") / "colors.onnx")


@pytest.fixture(scope="module")
def url(file):
    options = ServerOptions(port=0, max_upload_mb=2, max_megapixels=1, max_requests=2)
    with run_server(create_server(file, options, compute=0.5, threads=1)) as url:
        yield url


def test_a_request_gets_the_result_of_predict(file, url):
    assert url.startswith("http://127.0.0.1:")
    (expected,) = Classifier(file).predict(PHOTOS["blue"], top=2, compute=0.5)
    response = send_request(f"{url}/predict?top=2", encode_form(PHOTOS["blue"]))
    assert response == (200, expected | {"path": "é.png"})
    health = {"status": "ok", "version": 1, "classes": CLASSES, "reload_error": None}
    assert send_request(f"{url}/health") == (200, health)


def test_openapi_describes_the_upload_the_result_and_the_errors(url):
    _, document = send_request(f"{url}/openapi.json")
    operation = document["paths"]["/predict"]["post"]
    form = operation["requestBody"]["content"]["multipart/form-data"]["schema"]
    assert form["required"] == ["file"]
    assert operation["responses"].keys() == {"200", "400", "408", "413", "503", "default"}
    assert document["components"]["schemas"]["PhotoPrediction"]["required"] == [*post_photo(url)[1]]


BAD_REQUESTS = {
    "it is empty": ("", encode_form(b""), MULTIPART),
    "PDF": ("", encode_form(b"%PDF-1.7"), MULTIPART),
    "damaged": ("", encode_form(PHOTOS["red"][:60]), MULTIPART),
    'field "file"': ("", encode_form(PHOTOS["red"], field="image"), MULTIPART),
    "multipart/form-data": ("", PHOTOS["red"], {"Content-Type": "image/png"}),
    "Too many files": ("", encode_form(*PHOTOS.values()), MULTIPART),
    "multipart": ("", b"not a form", MULTIPART),
    "`top`": ("?top=0", encode_form(PHOTOS["red"]), MULTIPART),
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_gets_400_with_the_cause(url, cause):
    query, body, headers = BAD_REQUESTS[cause]
    status, error = send_request(f"{url}/predict{query}", body, headers)
    assert status == 400
    assert cause in error["detail"]


def test_an_oversized_upload_gets_413_before_it_is_decoded(url, monkeypatch):
    assert post_photo(url, PHOTOS["red"] + bytes(1_900_000))[0] == 200
    monkeypatch.setattr(uploads, "decode_image", None)
    large_form = encode_form(PHOTOS["red"] + bytes(8_000_000))
    for body in (large_form, iter([large_form])):  # the second has no Content-Length
        status, error = send_request(f"{url}/predict", body)
        assert (status, "2 MB" in error["detail"]) == (413, True)
    with start_upload(url, {"Content-Length": str(10**12)}) as connection:
        assert connection.getresponse().status == 413
    with start_upload(url, {"Content-Length": str(len(large_form))}) as connection:
        connection.send(large_form)
        assert connection.getresponse().status == 413
    status, error = post_photo(url, encode_image(Image.new("1", (1001, 1000)), "PNG"))
    assert (status, "1 megapixels" in error["detail"]) == (413, True)


def test_overload_gets_503_until_a_request_ends(url):
    stalled = {"Content-Length": "1000"}
    with start_upload(url, stalled), start_upload(url, stalled):
        wait_until(lambda: post_photo(url)[0] == 503)
        assert send_request(f"{url}/health")[0] == 200
    wait_until(lambda: post_photo(url)[0] == 200)


def test_a_stalled_upload_gets_408(url, monkeypatch):
    monkeypatch.setattr(uploads, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    with start_upload(url, {"Content-Length": "1000"}) as connection:
        assert connection.getresponse().status == 408


def test_concurrent_requests_share_a_batch_and_survive_a_failed_one(file):
    batch_sizes = []
    is_failing = threading.Event()

    def run_batch(pixels):
        if is_failing.is_set():
            raise MemoryError
        batch_sizes.append(len(pixels))
        time.sleep(0.1)
        return [ImageOutput(image[0, 0] / 255, False, None, 1) for image in pixels]

    model = ImageModel(CLASSES, Preprocess((4, 4)), 1, run_batch)
    names = CLASSES * 4
    with run_server(Server(file, lambda: model, ServerOptions(port=0))) as url:
        is_failing.set()
        assert post_photo(url)[0] == 500
        is_failing.clear()
        with ThreadPoolExecutor(len(names)) as pool:
            responses = list(pool.map(lambda name: post_photo(url, PHOTOS[name]), names))
    assert [result["label"] for _, result in responses] == names
    assert max(batch_sizes) > 1


def test_a_replaced_file_is_served_at_once_with_no_failed_request(tmp_path):
    file = write_onnx_file(tmp_path / "model.onnx")
    is_finished = threading.Event()

    def request_until_finished(name):
        outcomes = set()
        while not is_finished.is_set():
            status, result = post_photo(url, PHOTOS[name])
            outcomes.add((status, result.get("label")))
        return outcomes

    server = create_server(file, ServerOptions(port=0), threads=1)
    with run_server(server) as url, ThreadPoolExecutor(3) as pool:
        clients = {name: pool.submit(request_until_finished, name) for name in CLASSES}
        try:
            for version in (2, 3, 1, 4):  # each has another input size
                write_onnx_file(tmp_path / "next.onnx", version, side=8 * version).replace(file)
                assert post_photo(url)[1]["version"] == version
        finally:
            is_finished.set()
    for name, client in clients.items():
        assert client.result() == {(200, name)}


def test_a_damaged_or_missing_file_leaves_the_loaded_model_in_service(tmp_path, caplog):
    file = write_onnx_file(tmp_path / "model.onnx")
    with run_server(create_server(file, ServerOptions(port=0), threads=1)) as url:
        file.write_bytes(file.read_bytes()[:300])
        assert post_photo(url)[1]["version"] == 1
        assert "cannot load" in send_request(f"{url}/health")[1]["reload_error"]
        file.unlink()
        assert post_photo(url)[1]["version"] == 1
        write_onnx_file(file, version=2)
        _, health = send_request(f"{url}/health")
    assert (health["version"], health["reload_error"]) == (2, None)
    assert caplog.text.count("Still serving version 1") == 2


def test_requests_beyond_the_waiting_limit_get_the_previous_model_during_a_reload(tmp_path):
    file = tmp_path / "version"
    file.write_text("1")
    is_loading = threading.Event()
    may_finish = threading.Event()

    def load_model():
        version = int(file.read_text())
        if version > 1:
            is_loading.set()
            may_finish.wait(30)
        output = ImageOutput(np.ones(1), False, None, 1)
        return ImageModel(["a"], Preprocess((4, 4)), version, lambda pixels: [output] * len(pixels))

    server = Server(file, load_model, ServerOptions(port=0, max_requests=4))
    with run_server(server) as url, ThreadPoolExecutor(1) as pool:
        file.write_text("22")
        waiting_request = pool.submit(post_photo, url)
        is_loading.wait(30)
        assert post_photo(url)[1]["version"] == 1
        may_finish.set()
        assert waiting_request.result()[1]["version"] == 22


def test_a_model_directory_is_followed_through_an_update_and_a_rollback(
    model, tmp_path, monkeypatch
):
    monkeypatch.setattr(reloading, "RETRY_SECONDS", 0)
    photos = write_photos(tmp_path / "photos", "d")
    content = (photos / "d" / "d0-0.png").read_bytes()
    server = load_photo_model(model).create_server(ServerOptions(port=0))
    with run_server(server) as url:
        _, first_result = post_photo(url, content)
        assert [first_result | {"path": "<image 0>"}] == load_photo_model(model).predict(content)
        load_photo_model(model).learn(photos, max_drop=100)
        _, result = post_photo(url, content)
        assert (result["version"], result["label"]) == (2, "d")
        everlearn.rollback(model)
        assert post_photo(url, content) == (200, first_result)

        # A copy in progress may bring model.json before the files that it names.
        everlearn.rollback(model, to=2)
        (model / "files").rename(tmp_path / "files")
        assert post_photo(url, content) == (200, first_result)
        (tmp_path / "files").rename(model / "files")
        wait_until(lambda: post_photo(url, content)[1]["version"] == 2)


def test_the_command_serves_a_directory_or_a_file(run_cli, model, file, monkeypatch):
    monkeypatch.setattr(Server, "run", lambda server: server._socket.close())
    for path in (model, file):
        status, output, _ = run_cli("serve", path, "--port", "0", "--json")
        assert (status, json.loads(output)["version"]) == (0, 1)
        assert json.loads(output)["url"].startswith("http://127.0.0.1:")


def test_the_command_refuses_what_it_cannot_serve(run_cli, model, file, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        refusals = {
            "another --port": [file, "--port", listener.getsockname()[1]],
            "holds no model": [tmp_path / "missing"],
            "no early exits": [model, "--compute", "0.5", "--port", "0"],
            "to everlearn export": [file, "--max-disagreement", "2"],
            "Give one of them": [
                model,
                "--compute",
                "0.5",
                "--max-disagreement",
                "2",
                "--port",
                "0",
            ],
            "Omit --device": [file, "--precision", "bfloat16"],
            "--max-requests is 0": [file, "--max-requests", "0"],
            "--host is empty": [file, "--host", ""],
        }
        for message, arguments in refusals.items():
            status, _, error = run_cli("serve", *arguments)
            assert (status, message in error) == (2, True), error


def test_a_missing_extra_is_named(file, monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"everlearn-runtime\[serve\]"):
        create_server(file)
