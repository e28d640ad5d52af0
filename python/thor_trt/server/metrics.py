"""What Prometheus reads at /metrics."""

from __future__ import annotations

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from thor_trt.chat.language_model import LanguageModel

_GAUGES = {
    "running": "Requests that have a slot.",
    "waiting": "Requests that wait for a slot.",
    "free_slots": "How many more requests could run now.",
    "cached_tokens": "Tokens in the slots that are idle.",
}
_TOTALS = {
    "prompt_tokens": "Tokens in prompts.",
    "reused_tokens": "Tokens in prompts that the prefix cache held.",
    "generated_tokens": "Tokens in answers.",
    "steps": "Decode steps.",
    "drafted_tokens": "Tokens that speculation guessed.",
    "accepted_drafts": "Tokens in answers that speculation guessed.",
    "host_seconds": "Time spent starting steps and handing out their tokens.",
}
_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics(Collector):
    def __init__(self, model: LanguageModel) -> None:
        self._model, self.registry = model, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self._errors = Counter(
            "thor_trt_errors", "Requests that failed.", ["status"], registry=self.registry
        )
        self.first_token = Histogram(
            "thor_trt_first_token_seconds",
            "From a request until its first token, with its time in the queue.",
            buckets=_SECONDS,
            registry=self.registry,
        )

    def counted(self, error: Response) -> Response:
        self._errors.labels(error.status_code).inc()
        return error

    def collect(self) -> Iterator[Metric]:
        counters = self._model.counters()
        for family, names in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _TOTALS):
            for name, meaning in names.items():
                yield family(f"thor_trt_{name}", meaning, getattr(counters, name))
