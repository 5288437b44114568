"""The runtime's cold start and agreement with `everlearn predict`, and `serve` under load.

    python benchmarks/deployment.py cold-start MODEL FILE.onnx PHOTOS
    python benchmarks/deployment.py agreement MODEL FILE.onnx PHOTOS [--compute 0.7]
    python benchmarks/deployment.py serve FILE.onnx PHOTOS
    python benchmarks/deployment.py serve MODEL PHOTOS

FILE.onnx is an export of MODEL. `serve` works on a copy, and reads memory from Linux's /proc.
"""

import argparse
import http.client
import itertools
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import onnx
from timing import measure_median_seconds, time_call

import everlearn
from everlearn_runtime import Classifier
from everlearn_runtime.files import find_image_files

BOUNDARY = "7f3a9c0e5b1d4e68"
FORM_HEADER = f'--{BOUNDARY}\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\n'


def sample_photos(directory, count):
    """Return up to `count` evenly spaced photos under `directory`."""
    photos, _ = find_image_files(directory)
    return photos[:: max(1, len(photos) // count)][:count]


def measure_cold_start(arguments):
    """Time a new process that classifies one photo. The files are in the page cache."""
    (photo,) = sample_photos(arguments.photos, 1)
    models = {"everlearn": arguments.model, "everlearn_runtime": arguments.file}
    commands = {
        package: partial(
            subprocess.run,
            [sys.executable, "-m", package, "predict", model, photo],
            check=True,
            capture_output=True,
        )
        for package, model in models.items()
    }
    seconds = measure_median_seconds(commands, arguments.rounds)
    for package, value in seconds.items():
        print(f"{package} predict: {value:.2f} s")
    print(f"ratio: 1/{seconds['everlearn'] / seconds['everlearn_runtime']:.1f}")


def measure_agreement(arguments):
    """Compare the runtime's results with those of torch in float32."""
    photos = sample_photos(arguments.photos, arguments.count)
    model = everlearn.PhotoModel(arguments.model, device="cpu", precision="float32")
    expected = model.predict(photos, compute=arguments.compute)
    actual = Classifier(arguments.file).predict(photos, compute=arguments.compute)
    pairs = list(zip(expected, actual, strict=True))
    for key in ("label", "unknown"):
        print(f"the same {key}: {sum(a[key] == b[key] for a, b in pairs)} of {len(pairs)}")
    difference = max(abs(a["confidence"] - b["confidence"]) for a, b in pairs)
    print(f"largest difference in confidence: {difference:.1e}")


def prepare_file(source, directory):
    """Return the served copy, and functions that predict, update it and roll it back."""
    served = Path(shutil.copy(source, directory / "served.onnx"))
    previous = Path(shutil.copy(source, directory / "previous.onnx"))
    update = directory / "update.onnx"
    model = onnx.load(source)
    (entry,) = [entry for entry in model.metadata_props if entry.key == "version"]
    entry.value = str(int(entry.value) + 1)
    onnx.save(model, update)
    changes = [partial(path.replace, served) for path in (update, previous)]
    return served, Classifier(served).predict, changes


def prepare_directory(source, directory):
    """As `prepare_file`. The update renames a class, because training would take the cores."""
    everlearn.configure_allocator()
    served = Path(shutil.copytree(source, directory / "served"))
    model = everlearn.PhotoModel(served)
    rename_class = partial(model.rename, model.classes[0], "renamed class")
    return served, model.predict, [rename_class, partial(everlearn.rollback, served)]


def run_client(url, bodies, deadline):
    """Post `bodies` in a loop. Return each request's status, version and seconds."""
    headers = {"Content-Type": f"multipart/form-data; boundary={BOUNDARY}"}
    records = []
    with closing(http.client.HTTPConnection(urlsplit(url).netloc, timeout=60)) as connection:
        for body in itertools.cycle(bodies):
            start_time = time.perf_counter()
            if start_time > deadline:
                break
            connection.request("POST", "/predict", body, headers)
            response = connection.getresponse()
            version = json.load(response).get("version")
            records.append((response.status, version, time.perf_counter() - start_time))
    return records


def read_resident_megabytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmRSS:")[2].split()[0]) * 1024 / 1e6


def apply_load(process, contents, changes, arguments):
    """Run the clients, with `changes` after one and two thirds of the time. Return the rate."""
    url = json.loads(process.stdout.readline())["url"]
    footer = f"\r\n--{BOUNDARY}--\r\n".encode()
    bodies = [FORM_HEADER.encode() + content + footer for content in contents]
    start_time = time.perf_counter()
    deadline = start_time + arguments.seconds
    megabytes = []
    with ThreadPoolExecutor(arguments.clients) as pool:
        clients = [
            pool.submit(run_client, url, bodies[index :: arguments.clients], deadline)
            for index in range(arguments.clients)
        ]
        for step in range(1, 13):
            time.sleep(max(0, start_time + step * arguments.seconds / 12 - time.perf_counter()))
            megabytes.append(round(read_resident_megabytes(process)))
            if step in (4, 8):
                changes.pop(0)()
    elapsed_seconds = time.perf_counter() - start_time
    records = [record for client in clients for record in client.result()]
    statuses, versions, latencies = zip(*records, strict=True)
    print(f"statuses: {dict(Counter(statuses))}; versions: {dict(Counter(versions))}")
    print(f"latency: median {statistics.median(latencies):.2f} s, largest {max(latencies):.2f} s")
    print(f"resident MB, every {arguments.seconds / 12:g} s: {megabytes}")
    return statuses.count(200) / elapsed_seconds


def measure_server(arguments):
    """Compare the server's rate with that of `predict` on a list, before and after the load."""
    contents = [path.read_bytes() for path in sample_photos(arguments.photos, arguments.count)]
    is_file = arguments.model.is_file()
    prepare = prepare_file if is_file else prepare_directory
    with tempfile.TemporaryDirectory() as directory:
        served, predict, changes = prepare(arguments.model, Path(directory))

        def measure_batch_rate():
            predict(contents[:8])
            return len(contents) / time_call(predict, contents)[0]

        batch_rates = [measure_batch_rate()]
        package = "everlearn_runtime" if is_file else "everlearn"
        command = [sys.executable, "-m", package, "serve", served, "--port", "0", "--json"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                rate = apply_load(process, contents, changes, arguments)
            finally:
                process.terminate()
        batch_rates.append(measure_batch_rate())
    print(f"predict: {batch_rates[0]:.1f} images/s before, and {batch_rates[1]:.1f} after")
    print(f"serve: {rate:.1f} images/s, {rate / statistics.fmean(batch_rates):.0%} of that")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(required=True)

    def add_command(name, function, paths, **defaults):
        command = commands.add_parser(name)
        command.set_defaults(measure=function)
        for path in paths:
            command.add_argument(path, type=Path)
        for option, default in defaults.items():
            command.add_argument(f"--{option}", type=int, default=default)
        return command

    add_command("cold-start", measure_cold_start, ["model", "file", "photos"], rounds=5)
    agreement = add_command("agreement", measure_agreement, ["model", "file", "photos"], count=400)
    agreement.add_argument("--compute", type=float)
    add_command("serve", measure_server, ["model", "photos"], count=192, clients=16, seconds=60)
    arguments = parser.parse_args()
    arguments.measure(arguments)


if __name__ == "__main__":
    main()
