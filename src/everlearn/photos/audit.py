"""Ranking learned photos by how much they resemble another class."""

import math

import torch
from torch import Tensor

from everlearn.core import State
from everlearn.errors import UserError
from everlearn.inference.predictor import create_predictor
from everlearn.learner.learner import Learner
from everlearn.photos.correction_results import AuditResult
from everlearn.photos.records import format_hash, list_learned_photos
from everlearn.photos.results import SuspectPhoto
from everlearn.runtime.device import Device

# At even odds, most suspects would be the ordinary errors of cross-validation.
_MIN_SUSPECT_ODDS = 10


def audit_photos(learner: Learner, top: int | None) -> AuditResult:
    """Return the result of `PhotoModel.audit`, which documents `top`."""
    state = learner.state
    ranking = rank_photos(state, state.seen.content_hashes, learner.device)
    if not ranking:
        remedy = "That needs two classes, and two different photos of one of them."
        if not state.is_cross_validated:
            remedy = (
                f"Its method, {learner.plan.method_name}, does not cross-validate. Learn the same "
                "photos into a new model with the method frozen, and audit that."
            )
        raise UserError(f"The model can audit none of its photos. {remedy}")
    return AuditResult(
        version=learner.version,
        images=len(ranking),
        unscored=len(list_learned_photos(state)) - len(ranking),
        suspects=ranking[:top] if top else select_suspects(ranking),
    )


def select_suspects(ranking: list[SuspectPhoto]) -> list[SuspectPhoto]:
    """Return the photos in `ranking` that are far more probably of another class."""
    return [photo for photo in ranking if photo["score"] > math.log(_MIN_SUSPECT_ODDS)]


def rank_photos(state: State, content_hashes: Tensor, device: Device) -> list[SuspectPhoto]:
    """Return the photos that `state` can cross-validate, in descending order of score.

    Args:
        state: A trained state.
        content_hashes: Those of the learned photos to rank.
        device: Where its networks are.
    """
    classes = state.label_map.classes
    if state.estimator is None or len(classes) < 2:
        return []
    predictor = create_predictor(state, device)
    calibration = state.serving.calibration
    temperature = calibration.temperature[-1] if calibration else 1
    records = {record["hash"]: record for record in list_learned_photos(state)}
    ranking = []
    for batch_hashes, held_out in state.estimator.score_images(content_hashes):
        is_active = state.label_map.class_indices[held_out.labels] >= 0
        logits, labels = predictor.map_held_out_logits(held_out)
        logits = logits[:, -1] / temperature
        rival_logits, rivals = logits.scatter(1, labels[:, None], -math.inf).max(1)
        scores = rival_logits - logits[torch.arange(len(labels)), labels]
        rows = zip(batch_hashes[is_active].tolist(), rivals.tolist(), scores.tolist(), strict=True)
        for content_hash, rival, score in rows:
            record = records[format_hash(content_hash)]
            ranking.append(SuspectPhoto(**record, looks_like=classes[rival], score=score))
    return sorted(ranking, key=lambda photo: photo["score"], reverse=True)
