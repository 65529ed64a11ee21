"""The first minute: a served model, and an answer about a photo.

coffee.jpg is by Rachel Michetti, courtesy of Pikolo Espresso Bar, under CC0. It comes from scikit-image's sample data.
"""

from pathlib import Path

PHOTO = Path(__file__).with_name("coffee.jpg")
DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
