import contextlib

import pytest

from app.config_loader import load_settings
from app.errors import ConfigError
from app.jobs.evaluation.dataset import match_photos, read_photos
from app.jobs.evaluation.search import RecipeSearch
from app.jobs.evaluation.text import describe_finding
from app.models.loader import load_model
from app.runtime import Runtime

from .labelled import write_linear_model, write_palette_classes, write_palette_model

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


@pytest.fixture
def find(tmp_path):
    def find(model, photos, sample=200):
        settings = load_settings(model=model, cache_dir=tmp_path / "cache", providers="cpu")
        spec = load_model(settings.models[0], settings.cache_dir)
        with contextlib.closing(Runtime(spec, settings.models[0], settings.cache_dir, raw_input=True)) as runtime:
            dataset = match_photos(read_photos(photos), spec, runtime.classes)
            return RecipeSearch(runtime, spec, settings, dataset, sample).run(lambda done: None)

    return find


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_palette_classes(tmp_path_factory.mktemp("palette"))


@pytest.mark.parametrize(
    "recipe",
    [
        {"channels": "rgb", "scale": 1 / 255, **IMAGENET},
        {"channels": "bgr", "scale": 1 / 255, "mean": (0.5,) * 3, "std": (0.5,) * 3},
        {"channels": "bgr", "scale": 1, "mean": (103.939, 116.779, 123.68), "std": (1,)},
        {"channels": "rgb", "scale": 1, "mean": (0,), "std": (1,)},
        {"channels": "bgr", "scale": 1 / 255, "mean": (0,), "std": (1,)},
    ],
)
def test_the_channel_order_and_normalisation_are_recovered(find, photos, tmp_path, recipe):
    finding = find(write_palette_model(tmp_path / "bare.onnx", **recipe), photos)
    assert finding.recipe.model_dump(include=set(recipe)) == recipe
    assert finding.ranking[0].top1 == 1


@pytest.mark.parametrize("ending", ["softmax", "spelt_out"])
def test_probabilities_get_no_second_softmax_even_with_a_fixed_batch(find, photos, tmp_path, ending):
    plain = find(write_palette_model(tmp_path / "plain.onnx", **IMAGENET), photos)
    finding = find(write_palette_model(tmp_path / "bare.onnx", **IMAGENET, batch=3, ending=ending), photos)
    assert finding.activation == "none"
    assert finding.ranking[0].log_loss == pytest.approx(plain.ranking[0].log_loss, abs=1e-4)


def test_hopeless_candidates_stop_early_and_the_rest_share_all_photos(find, photos, tmp_path):
    finding = find(write_palette_model(tmp_path / "bare.onnx", **IMAGENET), photos, sample=20)
    assert {standing.photos for standing in finding.ranking} == {20}
    losses = [standing.log_loss for standing in finding.ranking]
    assert losses == sorted(losses)
    assert len(finding.dropped) >= 8
    assert all(standing.photos < 20 for standing in finding.dropped)


def test_crops_that_see_the_same_picture_are_too_close_to_tell_apart(find, photos, tmp_path):
    text = "\n".join(describe_finding(find(write_palette_model(tmp_path / "bare.onnx"), photos)))
    assert "Crop: too close to tell apart" in text
    assert "Channel order and normalisation: clear" in text


def test_a_crop_wins_where_the_edges_mislead(find, tmp_path):
    finding = find(write_palette_model(tmp_path / "bare.onnx"), write_palette_classes(tmp_path / "wide", margin=24))
    assert finding.recipe.resize == "short_side"
    assert all(rival.candidate.crop.resize == "short_side" for rival in finding.ranking if rival.too_close)


def test_a_model_that_only_guesses_gets_no_recipe(find, photos, tmp_path):
    with pytest.raises(ConfigError, match="no recipe does better than guessing"):
        find(write_linear_model(tmp_path / "blind.onnx", [[0, 0, 0, 0, 0, 0.01]] * 3), photos)
