"""The checkpoint's byte-level BPE, loaded without transformers."""

import re
from collections.abc import Callable, Iterable
from functools import partial

import tokenizers
from tokenizers import AddedToken, normalizers, pre_tokenizers

from vl_engine.checkpoints.checkpoint import Checkpoint
from vl_engine.errors import StartupError

# A special token with this character inside is ordinary text. It is a lone surrogate, which no accepted input holds.
_SHIELD = "\udfff"

# How Qwen2 cuts text into words, for checkpoints that have no tokenizer.json to say so.
_QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# The vocabulary spells each unprintable byte as a character from U+0100 on.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Pieces(dict[int, str | bytes]):
    """What each token adds to an answer: text, or bytes if it holds part of a character. Filled on first use."""

    def __init__(self, spell: Callable[[int], bytes]) -> None:
        self.spell = spell

    def __missing__(self, token_id: int) -> str | bytes:
        data = self.spell(token_id)
        try:
            self[token_id] = data.decode()
        except UnicodeDecodeError:
            self[token_id] = data
        return self[token_id]


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._bpe = _load(checkpoint)
        added = self._bpe.get_added_tokens_decoder()
        self._added = {token_id: token.content.encode() for token_id, token in added.items()}
        self.size = max([self._bpe.get_vocab_size(with_added_tokens=False), *(token_id + 1 for token_id in added)])
        self.special_ids = {token.content: token_id for token_id, token in added.items() if token.special}

        text_tokens = checkpoint.family.text_tokens(self.special_ids)
        controls = {name: token_id for name, token_id in self.special_ids.items() if name not in text_tokens}
        self._special = re.compile(f"({_any_of(self.special_ids)})")
        # The start of a control token counts at the end of a text, where the next text might complete it.
        starts = {name[:length] for name in controls for length in range(1, len(name))}
        self._control = re.compile(rf"{_any_of(controls)}|(?:{_any_of(starts)})(?=\s*\Z)")

        skipped = {False: frozenset[int](), True: frozenset(self.special_ids.values())}
        self.pieces: dict[bool | None, Pieces] = {  # by the value of skip_special_tokens
            skip: Pieces(partial(self._spell, skipped=ids))
            for skip, ids in (*skipped.items(), (None, frozenset(controls.values())))
        }

    def encode(self, text: str) -> list[int]:
        """Special tokens keep their meaning, except in what went through `shield`."""
        parts = self._special.split(text)
        plain = self._bpe.encode_batch_fast([unshield(part) for part in parts[::2]], add_special_tokens=False)
        token_ids: list[int] = plain[0].ids
        for special, encoding in zip(parts[1::2], plain[1:], strict=True):
            token_ids.append(self.special_ids[special])
            token_ids += encoding.ids
        return token_ids

    def encode_plain(self, text: str) -> list[int]:
        """Every special token is taken as ordinary characters."""
        return self._bpe.encode(text, add_special_tokens=False).ids

    def shield(self, text: str) -> str:
        """Marks the control tokens in a user's text, so that `encode` takes them as ordinary characters."""
        return self._control.sub(lambda match: match[0][0] + _SHIELD + match[0][1:], text)

    def decode(self, token_ids: Iterable[int], skip_special_tokens: bool | None = False) -> str:
        """With None, the family's text tokens stay, such as grounding markers, and the other special tokens go."""
        return b"".join(map(self.pieces[skip_special_tokens].spell, token_ids)).decode(errors="replace")

    def token_strings(self, token_ids: Iterable[int]) -> list[str]:
        """As the vocabulary spells them."""
        return [self._bpe.id_to_token(token_id) or "" for token_id in token_ids]

    def token_bytes(self, token_id: int) -> bytes:
        """Empty for the rows of the embedding that lie past the vocabulary."""
        if token_id in self._added:
            return self._added[token_id]
        spelled = self._bpe.id_to_token(token_id) if 0 <= token_id < self.size else None
        return (spelled or "").translate(_TO_LATIN_1).encode("latin-1")

    def _spell(self, token_id: int, skipped: frozenset[int]) -> bytes:
        return b"" if token_id in skipped else self.token_bytes(token_id)


def unshield(text: str) -> str:
    return text.replace(_SHIELD, "")


def _any_of(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


def _load(checkpoint: Checkpoint) -> tokenizers.Tokenizer:
    whole, vocab, merges = (
        checkpoint.tokenizer_folder / name for name in ("tokenizer.json", "vocab.json", "merges.txt")
    )
    if not whole.is_file() and not (vocab.is_file() and merges.is_file()):
        raise StartupError("The checkpoint needs tokenizer.json, or vocab.json and merges.txt.")
    try:
        if whole.is_file():
            bpe = tokenizers.Tokenizer.from_file(str(whole))
        else:
            bpe = tokenizers.Tokenizer(tokenizers.models.BPE.from_file(str(vocab), str(merges)))
            bpe.normalizer = normalizers.NFC()
        if pattern := checkpoint.family.word_pattern or (not whole.is_file() and _QWEN_WORDS):
            words = pre_tokenizers.Split(tokenizers.Regex(pattern), behavior="isolated")
            to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            bpe.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    except Exception as error:  # the library raises nothing narrower
        raise StartupError(f"The checkpoint's tokenizer cannot be read: {error}") from None

    listed = checkpoint.read_json("tokenizer_config.json").get("added_tokens_decoder") or {}
    for token_id in sorted(map(int, listed)):
        token = listed[str(token_id)]
        bpe.add_tokens([AddedToken(**token)])
        if bpe.token_to_id(token["content"]) != token_id:
            raise StartupError(f"The checkpoint's tokenizer files disagree on the id of {token['content']}.")
    # A fine-tune's file often keeps the truncation and padding that it was trained with.
    bpe.no_truncation()
    bpe.no_padding()
    bpe.encode_special_tokens = True  # as ordinary text: `encode` finds the real ones itself
    return bpe
