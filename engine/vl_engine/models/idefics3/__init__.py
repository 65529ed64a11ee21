"""Idefics3: SmolVLM, Granite-Docling and their fine-tunes."""
