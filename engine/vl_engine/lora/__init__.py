"""LoRA adapters that are served beside their base: their snapshots, and their vision encoders."""
