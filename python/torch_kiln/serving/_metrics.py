"""What the server reports to Prometheus."""

from __future__ import annotations

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = [step * 10.0**power for power in range(-3, 2) for step in (1, 2.5, 5)]
_ROWS = [2**power for power in range(11)]


class Metrics:
    def __init__(self, model: str) -> None:
        self.registry = CollectorRegistry()
        self._model = model
        self._requests = Counter(
            "kiln_requests", "Inference requests.", ["model", "code"], registry=self.registry
        )
        self._seconds = self._histogram("kiln_request_seconds", "Until the answer.", _SECONDS)
        self.batch_rows = self._histogram("kiln_batch_rows", "In each batch that ran.", _ROWS)
        self.batch_seconds = self._histogram(
            "kiln_batch_seconds", "From sending a batch to its answer.", _SECONDS
        )
        self.pending = self._gauge("kiln_pending_requests", "Accepted and not yet answered.")
        self.replicas = self._gauge("kiln_ready_replicas", "Replicas that are running.")
        self.lost = Counter(
            "kiln_lost_batches", "Whose replica ended.", ["model"], registry=self.registry
        ).labels(model)

    def answered(self, status: int, seconds: float) -> None:
        self._requests.labels(self._model, status).inc()
        if status == 200:
            self._seconds.observe(seconds)

    def _histogram(self, name: str, text: str, buckets: list[float]) -> Histogram:
        family = Histogram(name, text, ["model"], registry=self.registry, buckets=buckets)
        return family.labels(self._model)

    def _gauge(self, name: str, text: str) -> Gauge:
        return Gauge(name, text, ["model"], registry=self.registry).labels(self._model)
