"""The scheduler, driven as the loop drives it, over a make-believe cache whose slots record what was written there."""

import dataclasses
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vl_engine import SamplingParams
from vl_engine.protocol.prefix import PAGE_SIZE, page_hashes, prefix_hashes, root_hash
from vl_engine.protocol.request import AGEING_S, Grid, Media, Prompt, SchedulingClass, Span
from vl_engine.protocol.step import rank_tokens
from vl_engine.scheduler.cache import CacheManager
from vl_engine.scheduler.embeddings import EmbeddingCache, Need
from vl_engine.scheduler.encoder_plan import blocks_per_step, pack
from vl_engine.scheduler.pages import PagePool
from vl_engine.scheduler.scheduler import Scheduler
from vl_engine.scheduler.sequence import Sequence
from vl_engine.scheduler.step_inputs import build_inputs

PLACEHOLDER = 9


def image(name, tokens=20, frames=1):
    return Media(b"%d %d" % (name, tokens), "image", Grid(frames, 2, 2 * tokens), (1, 1), None)


def decode(cache, entry):
    indices = range(entry.first, entry.first + entry.tokens // entry.piece_tokens)
    cache.add_pieces(entry, [(b"%s %d" % (entry.key, index), "pixels") for index in indices])


def decoded(items):
    cache = EmbeddingCache(0)
    for item in items:
        entry, _ = cache.entry_for(Need(item))
        cache.hold(entry)
        decode(cache, entry)
    return cache


def prompt_of(*parts):
    """Each part is an image, or a list of token ids."""
    tokens, spans = [], []
    for part in parts:
        if isinstance(part, Media):
            spans.append(Span(len(tokens), part))
        tokens += [PLACEHOLDER] * part.grid.tokens if isinstance(part, Media) else part
    return Prompt(tokens, tuple(spans))


def meaning(sequence):
    """For each known token, a number that stands for everything up to it, as its key and value do."""
    keys = {index: span.media.key for span in sequence.spans for index in range(span.start, span.end)}
    values = [0]
    for index, token in enumerate(sequence.tokens):
        values.append(hash((values[-1], token, keys.get(index))))
    return values[1:]


class World:
    def __init__(self, pages=64, max_seqs=4, step_tokens=32, embedding_tokens=100, overlap=False, retain=True):
        self.pool, self.cache = PagePool(pages, retain), EmbeddingCache(embedding_tokens)
        self.scheduler = Scheduler(CacheManager(self.pool), self.cache, max_seqs, step_tokens)
        self.step_tokens, self.overlap = step_tokens, overlap
        self.table, self.slots, self.stored = {}, {}, set()  # the device's page table, KV cache and embeddings
        self.sequences, self.in_flight, self.computed = [], [], 0
        self.now = 0.0

    def add(self, prompt, new_tokens, scheduling=SchedulingClass()):
        length = len(prompt.token_ids)
        sequence = Sequence(
            seq_id=len(self.sequences),
            params=SamplingParams(),
            seed=0,
            tokens=list(prompt.token_ids),
            prompt_len=length,
            max_len=length + new_tokens,
            spans=prompt.spans,
            positions=np.zeros((length, 3), np.int64),
            position_offset=0,
            root_hash=root_hash(prompt.salt),
            page_hashes=page_hashes(prompt),
            end_ids=frozenset(),
            arrival=self.now,
            scheduling=scheduling,
        )
        self.sequences.append(sequence)
        self.scheduler.add(sequence)
        return sequence

    def step(self, decoders_deliver=True):
        self.scheduler.admit(self.now)
        self.stored.difference_update(self.cache.to_drop)
        self.cache.to_drop.clear()
        for entry in self.scheduler.to_encode():
            for piece in entry.pieces:
                piece.set_ready(True)
                self.stored.add(piece.key)
        while decoders_deliver and self.cache.to_load:
            if (entry := self.cache.to_load.pop()).holders:
                decode(self.cache, entry)
        step = self.scheduler.schedule()
        inputs = build_inputs(step) if step else None
        self.collect()
        if step:
            self.run(step, inputs)
            self.in_flight = step.sampled
        if not self.overlap:
            self.collect()
        self.check_books()
        return step

    def run(self, step, inputs):
        assert len(inputs.kv_slots) <= self.step_tokens
        assert len(set(inputs.kv_slots.tolist())) == len(inputs.kv_slots), "two tokens share a slot"
        assert {placement.key for placement in inputs.placements} <= self.stored
        self.computed += len(inputs.kv_slots)
        self.table |= {(row, column): page for row, column, page in inputs.table_updates.T.tolist()}
        sequences = step.decodes + [chunk.sequence for chunk in step.chunks]
        sampled = np.searchsorted(inputs.query_starts, inputs.logits_indices, side="right") - 1
        assert [sequences[index] for index in sampled] == step.sampled
        expected = [meaning(sequence)[:length] for sequence, length in zip(sequences, inputs.seq_lens, strict=True)]
        for values, start, end in zip(expected, inputs.query_starts, inputs.query_starts[1:], strict=False):
            self.slots.update(zip(inputs.kv_slots[start:end].tolist(), values[start - end :], strict=True))
        for values, row in zip(expected, inputs.batch_slots.tolist(), strict=True):
            places = (self.table[row, i // PAGE_SIZE] * PAGE_SIZE + i % PAGE_SIZE for i in range(len(values)))
            assert [self.slots.get(place) for place in places] == values, "attention would read another's tokens"

    def collect(self):
        for sequence in self.in_flight:
            if not sequence.done:
                sequence.tokens.append(meaning(sequence)[-1] % 3)
                if len(sequence.tokens) == sequence.max_len:
                    self.scheduler.remove(sequence)
        self.in_flight = []

    def check_books(self):
        running = self.scheduler.running
        holders = Counter(page for sequence in running for page in sequence.pages)
        assert [self.pool.holders(page) for page in range(self.pool.size)] == [
            holders[p] for p in range(self.pool.size)
        ]
        assert self.pool.available == self.pool.size - len(holders)
        assert len({sequence.batch_slot for sequence in running}) == len(running)
        held = Counter(entry for sequence in running for _, entry in sequence.held)
        assert {entry: entry.holders for entry in self.cache if entry.holders} == held
        assert self.cache.tokens == sum(
            piece.tokens for piece in {piece for entry in self.cache for piece in entry.pieces}
        )
        largest = max(
            (sum(span.media.grid.tokens for span in sequence.spans) for sequence in self.sequences), default=0
        )
        assert self.cache.tokens <= max(self.cache.capacity, largest)

    def drain(self):
        for _ in range(3000):
            if all(sequence.done for sequence in self.sequences):
                assert self.pool.available == self.pool.size
                return
            self.step()
        raise AssertionError("a sequence starved")


parts = st.one_of(
    st.builds(lambda token, count: [token] * count, st.integers(0, 1), st.sampled_from([1, 5, 16, 23])),
    st.builds(image, st.integers(0, 2), st.sampled_from([4, 20])),
)
prompts = st.lists(parts, min_size=1, max_size=3)
classes = st.builds(SchedulingClass, st.sampled_from("ab"), st.integers(-1, 1), st.integers(0, 1))
events = st.one_of(
    st.tuples(st.just("add"), prompts, st.sampled_from([1, 7, 40]), st.integers(1, 3), st.just(SchedulingClass())),
    st.tuples(st.just("add"), prompts, st.sampled_from([1, 7, 40]), st.integers(1, 3), classes),
    st.tuples(st.just("steps"), st.integers(1, 12), st.booleans()),
    st.tuples(st.just("abort"), st.integers(0, 30), st.booleans()),
)
worlds = st.builds(
    World,
    pages=st.sampled_from([7, 9, 30]),
    max_seqs=st.sampled_from([1, 3, 8]),
    step_tokens=st.sampled_from([8, 16, 100]),
    embedding_tokens=st.sampled_from([0, 30, 500]),
    overlap=st.booleans(),
    retain=st.booleans(),
)


@settings(max_examples=250)
@given(worlds, st.lists(events, min_size=3, max_size=14))
def test_no_page_is_leaked_double_booked_or_misread_and_every_request_ends(world, script):
    aborted = set()
    for kind, first, second, *more in script:
        if kind == "add":
            for _ in range(more[0]):
                world.add(prompt_of(*first), second, more[1])
        elif kind == "steps":
            for _ in range(first):
                world.now += AGEING_S / 8
                world.step(decoders_deliver=second)
        elif alive := [sequence for sequence in world.sequences if not sequence.done]:
            aborted.add(alive[first % len(alive)])
            world.scheduler.remove(alive[first % len(alive)], trusted=second)
    world.drain()
    assert all(len(sequence.tokens) == sequence.max_len for sequence in set(world.sequences) - aborted)


@given(st.integers(1, 5), st.booleans())
@settings(max_examples=10)
def test_a_request_that_needs_the_whole_cache_is_not_starved_by_a_stream_of_small_ones(arrivals, overlap):
    world = World(pages=8, overlap=overlap)
    world.add(prompt_of([0] * 5), 30)
    large = world.add(prompt_of([1] * 100), 28)
    for step in range(70):
        for _ in range(arrivals):
            world.add(prompt_of([step % 2] * 3), 10)
        world.step()
    assert large.done


def test_a_full_cache_preempts_the_youngest_and_all_still_finish():
    world = World(pages=7)
    oldest, youngest = world.add(prompt_of([0] * 10), 80), world.add(prompt_of([1] * 10), 80)
    while not world.scheduler.preemptions:
        world.step()
    assert (world.scheduler.running, list(world.scheduler.waiting)) == ([oldest], [youngest])
    world.drain()


def test_lower_priorities_go_first_and_equal_ones_in_order_of_arrival():
    world, ended = World(max_seqs=1), []
    for number, priority in enumerate((5, 0, -3, 0, 5)):
        world.add(prompt_of([number] * 4), 2, SchedulingClass(priority=priority))
    while len(ended) < 5:
        world.step()
        ended += [sequence.seq_id for sequence in world.sequences if sequence.done and sequence.seq_id not in ended]
    assert ended == [2, 1, 3, 0, 4]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(
    ("newcomer", "goes_first"),
    [
        pytest.param(SchedulingClass("flood", -1), True, id="more urgent"),
        pytest.param(SchedulingClass("light"), True, id="another tenant"),
        pytest.param(SchedulingClass("flood"), False, id="the same"),
        pytest.param(SchedulingClass("light", -9, 1), False, id="a less urgent tenant, whatever it asks"),
    ],
)
def test_a_newcomer_with_a_better_claim_takes_a_full_batchs_slot_and_a_step_of_its_own(newcomer, goes_first, overlap):
    world = World(pages=64, max_seqs=4, step_tokens=16, overlap=overlap)
    for number in range(8):
        world.add(prompt_of([number] * 60), 20, SchedulingClass("flood"))
    for _ in range(6):
        world.step()
    late = world.add(prompt_of([8] * 5), 3, newcomer)
    step = world.step()
    assert ([chunk.sequence for chunk in step.chunks] == [late]) == goes_first
    assert world.scheduler.preemptions == goes_first
    world.drain()


@pytest.mark.parametrize("decoding_s", [0.1, 10])
def test_others_wait_for_an_urgent_prompts_pixels_only_for_a_part_of_a_step(decoding_s):
    world = World(step_tokens=32)
    flood = world.add(prompt_of([0] * 900), 1)
    world.step()
    urgent = world.add(prompt_of(image(1)), 1, SchedulingClass(priority=-1))
    world.now = 1.0
    while not (step := world.step(decoders_deliver=world.now >= 1 + decoding_s)):
        world.now += 0.05
    assert [chunk.sequence for chunk in step.chunks] == [urgent if decoding_s < 0.25 else flood]
    assert world.now < 1.35


def test_two_busy_tenants_end_up_with_equal_shares_and_stop_preempting():
    world = World(pages=200, max_seqs=8, step_tokens=64)
    for tenant in "ab":
        for number in range(20):
            world.add(prompt_of([number] * 3), 30 + number % 5, SchedulingClass(tenant))
        world.step()
    for _ in range(60):
        world.step()
    world.scheduler.admit()
    assert Counter(sequence.scheduling.tenant for sequence in world.scheduler.running) == {"a": 4, "b": 4}
    assert world.scheduler.preemptions <= 4


def test_a_sequence_that_urgent_ones_keep_overtaking_gets_its_turn_by_ageing():
    world = World(max_seqs=2)
    patient = world.add(prompt_of([0] * 5), 10, SchedulingClass(priority=10**9))
    while not patient.done:
        assert world.now < AGEING_S + 20
        assert world.now > AGEING_S or len(patient.tokens) == 5
        for _ in range(2):
            world.add(prompt_of([1] * 3), 3)
        world.step()
        world.now += 1


def test_a_prompt_that_is_always_preempted_before_its_first_token_ages_too():
    world = World(max_seqs=1, step_tokens=16, retain=False)
    patient = world.add(prompt_of([0] * 200), 1, SchedulingClass(priority=1))
    while not patient.done:
        assert world.now < AGEING_S + 20
        if not world.now % 5:
            world.add(prompt_of([1] * 3), 1)
        world.step()
        world.now += 1


def test_sequences_that_arrive_together_share_one_prefill():
    world = World(step_tokens=16)
    sequences = [world.add(prompt_of([0] * 5, image(1, 60), [1] * 2), 1) for _ in range(4)]
    world.drain()
    assert [sequence.prefill.cached_tokens for sequence in sequences] == [0, 64, 64, 64]
    assert world.computed == 67 + 3 * 3


def test_a_running_answer_gets_a_token_in_every_step_of_a_long_prefill():
    world = World(step_tokens=16)
    talker = world.add(prompt_of([0]), 50)
    world.step()
    reader = world.add(prompt_of(image(1, 90), [1] * 200), 1)
    while not reader.done:
        assert talker in world.step().decodes


def test_a_slow_decode_of_one_image_does_not_hold_up_other_prompts():
    world = World()
    stuck, text = world.add(prompt_of(image(1)), 1), world.add(prompt_of([0] * 9), 3)
    for _ in range(3):
        world.step(decoders_deliver=False)
    assert text.done and not stuck.done


def test_the_tail_of_a_prefix_is_evicted_before_its_start_and_routers_hear_of_it():
    world, prompt = World(pages=6), prompt_of([0] * 65)
    world.add(prompt, 1)
    world.drain()
    hashes = [each for _, each in prefix_hashes(prompt)]
    assert world.pool.advertised == set(hashes)
    world.add(prompt_of([1] * 60), 1)
    world.drain()
    assert len(world.pool.match(page_hashes(prompt))) == 2
    assert [each in world.pool.advertised for each in hashes] == [True, True, False, False]


@given(
    st.lists(st.tuples(st.integers(1, 300), st.integers(1, 6)), min_size=1, max_size=6),
    st.integers(4, 2000),
    st.integers(1, 4),
)
def test_encoder_batches_cover_every_frame_once_and_keep_to_the_budget(sizes, budget, ranks):
    cache, encoded = decoded(image(name, *size) for name, size in enumerate(sizes)), []
    while wanted := [entry for entry in cache if not entry.ready]:
        items = pack(wanted, budget, ranks)
        loads = rank_tokens(list(items), ranks)
        assert items and (4 * sum(loads) <= budget * ranks or len(items) <= ranks)
        assert max(loads) - min(loads) <= max(item.tokens for item in items)
        for rank, load in enumerate(loads):
            assert 4 * load <= budget or sum(item.rank == rank for item in items) == 1
        blocks = blocks_per_step(items, budget, depth=32)
        assert blocks == 1 or 4 * max(loads) * blocks <= budget * 32
        for item in items:
            cache.pieces[item.key].set_ready(True)
            encoded.append(item.key)
    assert encoded == list(cache.pieces)


def test_one_video_is_dealt_across_the_ranks():
    assert [item.rank for item in pack(list(decoded([image(0, 10, frames=8)])), 1000, 2)] == [0, 1] * 4


def test_a_large_images_attention_counts_against_the_encoders_budget():
    def first_step(weight):
        cache = decoded(dataclasses.replace(image(name, 100), patch_weight=weight) for name in range(2))
        items = pack(list(cache), budget=800, ranks=1)
        return len(items), blocks_per_step(items, budget=800, depth=24)

    assert [first_step(weight) for weight in (0.5, 1, 1.5, 8)] == [(2, 24), (2, 24), (1, 24), (1, 6)]
