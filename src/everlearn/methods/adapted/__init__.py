"""The method `adapted`: LoRA adapters and closed-form heads on a pretrained ViT."""
