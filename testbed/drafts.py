"""Drafts that a test or a check controls."""

from vl_engine.scheduler.drafts.proposer import StepCost

FREE = StepCost(step_s=1.0, token_s=0.0, wait_s=0.0)  # a draft's tokens cost nothing, as on a GPU with a small batch


class ScriptedDrafts:
    """A `Proposer` that gives each decoding sequence `guess(sequence)`, whatever it costs."""

    def __init__(self, guess, waits=lambda: True):
        self._guess, self._waits = guess, waits

    def propose(self, running, cost):
        return {sequence: self._guess(sequence) for sequence in running if sequence.decoding}

    def worth_waiting(self, running, cost):
        return self._waits()

    def end(self, sequence, trusted):
        pass


def free_drafts(harness):
    """Whatever this machine's timings are."""
    harness.core.planner._step_cost = lambda _: FREE
    return harness
