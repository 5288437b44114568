"""Runs jobs through a PyCIL checkout's own classes, as its trainer does. peers.py calls this."""

import importlib
import json
import multiprocessing
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch


def create_loader(workers, *arguments, **options):
    return torch.utils.data.DataLoader(*arguments, **options | {"num_workers": workers})


def record_duration(function, seconds):
    def call(*arguments):
        start_time = time.perf_counter()
        function(*arguments)
        seconds.append(time.perf_counter() - start_time)

    return call


def remove_randomness(weights):
    """No augmentation, heads that start at zero, and the given first weights."""
    from convs import linears
    from utils import data, inc_net

    def backbone(*_, make=inc_net.resnet32):
        net = make()
        net.load_state_dict(dict(zip(net.state_dict(), weights, strict=False)), strict=False)
        return net

    inc_net.get_convnet = backbone
    data.iCIFAR100.train_trsf = data.iCIFAR100.test_trsf
    linears.SimpleLinear.reset_parameters = lambda head: [p.data.zero_() for p in head.parameters()]


def run_job(job):
    from utils import data, data_manager, factory

    # PyCIL keeps its schedule, its worker count and its data source in module globals.
    method, base = (importlib.import_module(f"models.{name}") for name in (job["method"], "base"))
    method.init_epoch = method.epochs = job["epochs"]
    method.init_milestones = method.milestones = job["milestones"]
    method.DataLoader = partial(create_loader, job["workers"])
    base.DataLoader = partial(create_loader, job["herding_workers"])
    arrays = dict(np.load(job["arrays"]))
    data.iCIFAR100.download_data = lambda source: vars(source).update(arrays)
    data.iCIFAR100.class_order = np.unique(arrays["train_targets"]).tolist()

    if "weights" in job:
        remove_randomness(torch.load(job["weights"]))
    torch.manual_seed(job["seed"])
    result = {"accuracy": [], "training": [], "herding": []}
    start_time = time.perf_counter()
    tasks = data_manager.DataManager("cifar100", False, 0, job["classes"], job["classes"])
    options = {"convnet_type": "resnet32", "memory_size": job["memory"]}
    model = factory.get_model(job["method"], options | {"device": [torch.device(job["device"])]})
    model._train = record_duration(model._train, result["training"])
    model.build_rehearsal_memory = record_duration(model.build_rehearsal_memory, result["herding"])
    for _ in range(tasks.nb_tasks):
        model.incremental_train(tasks)
        result["accuracy"].append(float(model.eval_task()[0]["top1"]))
        model.after_task()
    result["seconds"] = time.perf_counter() - start_time
    with torch.no_grad():
        images = next(iter(model.test_loader))[1].to(job["device"])
        return result | {"logits": model._network(images)["logits"].tolist()}


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # the default of the Python that PyCIL targets
    jobs = Path(sys.argv[1])
    checkout = sys.argv[2]
    sys.path.insert(0, checkout)
    jobs.write_text(json.dumps([run_job(job) for job in json.loads(jobs.read_text())]))
