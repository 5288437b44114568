"""A state as a JSON config and named tensors, and back. Nothing is pickled."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from everlearn.core import (
    Calibration,
    Estimator,
    LabelMap,
    ServingState,
    State,
    TensorReader,
    View,
)
from everlearn.data.images import Images
from everlearn.nn.network import BackboneNetwork, Network
from everlearn.nn.routing import ExitPolicy, Fallback
from everlearn.nn.wrapper import serialize_tensors
from everlearn.serialization import schema
from everlearn.serialization.components import get_stored_name, load_stored_class
from everlearn.serialization.images import describe_resize, read_images, serialize_images
from everlearn.serialization.networks import (
    build_networks,
    collect_weights,
    describe_networks,
    load_weights,
)
from everlearn.serialization.schema import PolicyConfig, StateConfig, ViewConfig, parse_config
from everlearn.serialization.seen_images import read_seen_images, serialize_seen_images
from everlearn.storage.output_labels import FormerName, LabelOutput

_IMAGE_GROUPS = (schema.MEMORY_GROUP, schema.HELD_OUT_GROUP)


def serialize_state(state: State) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the JSON config of `state`, and its tensors, which are not copied."""
    tensors, non_persistent_buffers = collect_weights(state.networks)
    tensors |= serialize_seen_images(state.seen)
    tensors |= _add_prefix(schema.STATS_GROUP, state.stats)
    tensors |= _serialize_serving(state.serving)
    image_sets = {schema.MEMORY_GROUP: state.memory, schema.HELD_OUT_GROUP: state.held_out}
    for group, images in image_sets.items():
        tensors |= _add_prefix(group, serialize_images(images))
    image_hashes = {
        group: images.files
        for group, images in image_sets.items()
        if images.files is not None and len(images)
    }
    tensors |= _add_prefix(schema.IMAGE_HASHES_GROUP, image_hashes)
    estimator_name = None
    if state.estimator is not None:
        estimator_name = get_stored_name("estimators", state.estimator, "state.estimator")
        tensors |= _add_prefix(schema.ESTIMATOR_GROUP, state.estimator.to_tensors())

    label_map = state.label_map
    config = StateConfig(
        outputs=[(output.name, output.is_trained) for output in label_map.outputs],
        networks=describe_networks(state.networks),
        views={name: _describe_view(view) for name, view in state.serving.views.items()},
        mirrored=state.serving.mirrored,
        mirror_margins=state.serving.mirror_margins,
        resize=describe_resize(state.memory),
        stats_names=list(state.stats),
        has_estimator=estimator_name is not None,
        estimator_name=estimator_name,
        image_tensor_names={group: list(images.tensors) for group, images in image_sets.items()},
        non_persistent_buffers=non_persistent_buffers,
        former_names=list(label_map.former_names),
        retired_hashes=list(label_map.retired_hashes),
        salt=label_map.salt,
        has_file_records=schema.SEEN_VERSIONS in tensors,
        hashed_image_groups=list(image_hashes),
    )
    return config.model_dump(), tensors


def deserialize_state(
    document: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    networks: dict[str, Network] | None = None,
) -> State:
    """Return the state that `serialize_state` turned into `document` and `tensors`.

    Args:
        document: The JSON config.
        tensors: Exactly the state's tensors.
        networks: The result of `build_networks` for this config, if the caller has it.

    Raises:
        ModelFormatError: `document` is invalid, or a tensor is missing, extra, or of the wrong
            shape or dtype. The message is only the cause, since the source is not known here.
    """
    config = parse_config(StateConfig, document)
    networks = networks or build_networks(config.networks)
    main = networks["main"]
    assert isinstance(main, BackboneNetwork)
    reader = TensorReader(dict(tensors))
    load_weights(networks, reader, config.non_persistent_buffers)
    label_map = LabelMap(
        tuple(LabelOutput(*output) for output in config.outputs),
        tuple(FormerName(*former_name) for former_name in config.former_names),
        tuple(config.retired_hashes),
        config.salt,
    )

    def read_image_group(group: str) -> Images:
        tensor_names = config.image_tensor_names.get(group, ())
        classes = label_map.output_names
        images = read_images(
            reader.select_group(group), classes, main.size, config.resize, tensor_names
        )
        if group not in config.hashed_image_groups:
            return images
        hashes = reader.read(f"{schema.IMAGE_HASHES_GROUP}.{group}", [len(images)], torch.long)
        return replace(images, files=hashes)

    state = State(
        networks=networks,
        serving=_read_serving(reader, config, networks),
        memory=read_image_group(schema.MEMORY_GROUP),
        held_out=read_image_group(schema.HELD_OUT_GROUP),
        label_map=label_map,
        seen=read_seen_images(reader, len(label_map.outputs), config.has_file_records),
        stats=_read_stats(reader.select_group(schema.STATS_GROUP), config),
        estimator=_read_estimator(reader.select_group(schema.ESTIMATOR_GROUP), config, main),
    )
    reader.check_all_read()
    return state


def serialize_files(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, bytes]]:
    """Yield the name and content of each file of a version with these `tensors`.

    Tensors that change together are in one file, since versions share their unchanged files.
    """
    files: dict[str, dict[str, Tensor]] = {"backbone": {}, "memory": {}, "state": {}}
    for name, tensor in tensors.items():
        if ".backbone." in name:
            files["backbone"][name] = tensor
        elif name.startswith(_IMAGE_GROUPS):
            files["memory"][name] = tensor
        else:
            files["state"][name] = tensor
    for file_name, file_tensors in files.items():
        yield file_name, serialize_tensors(file_tensors)


def count_model_bytes(state: State) -> int:
    """Return the size of all stored tensors of `state`, except for its images."""
    _, tensors = serialize_state(state)
    return sum(tensors[name].nbytes for name in tensors if not name.startswith(_IMAGE_GROUPS))


def _add_prefix(group: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{group}.{name}": tensor for name, tensor in tensors.items()}


def _describe_view(view: View) -> ViewConfig:
    policy = None
    if view.policy:
        fallback = view.policy.fallback
        policy = PolicyConfig(
            measure=view.policy.measure,
            fallback="weighted" if isinstance(fallback, Tensor) else fallback,
            margin=view.policy.margin,
        )
    return ViewConfig(network=view.network, policy=policy)


def _serialize_serving(serving: ServingState) -> dict[str, Tensor]:
    tensors = {}
    for name, view in serving.views.items():
        if view.policy:
            tensors[f"{schema.VIEWS_GROUP}.{name}.offsets"] = view.policy.offsets
            tensors[f"{schema.VIEWS_GROUP}.{name}.confidences"] = view.policy.confidences
            if isinstance(view.policy.fallback, Tensor):
                tensors[f"{schema.VIEWS_GROUP}.{name}.weights"] = view.policy.fallback
            if view.policy.agreements is not None:
                tensors[f"{schema.VIEWS_GROUP}.{name}.agreements"] = view.policy.agreements
    if serving.calibration:
        for name, field_name in schema.CALIBRATION_FIELDS.items():
            tensors[f"{schema.CALIBRATION_GROUP}.{name}"] = getattr(serving.calibration, field_name)
    return tensors


def _read_serving(
    reader: TensorReader, config: StateConfig, networks: Mapping[str, Network]
) -> ServingState:
    views = {}
    for name, view in config.views.items():
        policy = None
        if view.policy:
            view_reader = reader.select_group(f"{schema.VIEWS_GROUP}.{name}")
            exit_count = networks[view.network].exit_count
            fallback: Fallback | Tensor
            if view.policy.fallback == "weighted":
                fallback = view_reader.read("weights", [exit_count])
            else:
                fallback = view.policy.fallback
            policy = ExitPolicy(
                offsets=view_reader.read("offsets", [exit_count, None]),
                confidences=view_reader.read("confidences", [None, exit_count]),
                measure=view.policy.measure,
                fallback=fallback,
                margin=view.policy.margin,
            )
            if "agreements" in view_reader:
                agreements = view_reader.read("agreements", policy.confidences.shape, torch.bool)
                policy = replace(policy, agreements=agreements)
        views[name] = View(view.network, policy)
    serving = ServingState(views, mirrored=config.mirrored, mirror_margins=config.mirror_margins)
    calibration_reader = reader.select_group(schema.CALIBRATION_GROUP)
    if calibration_reader.list_names():
        shape = [networks[views["served"].network].exit_count]
        fields = {
            field_name: calibration_reader.read(name, shape)
            for name, field_name in schema.CALIBRATION_FIELDS.items()
        }
        serving.calibration = Calibration(**fields)
    return serving


def _read_stats(reader: TensorReader, config: StateConfig) -> dict[str, Tensor]:
    names = reader.list_names() if config.stats_names is None else config.stats_names
    return {name: reader.read_any(name) for name in names}


def _read_estimator(
    reader: TensorReader, config: StateConfig, main: BackboneNetwork
) -> Estimator | None:
    if not (config.has_estimator or reader.list_names()):
        return None
    name = config.estimator_name or schema.LEGACY_ESTIMATOR
    return load_stored_class("estimators", name).from_tensors(reader, main)
