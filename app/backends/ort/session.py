"""Opening an ONNX Runtime session on exactly the provider that was asked for."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime

from ...core.failures import describe
from ...core.host import available_cpus
from ...errors import ConfigError, ProviderError
from ..backend import REASON_IS_LOGGED
from ..plan import Plan

Session = Any

_LOG_LEVELS = ("verbose", "info", "warning", "error", "fatal")
# These do arithmetic on shapes, which ONNX Runtime leaves to the CPU on purpose.
_SHAPE_OPERATORS = frozenset(
    {"Shape", "Gather", "Unsqueeze", "Squeeze", "Concat", "Slice", "Cast", "Mul", "Div", "Add", "Sub", "Equal", "Where"}
)


def open_session(plan: Plan, model: Path, providers: Mapping[str, Mapping[str, str]]) -> Session:
    """Open a session on the first of `providers`. Any other takes the operators that the first cannot run."""
    session = onnxruntime.InferenceSession(
        str(model),
        _session_options(plan),
        providers=list(providers.items()),
        # Its own fallback prints to standard output, drops our options and tells nobody.
        enable_fallback=False,
    )
    provider = next(iter(providers))
    if provider not in session.get_providers():
        raise ProviderError(f"ONNX Runtime could not start {provider}; {REASON_IS_LOGGED}")
    return session


def placement_notes(session: Session, plan: Plan) -> list[str]:
    """Say which part of the model another provider runs. A provider that runs none of it has failed."""
    if plan.rung == "cpu" or not hasattr(session, "get_provider_graph_assignment_info"):
        return []
    provider = session.get_providers()[0]
    parts = session.get_provider_graph_assignment_info()
    if parts and all(part.ep_name != provider for part in parts):
        raise ProviderError(f"{provider} took none of this model's operators; {REASON_IS_LOGGED}")
    elsewhere = Counter(
        f"{node.op_type} on {part.ep_name.removesuffix('ExecutionProvider')}"
        for part in parts
        if part.ep_name != provider
        for node in part.get_nodes()
        if node.op_type not in _SHAPE_OPERATORS
    )
    listed = ", ".join(f"{count} {where}" for where, count in elsewhere.most_common(6))
    return [f"part of the model does not run on {plan.rung}: {listed}"] if elsewhere else []


def _session_options(plan: Plan) -> Any:
    settings = plan.settings.session
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _LOG_LEVELS.index(settings.log_level)
    onnxruntime.set_default_logger_severity(options.log_severity_level)
    level = "DISABLE_ALL" if settings.optimization == "disabled" else f"ENABLE_{settings.optimization.upper()}"
    options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, f"ORT_{level}")
    options.execution_mode = getattr(onnxruntime.ExecutionMode, f"ORT_{settings.execution_mode.upper()}")
    # Left at 0, the pool ignores a container's quota and pins threads outside our affinity.
    options.intra_op_num_threads = settings.intra_op_threads or (1 if plan.tuned else available_cpus())
    options.inter_op_num_threads = settings.inter_op_threads or min(2, available_cpus())
    # The cores are shared with the decoders: a thread that loses its core must not leave the others spinning for it.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.add_session_config_entry("session.dynamic_block_base", "4")
    # On a GPU a memory pattern keeps a second copy of the activations for every batch size. DirectML forbids it.
    options.enable_mem_pattern = not plan.on_gpu and plan.rung != "directml"
    if plan.rung != "cpu":
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    for library in settings.custom_op_libraries:
        try:
            options.register_custom_ops_library(str(library))
        except Exception as error:
            raise ConfigError(f"cannot load {library} of session.custom_op_libraries: {describe(error)}") from None
    return options
