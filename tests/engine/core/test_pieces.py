"""A video is cached by frame pair, and a tiled image by tile."""

import asyncio
import io

import av
import numpy as np
import pytest
from PIL import Image

from testbed.harness import Harness, assert_matches, greedy, user
from testbed.standins import Oracle, picture, tiny_idefics3
from testbed.standins.adapters import adapted
from testbed.standins.qwen3_5 import cached_hybrid
from tests.engine.inputs.media.files import encoded
from vl_engine.lora.store import AdapterStore
from vl_engine.protocol.prefix import PAGE_SIZE, fingerprint, page_hashes

FRAMES = [picture(number, 192, 128) for number in range(12)]


class Counting(Harness):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self._pieces, runner = [], self.worker.encoder_runner
        store = runner.store
        runner.store = lambda items: self._pieces.extend(items) or store(items)

    def take_count(self):
        """The pieces that were encoded since the last call."""
        count, self._pieces[:] = len(self._pieces), []
        return count


def about(video, question="What happens?", **options):
    content = [{"type": "video", "video": video, **options}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


def recording(seconds, changed_frame=None, **options):
    """H.264 at 10 frames a second, which an encoder that does not look ahead begins alike for any length."""
    frames = [np.roll(np.asarray(FRAMES[n == changed_frame]), 3 * n, axis=1) for n in range(10 * seconds)]
    return encoded(frames, rate=10, **{"preset": "ultrafast", "g": "15", **options})


def cut_short(content, packets, first=0):
    """The file as it was when it had so many packets, if its recording began with the `first`."""
    file = io.BytesIO()
    with av.open(io.BytesIO(content)) as source, av.open(file, "w", "mp4") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for packet in [packet for packet in source.demux() if packet.size][first:packets]:
            packet.stream = stream
            target.mux(packet)
    return file.getvalue()


def assert_same(answer, other):
    assert answer.token_ids == other.token_ids
    assert [each.chosen for each in answer.logprobs] == pytest.approx([e.chosen for e in other.logprobs], abs=1e-4)


@pytest.fixture(scope="module")
def harness(tiny_checkpoint):
    return Counting(tiny_checkpoint, pages=1024)


def scoped(harness, messages, tenant="", **options):
    return asyncio.run(harness.builder.build(harness.builder.read_chat(messages, **options), tenant))


@pytest.mark.parametrize("checkpoint", ["tiny_checkpoint", "tiny_qwen3_checkpoint"])
def test_a_grown_clip_and_a_sliding_window_encode_only_their_new_pair(request, checkpoint):
    folder = request.getfixturevalue(checkpoint)
    harness, oracle = Counting(folder, max_num_batched_tokens=64), Oracle(folder)
    first = harness.answer(about(FRAMES[:8]))
    assert harness.take_count() == 4

    grown = harness.answer(about(FRAMES[:10]))
    assert (harness.take_count(), grown.report.cached_tokens) == (
        1,
        first.prompt.spans[-1].end // PAGE_SIZE * PAGE_SIZE,
    )
    assert_matches(grown, oracle.answer(about(FRAMES[:10]), ignore_eos=True, do_sample_frames=False))

    slid = harness.answer(about(FRAMES[2:]))
    assert harness.take_count() == 1
    assert_matches(slid, oracle.answer(about(FRAMES[2:]), ignore_eos=True, do_sample_frames=False))

    # After other text, the grown clip needs the pairs that its cached pages had spared it.
    turns = [user("Hi"), {"role": "assistant", "content": "Hello"}, *about(FRAMES[:10])]
    assert_matches(harness.answer(turns), oracle.answer(turns, ignore_eos=True, do_sample_frames=False))
    assert harness.take_count() == 0


def test_a_hybrid_model_resumes_a_growing_clip_from_the_state_at_its_last_end():
    harness, oracle = Counting(cached_hybrid(), max_num_batched_tokens=64), Oracle(cached_hybrid())
    earlier = harness.answer(about(FRAMES[:6]))
    for frames in FRAMES[:8], FRAMES[:10]:
        harness.take_count()
        grown, saved = harness.answer(about(frames)), (earlier.prompt.spans[-1].end + 1) // PAGE_SIZE * PAGE_SIZE
        assert (harness.take_count(), grown.report.cached_tokens) == (1, saved)
        assert_matches(grown, oracle.answer(about(frames), ignore_eos=True, do_sample_frames=False))
        earlier = grown

    # Its first pages are cached, but no state is saved among them: it is prefilled whole, from cached pairs.
    forked = about([*FRAMES[:4], *FRAMES[10:]])
    answer = harness.answer(forked)
    assert (harness.take_count(), answer.report.cached_tokens) == (1, 0)
    assert_matches(answer, oracle.answer(forked, ignore_eos=True, do_sample_frames=False))


@pytest.mark.parametrize("reorders", [False, True], ids=["encoded again", "with B-frames, appended to"])
def test_a_file_that_has_grown_decodes_encodes_and_prefills_only_its_end(harness, reorders):
    whole = recording(4, **({"preset": "medium", "g": "10"} if reorders else {}))
    files = [cut_short(whole, 30), cut_short(whole, 40)] if reorders else [recording(3), whole]
    before, after = (scoped(harness, about(file), cache_salt=f"grown {reorders}") for file in files)
    harness.answer(before)
    harness.take_count()
    grown = harness.answer(after)
    assert (harness.take_count(), grown.report.cached_tokens) == (1, before.spans[0].end // PAGE_SIZE * PAGE_SIZE)
    source = after.media[0].source
    assert source.from_frame(5).load().equal(source.load()[5:])
    assert_same(grown, harness.answer(scoped(harness, about(files[1]), cache_salt=f"unseen {reorders}")))


def test_a_pairs_key_changes_with_any_packet_that_its_frames_rest_on(harness):
    def keys(file, **options):
        return harness.prompt(about(file, **options)).media[0].piece_keys

    plain = keys(recording(3))
    assert [a == b for a, b in zip(plain, keys(recording(3, changed_frame=12)), strict=True)] == [True, False, False]
    assert not set(plain) & {*keys(recording(3), max_pixels=56 * 84), *keys(recording(3), fps=4)}


@pytest.mark.parametrize(
    ("options", "first"),
    [({"intra-refresh": "1", "g": "10"}, 0), ({}, 6), ({"preset": "medium", "x264-params": "open-gop=1"}, 0)],
    ids=["key frames that give no picture at once", "begun between key frames", "open groups"],
)
def test_pairs_with_equal_keys_have_equal_pixels_where_the_decoder_drops_frames(harness, options, first):
    pixels = {}
    for changed_frame in (None, *range(11, 30, 3)):
        file = cut_short(recording(3, changed_frame, **options), 30, first)
        (media,) = harness.prompt(about(file, nframes=8)).media
        for number, (key, pair) in enumerate(zip(media.piece_keys, media.source.load().split(2), strict=True)):
            assert pixels.setdefault(key, pair).equal(pair)
            assert media.source.from_frame(2 * number).load()[:2].equal(pair)
    assert 4 < len(pixels) < 8 * 4


def test_an_avi_file_whose_frames_have_no_times_is_known_only_by_its_pixels(harness):
    short, grown = (scoped(harness, about(recording(n, format="avi")), cache_salt="avi") for n in (3, 4))
    harness.answer(short)
    harness.take_count()
    assert harness.answer(grown).report.cached_tokens <= grown.spans[0].start
    assert (harness.take_count(), grown.media[0].piece_keys) == (1, ())


def test_clips_that_share_pairs_are_preempted_and_resume_from_the_middle(tiny_checkpoint):
    conversations = [about(FRAMES[:6]), about(FRAMES[:8]), about(FRAMES[2:8]), about(FRAMES[4:])]
    tight, oracle = Harness(tiny_checkpoint, pages=16, max_model_len=256), Oracle(tiny_checkpoint)
    for answer, messages in zip(tight.answer_all(conversations, greedy(48)), conversations, strict=True):
        assert_matches(answer, oracle.answer(messages, 48, ignore_eos=True, do_sample_frames=False))
    assert tight.core.scheduler.preemptions


def test_an_engine_advertises_the_pairs_that_it_has(harness):
    harness.answer(scoped(harness, about(FRAMES[:6]), cache_salt="advertised"))
    (slid,) = scoped(harness, about(FRAMES[2:8]), cache_salt="advertised").media
    advertised = harness.core.scheduler.embeddings.advertised
    assert [fingerprint(key) in advertised for key in (slid.key, *slid.piece_keys)] == [False, True, True, False]


def test_the_pages_of_a_clip_at_another_rate_are_others(harness):
    slow, fast = (page_hashes(harness.prompt(about(FRAMES[:4], sample_fps=rate))) for rate in (1, 2))
    assert slow[-1] != fast[-1]


def test_equal_pairs_at_other_times_or_sizes_give_their_own_answers(tiny_checkpoint, tiny_qwen3_checkpoint):
    variants = [{"sample_fps": 2}, {"sample_fps": 0.5}, {"sample_fps": 2, "max_pixels": 96 * 64}]
    for folder in tiny_checkpoint, tiny_qwen3_checkpoint:
        harness, counts = Counting(folder), []
        for options in variants:
            answer = harness.answer(about(FRAMES[:6], **options))
            counts.append(harness.take_count())
            assert_same(answer, harness.answer(scoped(harness, about(FRAMES[:6], **options), repr(options))))
            harness.take_count()
        assert counts == [3, 0, 3]


def test_equal_pairs_in_one_batch_are_encoded_once(harness, tiny_checkpoint):
    conversations = [about(FRAMES[:2] * 3), about(FRAMES[:4], "Why?")]
    harness.take_count()
    decoded = harness.core.counters.decoded_media
    answers = [harness.submit(scoped(harness, each, cache_salt="equal"))[0] for each in conversations]
    harness.wait_until_decoded(decoded + 2)
    harness.finish()
    assert harness.take_count() == 2
    assert_matches(answers[0], Oracle(tiny_checkpoint).answer(conversations[0], ignore_eos=True))


@pytest.mark.parametrize("scope", ["tenant", "cache_salt", "end_user"])
def test_scopes_share_no_piece_and_no_page(harness, scope):
    harness.answer(scoped(harness, about(FRAMES[:4]), **{scope: "one"}))
    harness.take_count()
    other = harness.answer(scoped(harness, about(FRAMES[:6]), **{scope: "another"}))
    assert harness.take_count() == 3 and other.report.cached_tokens <= other.prompt.spans[0].start


def test_an_adapter_that_changes_the_encoder_shares_no_piece(tiny_checkpoint, tmp_path):
    harness, oracle = Counting(tiny_checkpoint, enable_lora=True), Oracle(tiny_checkpoint)
    reference = adapted(oracle, tmp_path / "eyes", target_modules=["qkv"]).answer(about(FRAMES[:4]), ignore_eos=True)
    store = AdapterStore(harness.checkpoint, harness.settings)
    adapter = store.add("eyes", str(tmp_path / "eyes"))
    harness.answer(about(FRAMES[:4]))
    assert_matches(harness.answer(harness.prompt(about(FRAMES[:4]), adapter)), reference)
    assert harness.take_count() == 4


def test_a_window_slides_in_a_cache_that_holds_just_one(tiny_checkpoint, harness):
    tokens = harness.prompt(about(FRAMES[:6])).media[0].grid.tokens
    small = Counting(tiny_checkpoint, mm_embedding_cache_bytes=tokens * harness.limits.embedding_token_bytes)
    for start, new_pairs in (0, 3), (2, 1), (4, 1):
        small.answer(about(FRAMES[start : start + 6]), greedy(1))
        assert small.take_count() == new_pairs
        assert sum(map(len, small.worker.encoder_runner.embeddings.values())) == tokens


def test_blank_tiles_and_the_unchanged_tiles_of_a_screenshot_are_encoded_once(tmp_path):
    folder = tiny_idefics3(tmp_path / "model")
    harness, oracle = Counting(folder), Oracle(folder, backend="pil")
    side = harness.prompt([user(picture(0, 100, 100))]).media[0].resize.size[0]
    screen = Image.new("RGB", (side, side), "white")
    screen.paste(picture(0, 20, 20), (10, 10))
    changed = screen.copy()
    changed.paste(picture(1, 20, 20), (side - 30, side - 30))
    for image, new_tiles in (screen, 3), (changed, 2):  # a corner and the thumbnail, and at first a blank tile
        answer = harness.answer([user(image, "What?")])
        assert harness.take_count() == new_tiles < answer.prompt.media[0].grid.t
        assert_matches(answer, oracle.answer([user(image, "What?")], ignore_eos=True))
