"""Embedding and reranking stand-ins, made from a Qwen3-VL one, and Qwen's recipe on transformers as their oracle."""

import json
import shutil
from pathlib import Path

from testbed.standins.oracle import Oracle

LABEL_IDS = (70, 400)  # in place of "no" and "yes", which a tiny vocabulary lacks. On two ranks, each has one
JUDGE = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
_RECIPE_SIZE = {"shortest_edge": 4 * 32**2, "longest_edge": 1800 * 32**2}


def as_embedding_model(base, folder):
    """As published: no head, a tokenizer that appends <|endoftext|>, and sentence-transformers' modules."""
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer, processors

    folder = Path(shutil.copytree(base, folder))
    tensors = load_file(Path(base, "model.safetensors"))
    if tensors.pop("lm_head.weight", None) is not None:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    tokenizer, last = Tokenizer.from_file(str(folder / "tokenizer.json")), "<|endoftext|>"
    special = [(last, tokenizer.token_to_id(last))]
    tokenizer.post_processor = processors.TemplateProcessing(f"$A {last}", f"$A $B {last}", special)
    tokenizer.save(str(folder / "tokenizer.json"))
    width = json.loads((folder / "config.json").read_text())["text_config"]["hidden_size"]
    pooling = {"word_embedding_dimension": width, "pooling_mode_lasttoken": True, "pooling_mode_mean_tokens": False}
    return _with_modules(folder, Pooling=pooling, Normalize={})


def as_reranker(base, folder):
    labels = {"false_token_id": LABEL_IDS[0], "true_token_id": LABEL_IDS[1]}
    return _with_modules(Path(shutil.copytree(base, folder)), LogitScore=labels)


def _with_modules(folder, **configs):
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(configs.items(), 1):
        path = f"{index}_{name}"
        modules.append({"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"})
        (folder / path).mkdir()
        (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))
    return folder


class PoolingOracle(Oracle):
    """An input is Qwen's: a dict with any of `text`, `image` (PIL) and `video` (PIL frames that need no resizing)."""

    def embed(self, item, instruction="Represent the user's input."):
        """The token ids, and the vector."""
        ids, state = self._last_state(instruction, _content(item))
        return ids, (state / state.norm()).numpy()

    def score(self, query, document, instruction=None, label_ids=LABEL_IDS):
        """The token ids, and the score."""
        instruction = instruction or "Given a search query, retrieve relevant candidates that answer the query."
        content = [_text(f"<Instruct>: {instruction}"), _text("<Query>:"), *_content(query)]
        ids, state = self._last_state(JUDGE, [*content, _text("\n<Document>:"), *_content(document)])
        no, yes = self.model.lm_head.weight[list(label_ids)].detach().float()
        return ids, float((state @ (yes - no)).sigmoid())

    def _last_state(self, system, content):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": content}]
        as_given = {"do_resize": False, "do_sample_frames": False}
        inputs = self.inputs(messages, images_kwargs={"size": _RECIPE_SIZE}, videos_kwargs=as_given)
        state = self.model.model(**inputs).last_hidden_state[0, -1]
        return inputs["input_ids"][0].tolist(), state.detach().float()


def _content(item):
    return [{"type": kind, kind: item[kind]} for kind in ("video", "image", "text") if kind in item]


def _text(text):
    return {"type": "text", "text": text}
