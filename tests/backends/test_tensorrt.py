"""TensorRT's options and engine folders. The build itself is a stand-in, since TensorRT has not been run."""

import pytest

from app.backends import choose
from app.backends.check_process import Report
from app.backends.ort import tensorrt
from app.backends.ort.providers import as_provider_options
from app.backends.plan import Plan
from app.config.loader import load_settings
from app.gpu.driver import Driver, Gpu
from app.models.loader import load_model

from ..support import write_colour_model


@pytest.fixture
def plan_for(tmp_path):
    def make(batch="n", gain=10.0, **options):
        model = load_settings(model=write_colour_model(tmp_path / "model.onnx", batch, gain=gain), **options).models[0]
        return Plan(spec=load_model(model, tmp_path), settings=model, cache_dir=tmp_path, rung="tensorrt", half=True)

    return make


@pytest.fixture
def builds(monkeypatch):
    builds = []

    def build(plan):
        builds.append(plan)
        (plan.engine_dir / "model.engine").write_text("an engine")
        return Report(outcome="passed")

    monkeypatch.setattr(choose, "run_trial", build)
    monkeypatch.setattr(choose, "driver", lambda: Driver((Gpu("A", "9.0", 1),), (13, 0), "580"))
    return builds


def test_it_gets_fp16_profiles_and_caches_in_its_own_spelling(plan_for, tmp_path):
    plan = plan_for(max_batch_size=16, provider_options={"tensorrt": {"trt_dla_enable": True, "trt_dla_core": 1}})
    assert as_provider_options("tensorrt", tensorrt.provider_options(plan.but(engine_dir=tmp_path))) == {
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


def test_an_engine_is_built_once_and_again_whenever_it_could_be_stale(plan_for, builds, monkeypatch):
    def engine_dir(**changes):
        return choose.choose_plan(plan_for(**changes), may_build=True)[0].engine_dir

    first = engine_dir()
    assert choose.choose_plan(plan_for(), may_build=False)[0].engine_dir == first
    assert len(builds) == 1
    others = [
        engine_dir(gain=11.0),
        engine_dir(max_batch_size=4),
        engine_dir(precision="fp16"),
        engine_dir(provider_options={"tensorrt": {"trt_sparsity_enable": True}}),
    ]
    monkeypatch.setattr(choose, "driver", lambda: Driver((Gpu("B", "8.0", 1),), (13, 0), "580"))
    assert len({first, *others, engine_dir()}) == len(builds) == 6


def test_a_damaged_engine_is_built_again(plan_for, builds):
    engine = choose.choose_plan(plan_for(), may_build=True)[0].engine_dir / "model.engine"
    engine.write_text("an eng")
    choose.choose_plan(plan_for(), may_build=True)
    assert (len(builds), engine.read_text()) == (2, "an engine")
