"""everlearn's speed, as ratios within this one run. Run nothing beside it.

python benchmarks/speed.py DATA [PART...] --pycil CHECKOUT --avalanche PYTHON
"""

import argparse
import itertools
import sys
import tempfile
import warnings
from functools import cached_property, partial
from pathlib import Path

import convolutions
import parity
import peers
import serving
import width

import everlearn
from everlearn.runtime.device import Device

TIMING_PARTS = {
    "peers": peers.benchmark_peers,
    "quick": partial(peers.benchmark_recipe, "quick", 3),
    "default": partial(peers.benchmark_recipe, "fast", 1),
    "exits": serving.benchmark_exits,
    "dlc": serving.benchmark_dlc,
    "autoaugment": serving.benchmark_autoaugment,
    "winograd": convolutions.benchmark_winograd,
    "methods": width.benchmark_methods,
    "shapes": width.benchmark_shapes,
    "flat": width.benchmark_task_scaling,
    "commands": width.benchmark_commands,
}
PARTS = {
    **TIMING_PARTS,
    "large-commands": width.benchmark_large_commands,
    "parity": parity.compare_accuracy,
    "lockstep": parity.compare_logits,
}


class BenchmarkContext:
    def __init__(self, options, scratch_directory):
        self.options = options
        self._scratch_directory = scratch_directory
        self._path_indices = itertools.count()
        self.hardware = {"device": options.device, "precision": options.precision}
        self.flags = [f"--{key}={value}" for key, value in self.hardware.items()]
        self.device = Device.resolve(options.device, options.precision)
        self.pycil_schedule = None  # in seconds, once `peers` has run

    @cached_property
    def dataset(self):
        return everlearn.load_data(self.options.data)

    def create_path(self):
        return self._scratch_directory / str(next(self._path_indices))

    def run(self, data, out=None, **options):
        return everlearn.run(data, out or self.create_path(), **self.hardware, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", help="CIFAR-100, as for everlearn run")
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; default: all timings")
    parser.add_argument("--pycil", type=Path, help="your checkout of LAMDA-CL/PyCIL")
    parser.add_argument("--avalanche", metavar="PYTHON", help="a Python that has avalanche-lib")
    parser.add_argument("--images", type=int, default=500, help="of each class, for peers")
    parser.add_argument("--method", action="append", help="for parity and lockstep")
    parser.add_argument("--out", type=Path, help="a new directory that keeps the runs")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    everlearn.configure_allocator()  # as the command line does
    options = parser.parse_intermixed_args()
    if unknown := {*options.parts} - {*PARTS}:
        parser.error(f"there is no part {unknown.pop()}; choose from {', '.join(PARTS)}")
    if options.pycil and not (options.pycil / "models" / "wa.py").is_file():
        parser.error(f"{options.pycil} is not a checkout of PyCIL: it has no models/wa.py")
    sys.stdout.reconfigure(line_buffering=True)
    with (
        tempfile.TemporaryDirectory() as scratch_directory,
        warnings.catch_warnings(action="ignore"),
    ):
        if options.out:
            options.out.mkdir(parents=True)
        context = BenchmarkContext(options, options.out or Path(scratch_directory))
        print(context.device.describe_environment())
        for name in options.parts or TIMING_PARTS:
            print(f"\n# {name}")
            PARTS[name](context)


if __name__ == "__main__":
    main()
