"""OpenTelemetry traces, set up by its standard variables. With none set, nothing of it is imported or run."""

import logging
import os
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import ConfigError, install_command
from ..version import VERSION

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import SpanExporter

logger = logging.getLogger(__name__)

_SWITCHES = ("OTEL_TRACES_EXPORTER", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT")
_TRACED_FIELDS = ("request_id", "model", "model_hash", "images", "error")
_KNOWN_METHODS = "CONNECT,DELETE,GET,HEAD,OPTIONS,PATCH,POST,PUT,QUERY,TRACE"
_CLIENT_LEFT = 499


class Span(NamedTuple):
    name: str
    attributes: Mapping[str, str | int]


def http_span(scope: Mapping[str, Any], route: str | None, status: int) -> Span:
    """Describe an ASGI request by OpenTelemetry's conventions for HTTP servers."""
    name = method = scope["method"]
    attributes = {
        "http.request.method": method,
        "url.scheme": scope.get("scheme", "http"),
        "url.path": scope["path"],
        "network.protocol.version": scope["http_version"],
    }
    known = os.environ.get("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS") or _KNOWN_METHODS
    if method not in map(str.strip, known.split(",")):
        name = "HTTP"
        attributes |= {"http.request.method": "_OTHER", "http.request.method_original": method}
    if route:
        attributes["http.route"] = route = scope.get("root_path", "") + route
        name = f"{name} {route}"
    if status != _CLIENT_LEFT:
        attributes["http.response.status_code"] = status
    return Span(name, attributes)


class Tracer:
    """A tracer writes a request's spans once it has been answered, from the times that are taken anyway."""

    def __init__(self, provider: "TracerProvider", *, owned: bool) -> None:
        from opentelemetry import propagate, trace

        self._api, self._extract = trace, propagate.extract
        self._provider, self._owned = provider, owned
        self._tracer = provider.get_tracer("onnx_classify", VERSION)

    def record(
        self,
        described: Span,
        headers: Mapping[bytes, bytes],
        fields: Mapping[str, Any],
        started: float,
        submitted: float,
        engine_seconds: tuple[float, float, float] | None,
    ) -> str:
        """Write the spans, and return the trace's id. `fields` are the log's, and moments are `perf_counter`'s."""
        api, now = self._api, time.time_ns()
        origin = now - int(time.perf_counter() * 1e9)
        attributes = {f"classify.{key}": fields[key] for key in _TRACED_FIELDS if fields[key] is not None}
        attributes |= described.attributes
        # By the conventions, a request that the server rightly refuses is no error of the server's.
        if failed := fields["status"] >= 500:
            attributes["error.type"] = fields["error"] or str(fields["status"])
        # A program that mounts the app may have begun the request's span already.
        inside = api.get_current_span().get_span_context().is_valid
        carrier = {key.decode("latin-1"): value.decode("latin-1") for key, value in headers.items()}
        parent, kind = (None, api.SpanKind.INTERNAL) if inside else (self._extract(carrier), api.SpanKind.SERVER)
        span = self._tracer.start_span(described.name, parent, kind, attributes, start_time=origin + int(started * 1e9))
        if engine_seconds and span.is_recording():
            context, start = api.set_span_in_context(span), origin + int(submitted * 1e9)
            for stage, seconds in zip(("queue", "decode", "inference"), engine_seconds, strict=True):
                child = self._tracer.start_span(stage, context, start_time=start)
                child.end(start := start + int(max(seconds, 0) * 1e9))
        if failed:
            span.set_status(api.StatusCode.ERROR)
        span.end(now)
        return f"{span.get_span_context().trace_id:032x}"

    def close(self) -> None:
        """Send the last spans, and wait until they have gone."""
        if self._owned:
            self._provider.shutdown()


def open_tracer(*, warn: bool = True) -> Tracer | None:
    """Return a tracer if one is asked for. A failure only warns, since a cluster may set the variables for all."""
    if sdk := sys.modules.get("opentelemetry.sdk.trace"):
        from opentelemetry.trace import get_tracer_provider

        if isinstance(provider := get_tracer_provider(), sdk.TracerProvider):
            return Tracer(provider, owned=False)
    exporters = _variable("OTEL_TRACES_EXPORTER") or "otlp"
    if not any(map(_variable, _SWITCHES)) or exporters == "none" or _variable("OTEL_SDK_DISABLED") == "true":
        return None
    try:
        return Tracer(_open_provider(exporters.split(",")), owned=True)
    except (ImportError, ConfigError, ValueError) as error:
        if warn:
            cause = f"run {install_command('otel')}" if isinstance(error, ImportError) else error
            logger.warning("the OTEL_* variables ask for traces, but none will be sent: %s", cause)
        return None


def _open_provider(exporters: list[str]) -> "TracerProvider":
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    ours = Resource.create({"service.name": "onnx-classify", "service.version": VERSION})
    provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()))
    for exporter in [_open_exporter(name.strip()) for name in exporters]:
        provider.add_span_processor(BatchSpanProcessor(exporter))
    return provider


def _open_exporter(name: str) -> "SpanExporter":
    from importlib.metadata import entry_points

    if name == "otlp":
        protocol = _variable("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("OTEL_EXPORTER_OTLP_PROTOCOL")
        if protocol not in ("", "http/protobuf", "grpc"):
            raise ConfigError(f"the protocol must be http/protobuf or grpc, not {protocol!r}")
        name = "otlp_proto_grpc" if protocol == "grpc" else "otlp_proto_http"
    for entry in entry_points(group="opentelemetry_traces_exporter", name=name):
        exporter: SpanExporter = entry.load()()
        return exporter
    raise ConfigError(f"the exporter {name!r} is not installed; for otlp, run {install_command('otel')}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
