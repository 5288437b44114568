"""The settings that every method shares."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from everlearn.errors import UserError

MAX_DROP = 10.0  # percentage points of accuracy that an update may cost the known classes

UnitInterval = Annotated[float, Field(ge=0, le=1)]


def check_max_drop(max_drop: float) -> None:
    """Raise UserError unless `max_drop` is a number of accuracy points."""
    if not max_drop >= 0:
        raise UserError(f"`max_drop` is {max_drop}. Give 0 to 100 points of accuracy.")


def _split_commas(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return value.strip("[]()").replace(",", " ").split()


def parse_memory_size(value: Any) -> int | str:
    """Return an image count as an int, and a size normalized to bytes: 6MB is "6000000B".

    Args:
        value: An image count, or a size with a unit.
    """
    text = str(value).strip()
    if text.isdecimal():
        return int(text)
    try:
        size = TypeAdapter(ByteSize).validate_python(text)
    except ValidationError:
        size = None
    if size is None or not text.lower().endswith("b") or "," in text:
        raise ValueError("give a count of images, such as 2000, or a size, such as 6MB or 6MiB")
    return f"{int(size)}B"


def _get_default_quality(settings: dict[str, Any]) -> int:
    # Without pretraining, more exemplars in a byte budget gain more than higher fidelity.
    if isinstance(settings.get("memory"), str) and not settings.get("pretrained"):
        return 80
    return 95


class Options(BaseModel):
    """Immutable, validated settings.

    A stored model that predates a field takes the field's default. So the default of a new field
    must preserve the earlier behavior; a recipe can then set another value.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Schedule(Options):
    """The optimizer and learning-rate schedule of one training stage."""

    epochs: PositiveInt = Field(description="Passes over the new images and the exemplars.")
    most_images: NonNegativeInt = Field(
        default=0,
        description="If above 0, `epochs` is reduced, to a minimum of 1, so that a stage samples "
        "at most this many images.",
    )
    batch_size: int = Field(default=128, ge=2, description="The maximum batch size.")
    lr: PositiveFloat = Field(description="The peak learning rate.")
    optimiser: Literal["sgd", "adamw"] = Field(default="sgd", description="The optimizer.")
    backbone_lr: NonNegativeFloat | None = Field(
        default=None, description="The backbone's learning rate. By default, `lr`."
    )
    filter_lr: NonNegativeFloat = Field(
        default=0,
        description="If above 0, Muon trains the convolution filters at this learning rate. "
        "At 0, `optimiser` trains them.",
    )
    max_grad_norm: PositiveFloat | None = Field(
        default=None,
        description="The total gradient norm is clipped to this value. By default, no clipping.",
    )
    max_grad_value: PositiveFloat | None = Field(
        default=None,
        description="Each gradient element is clamped to this magnitude. By default, no clamping.",
    )
    momentum: UnitInterval = Field(default=0.9, description="SGD's momentum, or AdamW's beta1.")
    nesterov: bool = Field(default=False, description="Use Nesterov momentum with SGD.")
    weight_decay: NonNegativeFloat = Field(description="The optimizer's weight decay.")
    warmup: float = Field(
        default=0,
        ge=0,
        lt=1,
        description="The fraction of the steps over which the learning rate rises linearly.",
    )
    decay: Literal["steps", "linear", "cosine", "quarter-cosine"] = Field(
        description="The learning-rate decay: `linear`, `cosine` or `quarter-cosine` (a quarter "
        "period) to zero, or `steps`, which multiplies it by `decay_factor` at each milestone."
    )
    decay_factor: float = Field(
        default=0.1,
        gt=0,
        le=1,
        description="For `decay=steps`: the learning rate's factor at each milestone.",
    )
    milestones: Annotated[tuple[UnitInterval, ...], BeforeValidator(_split_commas)] = Field(
        default=(),
        description="For `decay=steps`: fractions of the epochs, such as `0.3,0.6`.",
    )
    cutmix_every: NonNegativeInt = Field(
        default=0, description="Apply CutMix on every n-th step. 0 disables it."
    )
    cropped: UnitInterval = Field(
        default=0,
        description="The initial fraction of the epochs that trains on random crops of 3/4 of "
        "each side, at 9/16 of the compute. It does not apply to timm or plugin backbones, "
        "`mkd`, or DLC's second phase.",
    )

    def count_epochs(self, image_count: int) -> int:
        """Return the number of epochs after applying `most_images`.

        Args:
            image_count: The number of images in one epoch.
        """
        if not self.most_images:
            return self.epochs
        return max(1, min(self.epochs, self.most_images // image_count))


class Augment(Options):
    """Data augmentation, sampled independently for each training image."""

    shift: NonNegativeInt = Field(description="The maximum random translation, in pixels.")
    fill: Literal["reflect", "zero"] = Field(description="The padding mode of the translation.")
    flip: bool = Field(default=True, description="Apply random horizontal flips.")
    brightness: UnitInterval = Field(description="The maximum relative change of brightness.")
    contrast: UnitInterval = Field(description="The maximum relative change of contrast.")
    auto: bool = Field(default=False, description="Apply AutoAugment, then Cutout.")
    auto_until: UnitInterval = Field(
        default=1,
        description="The initial fraction of each stage's epochs to which `augment.auto` applies.",
    )
    resized_crop: bool = Field(
        default=False,
        description="Apply ImageNet's random resized crop instead of the translation. For arrays "
        "such as CIFAR, it is taken from the image padded by `augment.shift` with `augment.fill`.",
    )


class Settings(Options):
    """The settings of a plan that belong to no method or add-on."""

    backbone: str = Field(description="The name of a built-in, timm or plugin backbone.")
    pretrained: bool = Field(
        default=False, description="Initialize the backbone with timm's pretrained weights."
    )
    weights: str | None = Field(
        default=None,
        description="A local weights file, instead of timm's download. A model stores its name "
        "and `weights_sha256`, not its path. Later updates need no file, and refuse one with "
        "another hash.",
    )
    locked: UnitInterval = Field(
        default=0,
        description="The fraction of the backbone's blocks, from the input, that is frozen at the "
        "pretrained weights or, without pretraining, after the first task.",
    )
    photo_size: int = Field(
        default=64,
        ge=8,
        le=1024,
        description="The side, in pixels, to which `learn` resizes photos for a backbone without "
        "pretraining.",
    )
    fit: Literal["auto", "crop", "pad", "squash"] = Field(
        default="auto",
        description="How a photo of another aspect ratio is resized: `crop` its center, `pad` it "
        "with white, or `squash` it. `auto` follows the backbone, but squashes if the first "
        "photos are far from square. It is fixed once the model has a version.",
    )
    normalize: bool = Field(
        default=True,
        description="Subtract the backbone's channel means from the pixels, and divide by its "
        "standard deviations. False leaves them in 0..1, as most published ViT baselines do.",
    )
    resize: Literal["bilinear", "bicubic", "bicubic-crop"] = Field(
        default="bilinear",
        description="How each batch of images of another size, such as CIFAR's, is resized to a "
        "pretrained backbone's input. `bicubic-crop` resizes to 256/224 of it, then crops.",
    )
    memory: Annotated[int | str, BeforeValidator(parse_memory_size)] = Field(
        default=2000,
        description="The capacity of the exemplar memory (the rehearsal buffer): an image count, "
        "or a size such as `6MB`, in which case images are compressed.",
    )
    memory_per_class: PositiveInt | None = Field(
        default=None,
        description="Store this many uncompressed images of each class, so that the memory grows "
        "with the number of classes. It replaces `memory`.",
    )
    quality: int = Field(
        default_factory=_get_default_quality,
        ge=1,
        le=100,
        description="The quality of compressed images: by default 95, but 80 for a `memory` in "
        "bytes without pretraining. 100 is lossless PNG.",
    )
    exemplars: str = Field(
        default="herding",
        description="The exemplar selector: `herding`, `random`, or a plugin's name.",
    )
    held_out: float = Field(
        default=0,
        ge=0,
        le=0.5,
        description="The fraction of the memory that is reserved for calibration and never "
        "trained on. At most 1,000 images, or one for each class.",
    )
    mirror: bool = Field(
        default=False,
        description="Test-time augmentation: without a compute budget, average each image's "
        "logits with those of its horizontal flip, where `mirror_margin` selects the image. It "
        "requires `augment.flip`.",
    )
    mirror_margin: Annotated[float, Field(gt=0, le=100)] | Literal["always"] = Field(
        default="always",
        description="`mirror` flips an image only if its two largest logits are closer than this "
        "multiple of the median change that a flip causes in that gap. `always` flips every "
        "image, for twice the multiply-adds.",
    )
    seed: NonNegativeInt = Field(
        default=0, description="The random seed, for `Plan.make`. A run takes `--seed` instead."
    )
    first: Schedule = Field(description="The schedule of the first task.")
    later: Schedule = Field(description="The schedule of every later task.")
    augment: Augment = Field(description="The data augmentation.")

    def get_memory_limit(self, class_count: int) -> int:
        """Return the memory's capacity: in bytes if `counts_bytes`, otherwise in images.

        Args:
            class_count: The number of classes that share the memory.
        """
        if self.memory_per_class:
            return self.memory_per_class * class_count
        return int(str(self.memory).removesuffix("B"))

    @property
    def counts_bytes(self) -> bool:
        """Whether the memory's capacity is given in bytes."""
        return isinstance(self.memory, str) and not self.memory_per_class
