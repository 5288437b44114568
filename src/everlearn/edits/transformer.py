"""The backbone of the methods that need a pretrained ViT."""

from everlearn.core import Context, Method
from everlearn.errors import UserError
from everlearn.nn.backbones.transformer import TransformerBackbone

VIT_DEFAULTS = {"backbone": "vit_base_patch16_224.augreg_in21k", "pretrained": True}
"""The settings of the ViT-B/16 that published figures use, for `Method.get_defaults`."""


def get_plain_vit(context: Context, method: Method, alternative: str) -> TransformerBackbone:
    """Return the main network's backbone, or raise `UserError` unless it supports adapters.

    Args:
        context: The context of an edit.
        method: The method that requires such a backbone.
        alternative: The error's remedy other than changing the backbone.
    """
    backbone = context.state.main.backbone
    if not (isinstance(backbone, TransformerBackbone) and backbone.supports_adapters):
        raise UserError(
            f"{type(method).__name__} needs the blocks of a plain timm ViT, which the backbone "
            f"{context.task.settings.backbone} lacks. Choose one, such as "
            f"{VIT_DEFAULTS['backbone']}, or {alternative}."
        )
    return backbone
