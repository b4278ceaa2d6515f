"""Our converters, recipes and exports against PyTorch, timm and transformers themselves. Needs the export extra."""

import json
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

from onnx_classify.config.settings import ModelSettings
from onnx_classify.core.recipe import Recipe
from onnx_classify.errors import ModelError
from onnx_classify.models.convert import resnet
from onnx_classify.models.model_loader import load_model
from onnx_classify.models.publishers import processors
from onnx_classify.preprocess import fit, to_tensor

from ..support import COFFEE, SAMPLE, run_classify
from .checkpoints import edit_json

# These libraries warn about their own use of each other.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported here, so that collecting the fast tests does not wait for PyTorch."""
    global torch, timm, transformers
    with warnings.catch_warnings(action="ignore"):
        torch, timm, transformers = (
            pytest.importorskip(name, reason="the export extra is not installed")
            for name in ("torch", "timm", "transformers")
        )


@pytest.fixture(scope="module")
def photos():
    cat, coffee = Image.open(SAMPLE).convert("RGB"), Image.open(COFFEE).convert("RGB")
    return [cat, coffee.rotate(90, expand=True), cat.crop((0, 0, 333, 299)), cat.resize((41, 57))]


def trained(network):
    """Fresh networks have zeros and ones in places that would hide a converter's mistake."""
    torch.manual_seed(0)
    for name, tensor in network.state_dict().items():
        if name.endswith("running_var") or (tensor.ndim == 1 and name.endswith("weight")):
            tensor.uniform_(0.5, 1.5)
        elif tensor.is_floating_point():
            tensor.normal_(0, tensor[0].numel() ** -0.5 if tensor.ndim in (2, 4) else 0.2)
    return network.eval()


def save_timm(network, folder, **options):
    timm.models._hub.save_for_hf(network, folder, safe_serialization=True, **options)
    return folder


def save_transformers(network, folder, processor, **options):
    network.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return folder


def assert_same_logits(folder, network, exported, traces=True):
    spec = load_model(ModelSettings(model=str(folder)), folder.parent / "cache")
    session = onnxruntime.InferenceSession(spec.path, providers=["CPUExecutionProvider"])
    assert session.get_modelmeta().producer_name == ("pytorch" if exported else "onnx-classify")
    # Only dynamo leaves these notes. It would take over, far more slowly, if the tracer missed an import.
    assert not (traces and any(node.metadata_props for node in onnx.load(spec.path).graph.node))
    assert spec.converted
    assert spec.fixed_batch_size is None
    images = torch.randn(5, spec.recipe.channel_count, *spec.recipe.size)
    with torch.no_grad():
        expected = network(images)
    expected = getattr(expected, "logits", expected).numpy()
    (logits,) = session.run(["logits"], {"input": images.numpy()})
    assert np.abs(logits - expected).max() < 1e-4 * np.abs(expected).max()
    return spec


def our_tensor(fields, photo):
    recipe = Recipe(**fields)
    return to_tensor([fit(np.asarray(photo), recipe)], recipe, "float32")[0]


def small_resnet(**changes):
    settings = {"embedding_size": 8, "hidden_sizes": [16, 32, 32], "depths": [2, 1, 2], "num_labels": 7, **changes}
    return trained(transformers.ResNetForImageClassification(transformers.ResNetConfig(**settings)))


def small_vit(**changes):
    settings = {"hidden_size": 24, "num_hidden_layers": 2, "num_attention_heads": 3, "intermediate_size": 40}
    settings |= {"image_size": 32, "patch_size": 8, "num_labels": 7, **changes}
    return trained(transformers.ViTForImageClassification(transformers.ViTConfig(**settings)))


def stretching(height=32, width=32):
    return transformers.ViTImageProcessor(size={"height": height, "width": width}, image_mean=0.5, image_std=0.5)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"layer_type": "basic", "hidden_sizes": [8, 16, 16]},
        {"downsample_in_first_stage": True, "downsample_in_bottleneck": True},
        {"num_channels": 1, "num_labels": 1},
    ],
    ids=str,
)
def test_transformers_resnets_are_converted(tmp_path, changes):
    network = small_resnet(**changes)
    assert_same_logits(save_transformers(network, tmp_path / "m", stretching(45, 37)), network, exported=False)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"qkv_bias": False, "num_hidden_layers": 1, "layer_norm_eps": 0.1},
        {"image_size": [36, 50], "patch_size": [8, 12], "num_channels": 1},
        *({"hidden_act": name} for name in ("gelu_new", "gelu_pytorch_tanh", "relu")),
    ],
    ids=str,
)
def test_vits_are_converted(tmp_path, changes):
    network = small_vit(**changes)
    processor = stretching(*changes.get("image_size", (32, 32)))
    assert_same_logits(save_transformers(network, tmp_path / "m", processor), network, exported=False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sharded_half_precision_weights_are_converted(tmp_path, dtype):
    network = small_vit().to(getattr(torch, dtype))
    folder = save_transformers(network, tmp_path / "m", stretching(), max_shard_size="10KB")
    assert (folder / "model.safetensors.index.json").exists()
    assert_same_logits(folder, network.float(), exported=False)


def test_every_timm_resnet_that_we_claim_is_converted(tmp_path):
    names = [name for name in timm.list_models() if resnet._TIMM_ARCHITECTURES.fullmatch(name)]
    assert {"resnet18", "resnet50d", "resnet26t", "wide_resnet50_2", "resnext50_32x4d"} <= set(names)
    for name in names:
        network = trained(timm.create_model(name, num_classes=4, layers=(2, 1, 1, 1), channels=(32, 32, 64, 64)))
        folder = save_timm(network, tmp_path / name, data_config={"input_size": (3, 70, 52)})
        assert_same_logits(folder, network, exported=False)


def test_a_timm_fine_tune_saved_by_transformers_keeps_its_names(tmp_path):
    original = save_timm(timm.create_model("resnet10t"), tmp_path / "original")
    edit_json(original / "config.json", model_args={})  # transformers cannot take the num_classes in them
    network = transformers.AutoModelForImageClassification.from_pretrained(
        original, num_labels=2, id2label={0: "ant", 1: "bee"}, ignore_mismatched_sizes=True
    )
    trained(network).save_pretrained(tmp_path / "m")
    assert assert_same_logits(tmp_path / "m", network, exported=False).labels == ("ant", "bee")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_convnext", {}),
        ("mobilenetv3_small_050", {"in_chans": 1}),
        ("test_vit", {"img_size": 64}),
        ("resnet10t", {"global_pool": "max"}),
        ("resnet10t", {"act_layer": "silu"}),
    ],
    ids=str,
)
def test_other_timm_networks_are_exported(tmp_path, name, arguments):
    network = trained(timm.create_model(name, num_classes=3, **arguments))
    folder = save_timm(network, tmp_path / "m", model_config={"label_names": ["a", "b", "c"]})
    # The tracer lacks the operator with which this ViT resizes its positions.
    assert assert_same_logits(folder, network, exported=True, traces=name != "test_vit").labels == ("a", "b", "c")


def test_a_resnet_with_another_activation_is_exported_not_approximated(tmp_path):
    network = small_resnet(hidden_act="silu")
    assert_same_logits(save_transformers(network, tmp_path / "m", stretching()), network, exported=True)


def test_a_vit_with_another_activation_is_exported_not_approximated(tmp_path):
    network = small_vit(hidden_act="quick_gelu")
    assert_same_logits(save_transformers(network, tmp_path / "m", stretching()), network, exported=True)


@pytest.fixture
def convnext(tmp_path):
    settings = transformers.ConvNextConfig(
        num_stages=2, hidden_sizes=[8, 16], depths=[1, 1], id2label={0: "ant", 1: "bee", 2: "wasp"}
    )
    network = trained(transformers.ConvNextForImageClassification(settings))
    return save_transformers(network, tmp_path / "m", transformers.ConvNextImageProcessorPil(size=64))


def test_an_exported_convnext_answers_as_its_own_pipeline_does(convnext, tmp_path):
    processor = transformers.ConvNextImageProcessorPil.from_pretrained(convnext)
    expected = transformers.pipeline("image-classification", str(convnext), image_processor=processor)(str(SAMPLE))
    done = run_classify("-m", convnext, "--json", "--full-decode", SAMPLE, env={"CLASSIFY_CACHE_DIR": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    predictions = json.loads(done.stdout)["predictions"]
    assert [each["label"] for each in predictions] == [each["label"] for each in expected]
    assert [each["score"] for each in predictions] == pytest.approx([each["score"] for each in expected], abs=1e-4)


def test_a_network_saved_without_its_processor_is_exported_at_the_recipes_size(convnext, tmp_path):
    (convnext / "preprocessor_config.json").unlink()
    spec = load_model(ModelSettings(model=str(convnext), recipe={"size": [40, 56]}), tmp_path / "cache")
    assert spec.image_input.shape[1:] == (3, 40, 56)


def test_missing_weights_are_not_filled_at_random(convnext, tmp_path):
    from safetensors.numpy import load_file, save_file

    weights = load_file(convnext / "model.safetensors")
    save_file({name: weights[name] for name in weights if name != "classifier.weight"}, convnext / "model.safetensors")
    with pytest.raises(ModelError, match=r"lack classifier\.weight"):
        load_model(ModelSettings(model=str(convnext)), tmp_path / "cache")


@pytest.mark.parametrize(
    "change", [{"model_args": {"checkpoint_path": "weights.pth"}}, {"architecture": "local-dir:elsewhere"}], ids=str
)
def test_a_timm_config_cannot_name_other_files_to_load(tmp_path, change):
    path = save_timm(timm.create_model("test_convnext"), tmp_path / "m") / "config.json"
    edit_json(path, **change)
    with pytest.raises(ModelError, match=r"would load other weights|has no architecture"):
        load_model(ModelSettings(model=str(path.parent)), tmp_path / "cache")


def test_an_export_that_differs_from_pytorch_is_refused(tmp_path):
    from onnx_classify.models.convert.torch_export import check_agreement

    network = trained(timm.create_model("resnet10t", num_classes=3)).requires_grad_(False)
    spec = assert_same_logits(save_timm(network, tmp_path / "m"), network, exported=False)
    shape = (3, *spec.recipe.size)
    check_agreement(network, str(spec.path), shape)
    with pytest.raises(ValueError, match="does not give PyTorch's logits"):
        check_agreement(lambda images: network(images) * 1.01, str(spec.path), shape)


@pytest.mark.parametrize("crop_mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(224, 224), (96, 131)], ids=str)
@pytest.mark.parametrize(("interpolation", "crop_pct"), [("bicubic", 0.95), ("bilinear", 0.875), ("lanczos", 1.15)])
def test_timm_recipes_give_timms_tensor(photos, crop_mode, size, interpolation, crop_pct):
    settings = {"input_size": (3, *size), "interpolation": interpolation, "crop_pct": crop_pct, "crop_mode": crop_mode}
    transform = timm.data.create_transform(**settings)
    for photo in photos:
        ours = our_tensor(processors.timm_recipe({"pretrained_cfg": settings}), photo)
        np.testing.assert_allclose(ours, transform(photo).numpy(), atol=1e-5)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        *((kind, {}) for kind in processors._DEFAULTS if kind != "MobileViT"),
        *((kind, {"size": 288}) for kind in processors._DEFAULTS if kind not in ("Siglip", "EfficientNet")),
        ("Beit", {"size": 256, "do_center_crop": True}),
        ("Bit", {"size": {"height": 240, "width": 300}, "crop_size": {"height": 200, "width": 251}}),
        ("ConvNext", {"size": 224, "crop_pct": 0.95, "resample": 1}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "resample": 0}),
        ("EfficientNet", {"include_top": False, "do_center_crop": True}),
        ("EfficientNet", {"do_normalize": False, "image_std": [0.2, 0.3, 0.4]}),
        ("Levit", {"size": {"height": 230, "width": 260}}),
        ("MobileViT", {"size": 288, "do_flip_channel_order": False}),
        ("PoolFormer", {"size": {"height": 224, "width": 224}}),
        ("PoolFormer", {"size": {"height": 224, "width": 250}}),
        ("ViT", {"do_normalize": False, "do_rescale": False, "size": [40, 60], "resample": 5}),
        ("ViT", {"do_center_crop": True, "crop_size": 200, "resample": 4}),
    ],
    ids=str,
)
def test_transformers_recipes_give_the_processors_tensor(photos, kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil").from_dict(settings)
    as_saved = json.loads(processor.to_json_string())
    for config in ({**settings, "feature_extractor_type": f"{kind}FeatureExtractor"}, as_saved):
        for photo in photos:
            ours = our_tensor(processors.transformers_recipe(config, None), photo)
            np.testing.assert_allclose(ours, processor(photo)["pixel_values"][0], atol=1e-4)


def test_a_model_type_implies_the_same_processor_as_in_transformers():
    names = transformers.models.auto.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES
    for model_type, kind in processors._PROCESSOR_OF_MODEL.items():
        assert names[model_type]["pil"] == f"{kind}ImageProcessorPil"
