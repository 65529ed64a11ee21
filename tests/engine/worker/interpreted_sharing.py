"""Shared prefixes and drafts in recorded graphs. test_shared_prefixes.py runs this in Triton's interpreter."""

from testbed.drafts import ScriptedDrafts
from testbed.graph_recorder import record
from testbed.harness import Harness, assert_matches, greedy, user
from testbed.standins import Oracle
from vl_engine.worker import graphs
from vl_engine.worker.input_layout import split
from vl_kernels.sharing import FIELDS, listed_groups

DOCUMENT = " ".join(map(str, range(100)))
TOKENS = 7


def test_questions_on_one_document_and_their_drafts_give_transformers_answers(tiny_checkpoint, monkeypatch):
    monkeypatch.setattr(graphs, "vision_buckets", lambda _: [])
    monkeypatch.setattr(graphs, "decode_buckets", lambda _: [16])
    monkeypatch.setattr(graphs, "mixed_buckets", lambda _: [])
    conversations = [[user(DOCUMENT, question)] for question in (" Why?", " And then what?", " Who?")] + [[user("Hi")]]
    oracle, replay, seen = Oracle(tiny_checkpoint), graphs.DecoderGraphs.replay, []
    references = [oracle.answer(messages, TOKENS, ignore_eos=True) for messages in conversations]

    def guess(sequence):
        """Right but for the last token, for one of the questions and for the stranger."""
        if sequence.seq_id % 2 == 0:
            return []
        return [*references[sequence.seq_id].token_ids[len(sequence.tokens) - sequence.prompt_len :][:3], 5]

    def noted(self, flat, shape):
        table = split(flat, shape).sharing.reshape(-1, FIELDS).tolist()
        seen.extend((prefix > 0, sorted(map(len, runs))) for prefix, runs in listed_groups(table))
        return replay(self, flat, shape)

    monkeypatch.setattr(graphs.DecoderGraphs, "replay", noted)
    harness = Harness(tiny_checkpoint, capture=record, proposer=ScriptedDrafts(guess), max_num_seqs=4)
    for answer, reference in zip(harness.answer_all(conversations, greedy(TOKENS)), references, strict=True):
        assert_matches(answer, reference)
    assert (True, [1, 1, 5]) in seen and (False, [5]) in seen
