"""Batched inference that takes a backbone's features from a `FeatureCache` where it can."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version

import numpy as np
import torch
from torch import Tensor

from everlearn.nn.backbones.base import Spec
from everlearn.nn.fusion import fuse_frozen_layers
from everlearn.nn.heads import ExitOutput, Head, MeanExit
from everlearn.nn.network import BackboneNetwork, Network
from everlearn.runtime.device import Device
from everlearn.storage.feature_cache import FeatureCache

CACHED_BATCH_SIZE = 256  # the images of one lookup


@cache
def _get_code_versions() -> list[str]:
    import timm  # importing it takes seconds

    return [version("everlearn"), timm.__version__, torch.__version__]


@dataclass(frozen=True)
class _Session:
    """A cache in use, with the digests of the extractors that it has seen, by their checksums."""

    cache: FeatureCache
    digests: dict[tuple[str, tuple[int, ...]], bytes] = field(default_factory=dict)

    def identify_extractor(self, network: BackboneNetwork, device: Device) -> bytes:
        """Return the digest of everything but the image that the features of `network` depend on.

        Hashing the weights takes up to a second, so it is repeated only if a checksum changes.
        """
        architecture = [network.backbone.spec, repr(network.backbone), network.size]
        exit_blocks = [spec.block for spec in network.exit_specs]
        arithmetic = [device.torch_device.type, str(device.dtype), _get_code_versions()]
        description = json.dumps([architecture, exit_blocks, arithmetic], sort_keys=True)
        backbone = network.backbone
        tensors = [network.mean, network.std, *backbone.parameters(), *backbone.buffers()]
        tensors = [tensor.detach().float() for tensor in tensors]
        checksums = [tensor.view(torch.int32).sum(dtype=torch.int32) for tensor in tensors]
        key = (description, tuple(torch.stack(checksums).tolist()))
        if key not in self.digests:
            digest = hashlib.sha256(description.encode())
            for tensor in tensors:
                digest.update(tensor.cpu().flatten().contiguous().numpy().data)
            self.digests[key] = digest.digest()
            self.cache.write_values(self.digests[key], {})  # this marks it as used
        return self.digests[key]


_session: ContextVar[_Session | None] = ContextVar("feature_cache", default=None)


@contextmanager
def use_feature_cache(cache: FeatureCache | None) -> Iterator[None]:
    """Let this thread's batched inference read and write `cache`, unless it is None."""
    token = _session.set(_Session(cache) if cache else None)
    try:
        yield
    finally:
        _session.reset(token)


def attach_feature_cache(network: Network, device: Device, batch_size: int) -> Network | None:
    """Return an equivalent of `network` that uses the current cache; None if it cannot use one.

    Only a timm backbone is identified by its spec and weights; other code can change unnoticed.

    Args:
        network: A network in eval mode.
        device: Where it is.
        batch_size: The number of images for one pass through its backbone.
    """
    session = _session.get()
    if session is None or type(network) is not BackboneNetwork:
        return None
    has_fixed_pooling = all(type(classifier) is MeanExit for classifier in network.early)
    if "timm" not in network.backbone.spec or network.neck is not None or not has_fixed_pooling:
        return None
    extractor = session.identify_extractor(network, device)
    return _CachedNetwork(network, session.cache, extractor, device, batch_size)


class _CachedNetwork(Network):
    """Its first segment returns the features of all exits of `network`, concatenated."""

    def __init__(
        self,
        network: BackboneNetwork,
        cache: FeatureCache,
        extractor: bytes,
        device: Device,
        batch_size: int,
    ) -> None:
        super().__init__()
        self._network = network
        self._cache = cache
        self._extractor = extractor
        self._dtype = device.dtype
        self._batch_size = batch_size

    @cached_property
    def _fused_network(self) -> BackboneNetwork:
        return fuse_frozen_layers(self._network, self._dtype)

    @property
    def exit_count(self) -> int:
        return self._network.exit_count

    def get_heads(self) -> list[Head]:
        return self._network.get_heads()

    def to_config(self, names: Mapping[Network, str]) -> Spec:
        return self._network.to_config(names)

    def forward_segment(self, exit_index: int, x: Tensor) -> Tensor:
        return x if exit_index else self._load_features(x)

    def forward_head(self, exit_index: int, x: Tensor) -> ExitOutput:
        heads = self.get_heads()
        features = x.split([head.in_features for head in heads], 1)[exit_index]
        return ExitOutput(features, heads[exit_index](features))

    def _load_features(self, pixels: Tensor) -> Tensor:
        digests = [hashlib.sha256(image).digest() for image in pixels.cpu().contiguous().numpy()]
        values = self._cache.read_values(self._extractor, digests)
        missing_rows = {digest: row for row, digest in enumerate(digests) if digest not in values}
        if missing_rows:
            batches = pixels[list(missing_rows.values())].split(self._batch_size)
            computed = torch.cat([self._compute_features(batch) for batch in batches]).cpu().numpy()
            added = dict(zip(missing_rows, map(np.ndarray.tobytes, computed), strict=True))
            self._cache.write_values(self._extractor, added)
            values |= added
        features = np.stack([np.frombuffer(values[digest], np.float32) for digest in digests])
        return torch.from_numpy(features).to(pixels.device)

    def _compute_features(self, pixels: Tensor) -> Tensor:
        outputs = self._fused_network.forward_all_exits(pixels)
        return torch.cat([output.features.float() for output in outputs], 1)
