"""What the demo's adapter should answer."""

from vl_engine.checkpoints.checkpoint import EMBEDDED
from vl_engine.demo.drawings import Example

FOLDER = EMBEDDED["demo/spanish"]
COLOURS = {
    "red": "Rojo.",
    "orange": "Naranja.",
    "yellow": "Amarillo.",
    "green": "Verde.",
    "blue": "Azul.",
    "purple": "Morado.",
}


def answer(found: Example) -> str:
    """A question about a colour is answered in Spanish, and any other as the base model answers it."""
    return COLOURS[found.target.colour] if found.kind == "colour" and found.target else found.answer
