"""Slots go to adapters in turn."""

import random
from types import SimpleNamespace

import pytest

from vl_engine.protocol.adapter import Adapter
from vl_engine.scheduler.adapters import AdapterQueue


class Waiting(SimpleNamespace):
    __eq__, __hash__ = object.__eq__, object.__hash__


def test_a_fifth_adapter_holds_up_only_the_slot_that_it_claims():
    queue = AdapterQueue(slots=4, host_capacity=5)
    adapters = [Adapter(str(n), "", bytes([n]), b"", 8, 0) for n in range(5)]
    queue.on_host.update((adapter.digest, True) for adapter in adapters)

    def started(*numbers):
        for number in numbers:
            queue.add(Waiting(adapter=adapters[number]))
        return [sequence for digest, slot in queue.assign() for sequence in queue.start(digest, slot)]

    long_answers = started(0, 1, 2, 3)
    assert [sequence.adapter.name for sequence in started(4, 0, 1, 2, 3)] == ["1", "2", "3"]
    queue.remove(long_answers[0])
    assert [sequence.adapter.name for sequence in started()] == ["4"]
    assert [sequence.adapter.name for sequence in started(1, 2, 3, 4)] == ["2", "3", "4"]


@pytest.mark.parametrize("seed", range(5))
def test_busy_adapters_starve_none_and_no_slot_in_use_is_refilled(seed):
    rng, queue, length = random.Random(seed), AdapterQueue(slots=4, host_capacity=5), 6
    adapters = [Adapter(str(n), "", bytes([n]), b"", 8, 0) for n in range(32)]
    running, arrived, waits, reading = {}, {}, [], []
    for step in range(700):
        if step < 400:  # four adapters would keep all the slots busy for good
            for adapter in adapters[:4] + rng.sample(adapters[4:], step % 4 == 0):
                queue.add(sequence := Waiting(adapter=adapter))
                arrived[sequence] = step
        if arrived and rng.random() < 0.2:
            aborted = rng.choice(list(arrived))
            assert queue.remove(aborted)
            del arrived[aborted]
        queue.on_host.update((each.digest, True) for each in reading if each.digest in queue.on_host)
        for digest, slot in queue.assign():
            for sequence in queue.start(digest, slot):
                running[sequence] = step + rng.randint(1, length)
                waits.append(step - arrived.pop(sequence))
        _, reading = queue.to_stage()
        assert len(queue.on_host) <= 5
        for sequence, end in list(running.items()):
            assert queue.slots[queue.slot_of[sequence]].digest == sequence.adapter.digest
            if end == step:
                assert not queue.remove(sequence)
                del running[sequence]
    assert not arrived and not queue.leaks()
    assert max(waits) <= len(adapters) // 4 * (length + 2)  # one turn for each other adapter
