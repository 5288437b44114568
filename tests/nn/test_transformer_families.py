"""Early exits, DLC and the input settings on tiny random instances of timm's transformers."""

import numpy as np
import pytest
import torch
from helpers import make_images, make_learner, save_tiny_transformer
from PIL import Image

from everlearn import Learner, UserError
from everlearn.nn.backbones.factory import build_backbone, create_backbone

ARCHITECTURES = {
    "vit": "vit_tiny_patch16_224",
    "dinov2": "vit_small_patch14_reg4_dinov2",
    "eva": "eva_large_patch14_196",
    "eva02": "eva02_tiny_patch14_224",
    "dinov3": "vit_small_patch16_dinov3",
    "mixed-rotary": "vit_small_patch16_rope_mixed_224",
}


def get_backbone_name(family):
    return save_tiny_transformer(ARCHITECTURES[family]).name


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_the_chain_has_exits_and_gives_the_features_of_timm(family):
    backbone = create_backbone(get_backbone_name(family), pretrained=True).eval()
    images = torch.rand(2, 3, 16, 16)
    assert backbone.exit_weights
    torch.testing.assert_close(backbone.forward_intermediates(images)[-1], backbone.whole(images))


def test_exits_read_the_class_token_and_the_patches_but_no_register():
    backbone = create_backbone(get_backbone_name("dinov2"), pretrained=True)
    tokens = torch.randn(2, 1 + 4 + 4, 16)
    expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], 1)
    torch.testing.assert_close(backbone.to_feature_map(tokens).mean((2, 3)), expected)
    released_spec = {key: value for key, value in backbone.spec.items() if key != "prefix_tokens"}
    assert torch.equal(build_backbone(released_spec).to_feature_map(tokens), tokens.mT[..., None])


@pytest.mark.parametrize("family", ["dinov2", "eva02"])
def test_exits_and_dlc_train_and_reload(family, tmp_path):
    settings = {"backbone": get_backbone_name(family), "pretrained": True, "epochs": 1}
    learner = make_learner("replay", ["dlc", "exits"], settings, tmp_path, recipe="pretrained")
    for names in ("ab", "cd"):
        learner.learn(make_images(names, 10))
    test_images = make_images("abcd", 5, seed=1)
    assert all(adapters[0].up.any() for adapters in learner.state.networks["dlc"].plugins)
    assert learner.predict(test_images.pixels, threshold=0).cost < 0.8
    reloaded = Learner.load(tmp_path, device="cpu", precision="float32")
    logits = learner.predict(test_images.pixels).logits
    assert torch.equal(reloaded.predict(test_images.pixels).logits, logits)
    torch.testing.assert_close(
        learner.predict(test_images.pixels[:1]).logits, logits[:1], atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("resize", "side"), [("bicubic", 16), ("bicubic-crop", 18)])
def test_the_reference_preprocessing_equals_pillows_and_is_stored(resize, side, tmp_path):
    settings = {"backbone": get_backbone_name("vit"), "pretrained": True}
    settings |= {"normalize": False, "resize": resize}
    images = make_images("ab", 2, side=6)
    make_learner("simplecil", (), settings, tmp_path).learn(images)
    network = Learner.load(tmp_path, device="cpu").state.main
    resized = Image.fromarray(images.pixels[0].numpy()).resize((side, side), Image.BICUBIC)
    margin = (side - 16) // 2
    expected = torch.from_numpy(np.array(resized))[margin : margin + 16, margin : margin + 16]
    actual = 255 * network.normalize_images(images.pixels)[0].permute(1, 2, 0)
    torch.testing.assert_close(actual, expected.float(), atol=1.2, rtol=0)  # Pillow rounds twice


def test_a_crop_of_images_that_need_no_resizing_is_refused():
    settings = {"backbone": get_backbone_name("vit"), "pretrained": True, "resize": "bicubic-crop"}
    with pytest.raises(UserError, match="resize=bicubic-crop has no effect"):
        make_learner("simplecil", (), settings).learn(make_images("ab", 2))
