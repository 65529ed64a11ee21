"""A transcribed page as Markdown, in whichever notation the model wrote it."""

import html
import re

from vl_engine.errors import StartupError

_TAG = re.compile(r"</?[a-z_0-9]+>")
_WRAPPER = re.compile(r"\A```(?:markdown|md)\n")  # which chat models put around a whole page
_FENCE = re.compile(r"^```[^`\n]*$", re.MULTILINE)


def as_markdown(text: str) -> str:
    if not (text := text.strip()).startswith("<doctag>"):
        return _without_open_fence(text)
    try:
        from docling_core.types.doc.document import DoclingDocument, DocTagsDocument
    except ImportError:
        raise StartupError("This model writes DocTags. For Markdown, run: pip install 'vl-serve[docling]'") from None
    try:
        document = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([text], None))
        # Escaping would break $x_{1}$, and padding makes every cell of a column as long as its longest.
        markdown = document.export_to_markdown(escape_underscores=False, compact_tables=True)
    except Exception:  # a model may write tags that docling cannot place, with any error as the result
        markdown = ""
    return markdown or _bare_text(text)


def escaped(text: str) -> str:
    """Plain text on one line, in which nothing is read as markup."""
    return re.sub(r"[\\`*\[\]]", r"\\\g<0>", html.escape(" ".join(text.split()), quote=False))


def _without_open_fence(text: str) -> str:
    """An answer that was cut short may end inside a block of code, which would take in all that follows the page."""
    is_open = len(_FENCE.findall(text)) % 2
    if _WRAPPER.match(text) and (is_open or text.endswith("\n```")):
        return _WRAPPER.sub("", text if is_open else text.removesuffix("\n```"))
    return f"{text}\n```" if is_open else text


def _bare_text(doctags: str) -> str:
    """A paragraph for each element."""
    lines = (" ".join(_TAG.sub(" ", line).split()) for line in doctags.splitlines())
    return html.escape("\n\n".join(filter(None, lines)), quote=False)
