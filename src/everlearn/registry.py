"""The registry of built-in and plugin components, by group and name. It does not import torch."""

import hashlib
import inspect
import linecache
import runpy
import sys
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib import import_module, metadata
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NamedTuple

from everlearn.errors import UserError, make_unknown_name_error

# The groups that `register` accepts, with the noun that error messages use for each.
_GROUP_NOUNS = {
    "methods": "method",
    "addons": "add-on",
    "backbones": "backbone",
    "selectors": "selector",
    "networks": "network",
    "heads": "head",
    "estimators": "estimator",
}
# Names in these groups appear only in saved models; no setting or option takes them.
STORAGE_GROUPS = ("networks", "heads", "estimators")


class RegistryEntry(NamedTuple):
    summary: str
    target: Any = None  # "module:Class", imported on use; or what a plugin registered
    source_hash: str = ""  # of a plugin's code, as it was when it registered


REGISTRY: dict[str, dict[str, RegistryEntry]] = {
    "methods": {
        "balanced": RegistryEntry(
            "Exemplars, distillation and a loss that offsets the class imbalance (default for run)",
            "everlearn.methods.balanced:Balanced",
        ),
        "frozen": RegistryEntry(
            "A pretrained backbone and a closed-form head: no photos kept (default for learn)",
            "everlearn.methods.frozen.method:Frozen",
        ),
        "analytic": RegistryEntry(
            "From scratch with no memory: one trained task, then a closed-form head",
            "everlearn.methods.analytic.method:Analytic",
        ),
        "adapted": RegistryEntry(
            "LoRA adapters for each task on a pretrained ViT, with closed-form heads and no memory",
            "everlearn.methods.adapted.method:Adapted",
        ),
        "finetune": RegistryEntry(
            "The new classes only, with no memory: the lower bound",
            "everlearn.methods.finetune:Finetune",
        ),
        "replay": RegistryEntry("Exemplars of the old classes", "everlearn.methods.replay:Replay"),
        "icarl": RegistryEntry("Exemplars and distillation", "everlearn.methods.icarl:ICaRL"),
        "lwf": RegistryEntry("Distillation, with no memory", "everlearn.methods.lwf:LwF"),
        "ancl": RegistryEntry(
            "lwf with a second teacher that learns only the new task", "everlearn.methods.ancl:ANCL"
        ),
        "ewc": RegistryEntry(
            "A penalty on moving weights, with no memory", "everlearn.methods.ewc:EWC"
        ),
        "er": RegistryEntry(
            "Half of every batch is exemplars", "everlearn.methods.er:ExperienceReplay"
        ),
        "lode": RegistryEntry(
            "er with separate losses within and between tasks", "everlearn.methods.lode:LODE"
        ),
        "gdumb": RegistryEntry("Trains anew on the memory alone", "everlearn.methods.gdumb:GDumb"),
        "bic": RegistryEntry(
            "Exemplars, distillation and a bias correction", "everlearn.methods.bic:BiC"
        ),
        "mkd": RegistryEntry("Exemplars and a moving-average teacher", "everlearn.methods.mkd:MKD"),
        "dakd": RegistryEntry(
            "Exemplars and distribution-aware distillation", "everlearn.methods.dakd:DAKD"
        ),
        "ssil": RegistryEntry("Exemplars and a separated softmax", "everlearn.methods.ssil:SSIL"),
        "derpp": RegistryEntry(
            "DER++: exemplars with their stored logits", "everlearn.methods.derpp:DERPlusPlus"
        ),
        "lucir": RegistryEntry(
            "Exemplars, a cosine head and feature distillation", "everlearn.methods.lucir:LUCIR"
        ),
        "podnet": RegistryEntry(
            "Exemplars and distillation of pooled feature maps", "everlearn.methods.podnet:PODNet"
        ),
        "der": RegistryEntry(
            "A new backbone for each task (not Dark Experience Replay)",
            "everlearn.methods.expansion.der:DER",
        ),
        "memo": RegistryEntry(
            "A new last stage for each task", "everlearn.methods.expansion.memo:MEMO"
        ),
        "foster": RegistryEntry(
            "A second backbone, compressed back into one",
            "everlearn.methods.expansion.foster:FOSTER",
        ),
        "tagfex": RegistryEntry(
            "der, guided by a contrastive backbone", "everlearn.methods.expansion.tagfex:TagFex"
        ),
        "simplecil": RegistryEntry(
            "The nearest class mean on a frozen ViT",
            "everlearn.methods.closed_form.simplecil:SimpleCIL",
        ),
        "ranpac": RegistryEntry(
            "First-task adapters on a ViT, then ridge regression on random features",
            "everlearn.methods.closed_form.ranpac:RanPAC",
        ),
        "fecam": RegistryEntry(
            "A covariance for each class on a frozen backbone",
            "everlearn.methods.closed_form.fecam:FeCAM",
        ),
        "acil": RegistryEntry(
            "Trains the first task, then ridge regression on random features",
            "everlearn.methods.closed_form.acil:ACIL",
        ),
        "fetril": RegistryEntry(
            "Trains the first task, then a linear SVM on translated features",
            "everlearn.methods.closed_form.fetril:FeTrIL",
        ),
        "l2p": RegistryEntry(
            "Prompt tokens from a shared pool, on a frozen ViT",
            "everlearn.methods.transformer.l2p:L2P",
        ),
        "dualprompt": RegistryEntry(
            "Shared and per-task attention prefixes, on a frozen ViT",
            "everlearn.methods.transformer.dualprompt:DualPrompt",
        ),
        "coda-prompt": RegistryEntry(
            "Attention prefixes mixed from per-task components, on a frozen ViT",
            "everlearn.methods.transformer.coda_prompt:CodaPrompt",
        ),
        "ease": RegistryEntry(
            "Adapters for each task on a frozen ViT, and one pass for each",
            "everlearn.methods.transformer.ease:EASE",
        ),
        "rsiat": RegistryEntry(
            "Shared adapters on a frozen ViT, and a head aligned on sampled features",
            "everlearn.methods.transformer.rsiat:RSIAT",
        ),
        "joint": RegistryEntry(
            "Keeps every image: the upper bound", "everlearn.methods.joint:Joint"
        ),
        "wa": RegistryEntry(
            "Exemplars, distillation and weight aligning", "everlearn.methods.wa:WeightAligning"
        ),
    },
    "addons": {
        "dlc": RegistryEntry(
            "Per-task LoRA plugins, a gate and a wide head", "everlearn.addons.dlc.addon:DLC"
        ),
        "drift": RegistryEntry(
            "Heads solved from class statistics that follow the features' drift",
            "everlearn.addons.drift:DriftCorrection",
        ),
        "exits": RegistryEntry(
            "Early exits, corrected for the bias toward new classes",
            "everlearn.addons.early_exit.addon:EarlyExits",
        ),
        "inter-intra": RegistryEntry(
            "Distillation of standardised logits", "everlearn.addons.inter_intra:InterIntra"
        ),
    },
    "recipes": {
        "fast": RegistryEntry("Our small network, Muon and a short schedule (default for run)"),
        "quick": RegistryEntry("fast with a short schedule; its default method is analytic"),
        "best": RegistryEntry("fast with a deeper network and a far longer schedule"),
        "locked": RegistryEntry(
            "The backbone learns only a large first task; DLC's plugins pay here"
        ),
        "pretrained": RegistryEntry(
            "A pretrained ConvNeXt, tuned briefly with AdamW (default for learn)"
        ),
        "paper": RegistryEntry("ResNet-32 under each method's published SGD schedule"),
    },
    "backbones": {
        "ours": RegistryEntry("The small network of the fast recipe"),
        "ours-deep": RegistryEntry("The network of the best recipe, with twice the parameters"),
        "ours-wide": RegistryEntry(
            "As many parameters as ours-deep, but quicker and less accurate"
        ),
        "strided": RegistryEntry(
            "Like ours, but cheaper to run and less accurate; its exits come sooner"
        ),
        "mini": RegistryEntry("strided at a quarter of the width, for quick trials"),
        "resnet32": RegistryEntry("The CIFAR ResNet-32"),
        "resnet32-projected": RegistryEntry(
            "ResNet-32 with 1x1 projection shortcuts, as in the early-exit paper"
        ),
        "resnet18": RegistryEntry("ResNet-18 with a 3x3 stem, for 32 px"),
        "resnet18-64px": RegistryEntry("ResNet-18 with a 3x3 stem and a max-pool"),
        "resnet18-224px": RegistryEntry("ResNet-18 with a 7x7 stem and a max-pool"),
        "vgg19-32px": RegistryEntry("VGG19 with BatchNorm, for 32 px; it has 10 early exits"),
        "wrn16-2": RegistryEntry("WideResNet-16-2; it has 5 early exits"),
    },
    "data": {
        "digits": RegistryEntry("scikit-learn's handwritten digits; works offline"),
        "cifar100": RegistryEntry("CIFAR-100, downloaded once"),
        "tiny-imagenet": RegistryEntry("Tiny-ImageNet, downloaded once"),
    },
    "selectors": {
        "herding": RegistryEntry(
            "Exemplars whose mean feature approximates the class mean (default)",
            "everlearn.data.memory:compute_herding_order",
        ),
        "random": RegistryEntry(
            "Exemplars drawn uniformly at random", "everlearn.data.memory:compute_random_order"
        ),
    },
    "networks": {
        "net": RegistryEntry(
            "A backbone with one or more exits", "everlearn.nn.network:BackboneNetwork"
        ),
        "plugged": RegistryEntry(
            "Another network with per-task LoRA adapters", "everlearn.addons.dlc.network:DLCNetwork"
        ),
        "teacher-pair": RegistryEntry(
            "The old classes' logits from one network, and the new classes' from another",
            "everlearn.methods.ancl:TeacherPair",
        ),
        "l2p": RegistryEntry(
            "A ViT with a pool of prompts",
            "everlearn.methods.transformer.l2p:L2PNetwork",
        ),
        "dualprompt": RegistryEntry(
            "A ViT with shared and per-task prefixes",
            "everlearn.methods.transformer.dualprompt:DualPromptNetwork",
        ),
        "coda-prompt": RegistryEntry(
            "A ViT with components of prefixes",
            "everlearn.methods.transformer.coda_prompt:CodaPromptNetwork",
        ),
        "ease": RegistryEntry(
            "A ViT with a set of adapters for each task",
            "everlearn.methods.transformer.ease:EaseNetwork",
        ),
        "rsiat": RegistryEntry(
            "A ViT with one set of adapters and a projector",
            "everlearn.methods.transformer.rsiat:RsiatNetwork",
        ),
        "feature-sampler": RegistryEntry(
            "Another network's head, on features sampled from its Gaussians",
            "everlearn.methods.transformer.alignment:FeatureSampler",
        ),
        "corrected": RegistryEntry(
            "Another network with heads solved from class statistics",
            "everlearn.nn.corrected_network:CorrectedNetwork",
        ),
        "rotating": RegistryEntry(
            "Another network, trained on rotated images too",
            "everlearn.methods.analytic.network:RotatingNetwork",
        ),
        "adapted": RegistryEntry(
            "A ViT with a branch of LoRA adapters for each task",
            "everlearn.methods.adapted.network:AdaptedNetwork",
        ),
        "adapter-training": RegistryEntry(
            "Another network's ViT with one task's LoRA adapters",
            "everlearn.methods.adapted.training:AdapterTrainingNetwork",
        ),
        "expanded": RegistryEntry(
            "One branch for each task", "everlearn.methods.expansion.network:ExpandedNetwork"
        ),
        "guided": RegistryEntry(
            "One branch for each task, and a task-agnostic backbone",
            "everlearn.methods.expansion.tagfex_network:TagFexNetwork",
        ),
    },
    "heads": {
        "prototype": RegistryEntry(
            "Cosine similarity to the class means",
            "everlearn.methods.closed_form.simplecil:PrototypeHead",
        ),
        "random-ridge": RegistryEntry(
            "Ridge regression on random features", "everlearn.methods.closed_form.ridge:RidgeHead"
        ),
        "mahalanobis": RegistryEntry(
            "A Mahalanobis distance for each class",
            "everlearn.methods.closed_form.fecam:MahalanobisHead",
        ),
        "linear-svm": RegistryEntry(
            "A one-vs-rest linear SVM", "everlearn.methods.closed_form.fetril:SupportVectorHead"
        ),
        "cosine": RegistryEntry("Scaled cosine similarity", "everlearn.nn.cosine_heads:CosineHead"),
        "multi-proxy": RegistryEntry(
            "Cosine similarity to several proxies of each class",
            "everlearn.nn.cosine_heads:MultiProxyHead",
        ),
    },
    "estimators": {
        "statistics": RegistryEntry(
            "The feature statistics of simplecil, ranpac, fecam, acil and fetril",
            "everlearn.methods.closed_form.estimator:StatisticsEstimator",
        ),
        "gaussian": RegistryEntry(
            "Gaussian discriminant analysis with a shared covariance",
            "everlearn.methods.frozen.estimator:GaussianEstimator",
        ),
    },
}


_BUILT_IN_NAMES = {group: set(entries) for group, entries in REGISTRY.items()}


def register[Target](group: str, name: str) -> Callable[[Target], Target]:
    """Return a decorator that registers a class or a function under `name`.

    Args:
        group: What is registered:

            - "methods": a subclass of `Method`.
            - "addons": a subclass of `AddOn`.
            - "backbones": a function that returns or yields the backbone's blocks.
            - "selectors": a function `(features, count)` that returns the row indices of one
              class's exemplars, best first. The setting `exemplars` chooses it.
            - "networks": a subclass of `Network`.
            - "heads": a subclass of `Head`, or a module for `BackboneNetwork.set_neck`.
            - "estimators": a subclass of `Estimator`.
        name: Letters, digits, hyphens and underscores. Saved models store it.

    Raises:
        UserError: `group` is unknown, or `name` is invalid or built in.
    """
    if group not in _GROUP_NOUNS:
        raise make_unknown_name_error("group", group, _GROUP_NOUNS)
    if name in _BUILT_IN_NAMES[group] or not name.replace("-", "").replace("_", "").isalnum():
        raise UserError(
            f"{name!r} cannot name a plugin. Choose a new name, without dots or spaces."
        )

    namespace = sys._getframe(1).f_globals

    def add_entry(target: Target) -> Target:
        summary = (target.__doc__ or "A plugin").splitlines()[0]
        REGISTRY[group][name] = RegistryEntry(summary, target, _hash_source(namespace))
        return target

    return add_entry


def _hash_source(namespace: Mapping[str, Any]) -> str:
    """Hash the module whose globals are `namespace`, and the user's modules that it imports."""
    package = str(namespace.get("__name__")).partition(".")[0]
    sources: dict[str, str] = {}
    pending = [namespace]
    while pending:
        current = pending.pop()
        path = current.get("__file__")
        if not path or path in sources:
            continue
        linecache.checkcache(path)
        sources[path] = "".join(linecache.getlines(path))
        for value in list(current.values()):
            module = inspect.getmodule(value) if callable(value) else value
            if inspect.ismodule(module) and _is_plugin_module(module, package):
                pending.append(vars(module))
    return hashlib.sha256("\0".join(sorted(sources.values())).encode()).hexdigest()[:12]


def _is_plugin_module(module: ModuleType, package: str) -> bool:
    """Return whether `module` is in `package`, or is neither installed nor everlearn's."""
    root_package = module.__name__.partition(".")[0]
    if root_package == package:
        return True
    path = vars(module).get("__file__")
    if not path or root_package in (__package__, *sys.stdlib_module_names):
        return False
    return {"site-packages", "dist-packages"}.isdisjoint(Path(path).parts)


def is_plugin(group: str, name: str) -> bool:
    """Return whether `name` is registered in `group` and is not built in."""
    return bool(find_component(group, name)) and name not in _BUILT_IN_NAMES[group]


def get_source_hashes(
    method: str, addons: Iterable[str], backbone: str, selector: str = "herding"
) -> dict[str, str]:
    """Return the setting NAME.source_hash for each of these names that a plugin registered."""
    names_by_group = {
        "methods": [method],
        "addons": addons,
        "backbones": [backbone],
        "selectors": [selector],
    }
    hashes = {}
    for group, names in names_by_group.items():
        for name in names:
            if is_plugin(group, name):
                hashes[f"{name}.source_hash"] = REGISTRY[group][name].source_hash
    return hashes


def load_plugin(source: str) -> None:
    """Run the Python file `source`, or import that module, so that it registers its components."""
    try:
        if Path(source).is_file():
            runpy.run_path(source)
        else:
            import_module(source)
    except ModuleNotFoundError as error:
        raise UserError(
            f"The plugin {source} cannot be loaded ({error}). Check its path."
        ) from None


@cache
def load_installed_plugins() -> None:
    """Import every entry point in the group "everlearn.plugins", once."""
    for entry_point in metadata.entry_points(group="everlearn.plugins"):
        entry_point.load()


def find_component(group: str, name: str) -> Any:
    """Return the registered target of `name` without importing it, or None."""
    if name not in REGISTRY[group]:
        load_installed_plugins()
    entry = REGISTRY[group].get(name)
    return entry.target if entry else None


def require_component(group: str, name: str) -> Any:
    """As `find_component`, but raise `UserError` if `name` is not registered."""
    target = find_component(group, name)
    if target is None:
        error = make_unknown_name_error(_GROUP_NOUNS[group], name, REGISTRY[group])
        raise UserError(
            f"{error} If it is your own, import the module that registers it, or start with "
            "everlearn --plugin FILE.py."
        )
    return target


def load_component(group: str, name: str) -> Any:
    """Return the class or function that is registered as `name`, or raise `UserError`."""
    target = require_component(group, name)
    return resolve_name(target) if isinstance(target, str) else target


def find_registered_name(group: str, component_class: type) -> str | None:
    """Return the name of `component_class` in `group`, or None. A subclass needs its own name.

    Classes are compared by import path, so that no built-in is imported and instances stay
    savable when their plugin is loaded a second time.
    """
    matching_name = None
    for name, entry in REGISTRY[group].items():
        if entry.target is component_class:
            return name
        if _get_import_path(entry.target) == _get_import_path(component_class):
            matching_name = name
    return matching_name


def _get_import_path(target: Any) -> str:
    return target if isinstance(target, str) else f"{target.__module__}:{target.__qualname__}"
