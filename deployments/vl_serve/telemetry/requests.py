"""Each request's trace, log line and latency metrics, all recorded in the ingress.

An engine reports how long each stage took, and the spans are laid out from that when the request ends. A token thus
costs one histogram update, and no span depends on a replica's clock or dies with it.
"""

import asyncio
import contextlib
import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from opentelemetry import trace
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from vl_engine.errors import StartupError
from vl_engine.protocol.request import Report, Request, Timings, Update
from vl_serve.telemetry.adapters import AdapterUsage
from vl_serve.telemetry.metrics import IngressMetrics

logger = logging.getLogger("vl_serve.requests")

_LONGEST_QUOTE = 200  # characters of any text in a log line, since most come from the caller
_PARAMS = ("max_tokens", "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty")


class Telemetry:
    """One ingress's metrics, request log and tracer."""

    def __init__(self, name: str, log_requests: bool = True) -> None:
        self.counts = IngressMetrics(name)
        self._log_requests = log_requests
        self._provider = _tracer_provider()
        self.tracer = self._provider.get_tracer("vl_serve") if self._provider else None
        if log_requests and not logger.handlers:
            logger.addHandler(logging.StreamHandler(sys.stderr))
            logger.setLevel(logging.INFO)
            logger.propagate = False

    def begin(
        self, request_id: str, operation: str, model: str, headers: Mapping[str, str], key_name: str = ""
    ) -> "RequestRecord":
        """`operation` is "chat" or "text_completion". The names in `headers` are in lower case."""
        return RequestRecord(self, request_id, operation, model, headers, key_name)

    def log(self, fields: Mapping[str, Any]) -> None:
        """Writes one line of JSON, with the time, and without the fields that are None."""
        if self._log_requests:
            line = {"time": datetime.now(UTC).isoformat(timespec="milliseconds")}
            for name, value in fields.items():
                if value is not None:
                    line[name] = value[:_LONGEST_QUOTE] if isinstance(value, str) else value
            logger.info(json.dumps(line))

    async def close(self) -> None:
        if self._provider:
            await asyncio.to_thread(self._provider.shutdown)


class RequestRecord:
    """What happened to one HTTP request, which may hold several prompts. Times are those of `time.monotonic`."""

    def __init__(
        self, telemetry: Telemetry, id: str, operation: str, model: str, headers: Mapping[str, str], key_name: str
    ) -> None:
        self.admitted = False  # the backend has taken one of its prompts, and so takes them all
        self.usage = telemetry.counts.keys[key_name]
        self._key_name, self._pending_tokens = key_name, 0
        self.seconds: dict[str, float] = {}  # of the stages that the ingress measures itself
        self.replica: str | None = None
        self.failovers = 0
        self.began = time.monotonic()
        self.counts = telemetry.counts
        self._telemetry = telemetry
        self._id, self._operation, self._model = id, operation, model
        self._request_id = headers.get("x-request-id", "")[:_LONGEST_QUOTE] or None
        self._caller = {name: headers[name] for name in ("traceparent", "tracestate") if name in headers}
        self._spans: list[tuple[str, float, float, dict[str, Any]]] = []
        self._prompts: list[PromptRecord] = []
        self._adapter: AdapterUsage | None = None
        self._ended = False

    def use_adapter(self, name: str) -> None:
        """Logs, traces and counts the request under this adapter's name."""
        self._model, self._adapter = name, self.counts.adapters.of(name)
        self._adapter.open_requests += 1

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        start = time.monotonic()
        try:
            yield
        finally:
            self.add_span(name, start, time.monotonic(), {})

    def add_span(self, name: str, start: float, end: float, attributes: dict[str, Any]) -> None:
        self._spans.append((name, start, end, attributes))
        self.seconds.setdefault(name, end - start)

    def expect_prompt_tokens(self, tokens: int) -> None:
        """Charges the key for prompts that are about to run. See `end` for what is given back."""
        self._pending_tokens += tokens
        self.usage.pending_tokens += tokens

    def count_prompt_tokens(self, tokens: int) -> None:
        self.expect_prompt_tokens(-min(tokens, self._pending_tokens))
        self.usage.prompt_tokens += tokens

    def add_prompt(self, request: Request) -> "PromptRecord":
        """The backend calls this once for each prompt of the request."""
        self._prompts.append(PromptRecord(self, request))
        return self._prompts[-1]

    def end(self, status: int, error: BaseException | None = None) -> None:
        """`status` is the request's outcome, even if a stream has already sent a 200. Later calls do nothing."""
        if self._ended:
            return
        self._ended, now = True, time.monotonic()
        self.counts.statuses[str(status)] += 1
        self.usage.requests += 1
        self.usage.refusals += status == 429
        if status < 500:  # an engine worked on these, although their caller left or was refused before any token
            for prompt in self._prompts:
                if prompt.reached_engine and not prompt.report:
                    self.count_prompt_tokens(prompt.prompt_tokens)
        self.expect_prompt_tokens(-self._pending_tokens)
        if status == 200:
            self.counts.duration.add(now - self.began)
        unfinished = sum(prompt.params.n - len(prompt.finish_reasons) for prompt in self._prompts)
        if status != 429:
            self.counts.vllm.finished["error" if error else "abort"] += unfinished
        # An error's message may quote the prompt or a URL, so only its kind and its field are recorded.
        summary = self._summary(status, error, now)
        if self._adapter:
            self._adapter.end(status, summary["prompt_tokens"], summary["output_tokens"], summary["first_token_s"])
        if self._telemetry.tracer:
            summary["trace_id"] = self._export(self._telemetry.tracer, summary, now)
        self._telemetry.log(summary)
        self._prompts.clear()  # they refer back to this record

    def _summary(self, status: int, error: BaseException | None, now: float) -> dict[str, Any]:
        prompts = self._prompts
        reports = [prompt.report for prompt in prompts if prompt.report]
        first_token_at = min((prompt.first_token_at for prompt in prompts if prompt.report), default=None)
        return {
            "id": self._id,
            "request_id": self._request_id,
            "operation": self._operation,
            "model": self._model,
            "key_name": self._key_name or None,
            "status": status,
            "error": type(error).__name__ if error else None,
            "param": getattr(error, "param", None) or None,
            "replica": self.replica,
            "failovers": self.failovers,
            "prompt_tokens": sum(prompt.prompt_tokens for prompt in prompts),
            "cached_tokens": sum(report.cached_tokens for report in reports),
            "output_tokens": sum(prompt.output_tokens for prompt in prompts),
            "media": sum(prompt.media for prompt in prompts),
            "cached_media": sum(sum(report.cached_media) for report in reports),
            "finish_reasons": [reason for prompt in prompts for reason in prompt.finish_reasons],
            "queue_s": round(max(prompt.queue_s for prompt in prompts), 4) if reports else None,
            "first_token_s": None if first_token_at is None else round(first_token_at - self.began, 4),
            "duration_s": round(now - self.began, 4),
        }

    def _export(self, tracer: trace.Tracer, summary: dict[str, Any], now: float) -> str:
        epoch_ns = time.time_ns() - time.monotonic_ns()
        attributes = {
            "gen_ai.operation.name": self._operation,
            "gen_ai.provider.name": "vl-serve",
            "gen_ai.request.model": self._model,
            "gen_ai.response.model": self._model,
            "gen_ai.response.id": self._id,
            "gen_ai.response.finish_reasons": summary["finish_reasons"],
            "gen_ai.usage.input_tokens": summary["prompt_tokens"],
            "gen_ai.usage.cache_read.input_tokens": summary["cached_tokens"],
            "gen_ai.usage.output_tokens": summary["output_tokens"],
            "http.response.status_code": summary["status"],
            "http.request.header.x-request-id": self._request_id and [self._request_id],
            "vl_serve.failovers": self.failovers,
        }
        if self._prompts:
            params = self._prompts[0].params
            attributes |= {f"gen_ai.request.{name}": getattr(params, name) for name in _PARAMS}
            attributes["gen_ai.request.choice.count"] = params.n
        if summary["status"] >= 400:
            attributes["error.type"] = summary["error"] or str(summary["status"])
        root = tracer.start_span(
            f"{self._operation} {self._model}",
            TraceContextTextMapPropagator().extract(self._caller),
            trace.SpanKind.SERVER,
            {key: value for key, value in attributes.items() if value is not None},
            start_time=epoch_ns + int(self.began * 1e9),
        )
        if summary["status"] >= 500:
            root.set_status(trace.StatusCode.ERROR)
        parent = trace.set_span_in_context(root)
        for name, start, end, details in [
            *self._spans,
            *(span for prompt in self._prompts for span in prompt.stages()),
        ]:
            child = tracer.start_span(name, parent, attributes=details, start_time=epoch_ns + int(start * 1e9))
            child.end(epoch_ns + int(end * 1e9))
        root.end(epoch_ns + int(now * 1e9))
        return trace.format_trace_id(root.get_span_context().trace_id)


@dataclass(slots=True)
class _ChoiceProgress:
    first_at: float
    latest_at: float
    tokens: int = 0


class PromptRecord:
    """The timings and token counts of one prompt, across every replica that runs it."""

    def __init__(self, record: RequestRecord, request: Request) -> None:
        self.params = request.params
        self.prompt_tokens, self.media = len(request.prompt.token_ids), len(request.prompt.media)
        self.output_tokens = 0
        self.reached_engine = False
        self.finish_reasons: list[str] = []
        self.report: Report | None = None  # the first
        self.first_token_at = self.queue_s = 0.0
        self._record = record
        self._inter_token = record.counts.inter_token
        self._vllm = record.counts.vllm
        self._vllm_inter_token = self._vllm.histograms["inter_token_latency_seconds"]
        self._choices: dict[int, _ChoiceProgress] = {}  # those that have begun
        self._routing_since = time.monotonic()

    def placed(self, replica: str) -> None:
        now = time.monotonic()
        self._record.replica, self.reached_engine = replica, True
        self._record.add_span("route", self._routing_since, now, {"vl_serve.replica": replica})
        if not self.report:
            self.queue_s += now - self._routing_since

    def failed_over(self) -> None:
        self._record.failovers += 1
        self._routing_since = time.monotonic()

    def charge_output(self, tokens: int) -> None:
        """Charges the key for tokens that were generated, whether or not its client reads them."""
        self._record.usage.output_tokens += tokens

    def observe(self, updates: list[Update], now: float) -> None:
        for update in updates:
            tokens = len(update.token_ids)
            self.output_tokens += tokens
            if choice := self._choices.get(update.index):
                if tokens:
                    self._inter_token.add(gap := (now - choice.latest_at) / tokens, tokens)
                    self._vllm_inter_token.add(gap, tokens)
            else:
                choice = self._choices[update.index] = _ChoiceProgress(now, now)
                self._vllm.observe(time_to_first_token_seconds=now - self._record.began)
            if update.report and not self.report:
                self.report, self.first_token_at = update.report, now
                self._record.count_prompt_tokens(self.prompt_tokens)
                self.queue_s += update.report.timings.queue
                self._record.counts.first_token.add(now - self._record.began)
                self._record.counts.queue.add(self.queue_s)
            choice.latest_at, choice.tokens = now, choice.tokens + tokens
            if update.finish_reason:
                self.finish_reasons.append(update.finish_reason)
                self._count_as_vllm_does(choice, update.finish_reason)

    def _count_as_vllm_does(self, choice: _ChoiceProgress, finish_reason: str) -> None:
        timings, vllm = self.report.timings if self.report else Timings(), self._vllm
        prefill_s, decode_s = timings.preprocess + timings.encoder + timings.prefill, choice.latest_at - choice.first_at
        vllm.finished[finish_reason] += 1
        vllm.observe(
            e2e_request_latency_seconds=choice.latest_at - self._record.began,
            request_queue_time_seconds=self.queue_s,
            request_prefill_time_seconds=prefill_s,
            request_decode_time_seconds=decode_s,
            request_inference_time_seconds=prefill_s + decode_s,
            request_prompt_tokens=self.prompt_tokens,
            request_generation_tokens=choice.tokens,
            request_params_max_tokens=self.params.max_tokens or 0,
        )
        if choice.tokens > 1:
            vllm.observe(request_time_per_output_token_seconds=decode_s / (choice.tokens - 1))
        if len(self.finish_reasons) == self.params.n:
            longest = max(each.tokens for each in self._choices.values())
            vllm.observe(request_params_n=self.params.n, request_max_num_generation_tokens=longest)

    def stages(self) -> Iterator[tuple[str, float, float, dict[str, Any]]]:
        """A span for each of the engine's stages. They have their measured lengths, and are laid end to end."""
        if not self.report:
            return
        timings, end = self.report.timings, self.first_token_at
        media = {"vl_serve.media": self.media, "vl_serve.cached_media": sum(self.report.cached_media)}
        yield (
            "decode",
            end,
            max(choice.latest_at for choice in self._choices.values()),
            {"gen_ai.usage.output_tokens": self.output_tokens},
        )
        for name, seconds, details in (
            ("prefill", timings.prefill, {"gen_ai.usage.cache_read.input_tokens": self.report.cached_tokens}),
            ("encode", timings.encoder, media),
            ("preprocess", timings.preprocess, media),
            ("queue", timings.queue, {}),
        ):
            if self.media or details is not media:
                yield name, end - seconds, end, details
            end -= seconds


def _tracer_provider() -> Any:
    """None unless the standard variables ask for OTLP: the SDK's default would post to a collector nobody named."""
    variable = os.environ.get
    endpoint = variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT") or variable("OTEL_EXPORTER_OTLP_ENDPOINT")
    exporters = variable("OTEL_TRACES_EXPORTER") or ("otlp" if endpoint else "none")
    if "otlp" not in exporters or variable("OTEL_SDK_DISABLED", "").lower() == "true":
        return None
    from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

    exporter: SpanExporter
    protocol = variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or variable("OTEL_EXPORTER_OTLP_PROTOCOL")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as grpc

        exporter = grpc.OTLPSpanExporter()
    elif not protocol or protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as http

        exporter = http.OTLPSpanExporter()
    else:
        raise StartupError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc (got {protocol!r}).")
    resource = Resource.create({SERVICE_NAME: "vl-serve"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider
