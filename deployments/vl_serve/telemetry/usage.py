"""What each API key has used. It is counted by the key's name, never by the key."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric


@dataclass(slots=True)
class KeyUsage:
    """One name's usage at one ingress."""

    requests: int = 0
    refusals: int = 0
    prompt_tokens: int = 0
    output_tokens: int = 0
    open_requests: int = 0
    pending_tokens: int = 0  # of prompts that have no first token yet

    @property
    def charged_tokens(self) -> int:
        return self.prompt_tokens + self.pending_tokens + self.output_tokens


_COUNTERS = {
    "requests": "A key's requests that have ended.",
    "refusals": "A key's requests that got a 429.",
    "prompt_tokens": "Tokens in the prompts that an engine took from a key.",
    "output_tokens": "Tokens generated for a key.",
}


def usage_metrics(ingresses: Mapping[str, Mapping[str, KeyUsage]]) -> Iterator[Metric]:
    labels = ["ingress", "key_name"]
    rows = [([ingress, name], usage) for ingress, keys in ingresses.items() for name, usage in keys.items()]
    for field, help in _COUNTERS.items():
        counter = CounterMetricFamily(f"vl_key_{field}", help, labels=labels)
        for values, usage in rows:
            counter.add_metric(values, getattr(usage, field))
        yield counter
    gauge = GaugeMetricFamily("vl_key_open_requests", "A key's requests that are open.", labels=labels)
    for values, usage in rows:
        gauge.add_metric(values, usage.open_requests)
    yield gauge
