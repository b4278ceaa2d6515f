"""The names of the ladder's rungs, and the options that each takes."""

from collections.abc import Mapping
from typing import Any

from ...config.loader import suggest
from ...config.settings import ModelSettings
from ...errors import ConfigError

GPU_RUNGS = ("tensorrt", "cuda")
_SUFFIX = "ExecutionProvider"
_PROVIDERS = {
    "tensorrt": "Tensorrt",
    "cuda": "CUDA",
    "cpu": "CPU",
    "openvino": "OpenVINO",
    "migraphx": "MIGraphX",
    "coreml": "CoreML",
    "directml": "Dml",
    "onednn": "Dnnl",
    "xnnpack": "Xnnpack",
    "cann": "CANN",
}
_OTHER_NAMES = {"gpu": "cuda", "trt": "tensorrt", "dml": "directml", "dnnl": "onednn"}
_REMOVED = {"rocm": "use migraphx", "armnn": "use cpu or xnnpack", "acl": "use cpu or xnnpack"}

# Several providers ignore an option that they do not know, and an absent provider never sees its options at all.
_UNTYPED_OPTIONS = {
    "cpu": "",
    "openvino": "device_type precision num_of_threads num_streams cache_dir load_config enable_opencl_throttling "
    "enable_qdq_optimizer disable_dynamic_shapes reshape_input model_priority layout",
    "migraphx": "device_id migraphx_fp16_enable migraphx_bf16_enable migraphx_fp8_enable migraphx_int8_enable "
    "migraphx_int8_calibration_table_name migraphx_int8_use_native_calibration_table migraphx_exhaustive_tune "
    "migraphx_mem_limit migraphx_arena_extend_strategy migraphx_model_cache_dir",
    "coreml": "ModelFormat MLComputeUnits RequireStaticInputShapes EnableOnSubgraphs SpecializationStrategy "
    "ProfileComputePlan AllowLowPrecisionAccumulationOnGPU ModelCacheDirectory",
    "directml": "device_id performance_preference device_filter disable_metacommands",
    "onednn": "use_arena",
    "xnnpack": "intra_op_num_threads",
    "cann": "device_id npu_mem_limit arena_extend_strategy enable_cann_graph enable_cann_subgraph dump_graphs "
    "dump_om_model precision_mode op_select_impl_mode optypelist_for_implmode",
}
_Kind = type | tuple[str, ...]
_OPTIONS: dict[str, dict[str, _Kind]] = {
    **{rung: dict.fromkeys(names.split(), object) for rung, names in _UNTYPED_OPTIONS.items()},
    "cuda": {
        "device_id": int,
        "gpu_mem_limit": int,
        "arena_extend_strategy": ("kNextPowerOfTwo", "kSameAsRequested"),
        "cudnn_conv_algo_search": ("EXHAUSTIVE", "HEURISTIC", "DEFAULT"),
        "cudnn_conv_use_max_workspace": bool,
        "cudnn_conv1d_pad_to_nc1d": bool,
        "do_copy_in_default_stream": bool,
        "enable_cuda_graph": bool,
        "fuse_conv_bias": bool,
        "prefer_nhwc": bool,
        "sdpa_kernel": int,
        "tunable_op_enable": bool,
        "tunable_op_tuning_enable": bool,
        "use_tf32": bool,
    },
    "tensorrt": {
        "device_id": int,
        "trt_auxiliary_streams": int,
        "trt_build_heuristics_enable": bool,
        "trt_builder_optimization_level": int,
        "trt_context_memory_sharing_enable": bool,
        "trt_detailed_build_log": bool,
        "trt_dla_core": int,
        "trt_dla_enable": bool,
        "trt_extra_plugin_lib_paths": str,
        "trt_int8_calibration_table_name": str,
        "trt_int8_enable": bool,
        "trt_int8_use_native_calibration_table": bool,
        "trt_layer_norm_fp32_fallback": bool,
        "trt_max_partition_iterations": int,
        "trt_max_workspace_size": int,
        "trt_min_subgraph_size": int,
        "trt_op_types_to_exclude": str,
        "trt_sparsity_enable": bool,
        "trt_tactic_sources": str,
    },
}
_KIND_NAMES: dict[_Kind, str] = {int: "a whole number", bool: "true or false", str: "text"}
_NOT_NEGATIVE = ("device_id", "gpu_mem_limit", "trt_dla_core", "trt_max_workspace_size")
_MANAGED_PREFIXES = ("trt_fp16", "trt_engine_cache", "trt_timing_cache", "trt_profile")


def provider_name(rung: str) -> str:
    """ONNX Runtime's name for a rung."""
    if rung in _PROVIDERS:
        return _PROVIDERS[rung] + _SUFFIX
    if rung in _REMOVED:
        raise ConfigError(f"ONNX Runtime no longer has the {rung} provider; {_REMOVED[rung]}")
    import onnxruntime

    others: dict[str, str] = {
        name.removesuffix(_SUFFIX).lower(): name
        for name in onnxruntime.get_all_providers()
        if name.removesuffix(_SUFFIX) not in _PROVIDERS.values()
    }
    if rung not in others:
        meant = rung.removesuffix(_SUFFIX).lower()
        hint = suggest(_OTHER_NAMES.get(meant, meant), [*_PROVIDERS, *others])
        raise ConfigError(f"unknown provider {rung!r}{hint}; choose from {', '.join(_PROVIDERS)}")
    return others[rung]


def check_providers(settings: ModelSettings) -> None:
    """Refuse a misspelt provider or option, even one that this host would never reach."""
    for rung in (*settings.providers, *settings.provider_options):
        provider_name(rung)
    for rung, options in settings.provider_options.items():
        if rung in _OPTIONS:
            for name, value in options.items():
                _check_option(rung, name, value)


def chosen_device(settings: ModelSettings, rung: str) -> int:
    """A GPU chosen for one of the two GPU rungs holds for the other too."""
    tables = (settings.provider_options.get(name, {}) for name in (rung, *GPU_RUNGS) if name in GPU_RUNGS)
    return next((int(table["device_id"]) for table in tables if "device_id" in table), 0)


def as_provider_options(rung: str, options: Mapping[str, Any]) -> dict[str, str]:
    """Options as text. Providers disagree on how to spell a boolean."""
    words = {"tensorrt": ("False", "True"), "openvino": ("false", "true"), "directml": ("False", "True")}
    spelling = words.get(rung, ("0", "1"))
    return {name: spelling[value] if isinstance(value, bool) else str(value) for name, value in options.items()}


def _check_option(rung: str, name: str, value: Any) -> None:
    key = f"provider_options.{rung}.{name}"
    kind = _OPTIONS[rung].get(name)
    if name.startswith(_MANAGED_PREFIXES):
        raise ConfigError(f"{key} follows from precision, max_batch_size and cache_dir; set those instead")
    if kind is None:
        known = ", ".join(_OPTIONS[rung]) or "none"
        raise ConfigError(f"unknown option {key}{suggest(name, _OPTIONS[rung]) or f'; {rung} takes: {known}'}")
    if isinstance(kind, tuple):
        if value not in kind:
            raise ConfigError(f"{key} must be one of {', '.join(kind)} (got {value!r})")
    elif kind is not object and type(value) is not kind:
        raise ConfigError(f"{key} must be {_KIND_NAMES[kind]} (got {value!r})")
    elif kind is int and name in _NOT_NEGATIVE and value < 0:
        raise ConfigError(f"{key} cannot be negative (got {value})")
