"""What the Qwen vision families share: the ViT's patches and windows, resizing, and positions."""
