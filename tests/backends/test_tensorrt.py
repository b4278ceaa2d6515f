"""TensorRT's options."""

import pytest

from app.backends.ort import tensorrt
from app.backends.ort.providers import as_provider_options
from app.backends.plan import Plan
from app.config.loader import load_settings
from app.models.loader import load_model

from ..support import write_colour_model


@pytest.fixture
def plan_for(tmp_path):
    def make(batch="n", gain=10.0, **options):
        model = load_settings(model=write_colour_model(tmp_path / "model.onnx", batch, gain=gain), **options).models[0]
        return Plan(spec=load_model(model, tmp_path), settings=model, cache_dir=tmp_path, rung="tensorrt", half=True)

    return make


def test_it_gets_fp16_profiles_and_caches_in_its_own_spelling(plan_for, tmp_path):
    plan = plan_for(max_batch_size=16, provider_options={"tensorrt": {"trt_dla_enable": True, "trt_dla_core": 1}})
    assert as_provider_options("tensorrt", tensorrt.provider_options(plan.but(build_dir=tmp_path))) == {
        "trt_dla_enable": "True",
        "trt_dla_core": "1",
        "trt_fp16_enable": "True",
        "trt_engine_cache_enable": "True",
        "trt_engine_cache_path": str(tmp_path),
        "trt_timing_cache_enable": "True",
        "trt_timing_cache_path": str(tmp_path),
        "trt_profile_min_shapes": "input:1x3x32x32",
        "trt_profile_opt_shapes": "input:16x3x32x32",
        "trt_profile_max_shapes": "input:16x3x32x32",
    }
    assert "trt_profile_min_shapes" not in tensorrt.provider_options(plan_for(batch=4))
