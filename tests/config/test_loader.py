import codecs
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from onnx_classify import Classifier
from onnx_classify.api import create_app
from onnx_classify.backends.rungs import check_providers
from onnx_classify.config.settings import Limits, ModelSettings, ServerSettings, SessionSettings, Settings, model_name
from onnx_classify.config.settings_loader import load_settings, recipe_name
from onnx_classify.errors import ConfigError

from ..support import ROOT, SAMPLE, run_classify


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "config.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / "config.toml"

    return write


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.toml")), ids=lambda path: path.name)
def test_each_example_loads_with_its_commented_keys_too(path, config):
    uncommented = re.sub(r"^# (\w+ = )", r"\1", path.read_text(), flags=re.MULTILINE)
    for settings in (load_settings(path), load_settings(config(uncommented))):
        assert settings.models
        for model in settings.models:
            check_providers(model)


def test_the_default_example_holds_the_defaults():
    assert load_settings(ROOT / "configs" / "default.toml").model_dump() == load_settings().model_dump()


def test_the_two_input_example_classifies_from_any_folder(tmp_path):
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    (tmp_path / "samples").mkdir()
    maker = ROOT / "samples" / "make_two_input_model.py"
    subprocess.run([sys.executable, maker, tmp_path / "samples" / "two_input.onnx"], check=True)
    run = run_classify("--config", tmp_path / "configs" / "two-input.toml", "--json", SAMPLE, cwd=ROOT / "tests")
    assert run.returncode == 0
    assert '"logits"' in run.stdout


def test_every_key_is_documented():
    page = (ROOT / "docs" / "configuration.md").read_text()
    sections = (Settings, ModelSettings, SessionSettings, Limits, ServerSettings)
    assert [key for section in sections for key in section.model_fields if not re.search(rf"`\[*{key}\b", page)] == []


def test_a_flag_beats_a_variable_which_beats_the_file(config, monkeypatch):
    path = config("top_k = 1\nlogits = true\n[server]\nport = 1\nhost = 'file'\n[inputs]\na = 1\nb = 1\nc = 1")
    for name, value in {"TOP_K": "2", "PORT": "2", "INPUT": "b=2;c=[2,2]", "NO_SUCH_THING": "1"}.items():
        monkeypatch.setenv(f"CLASSIFY_{name}", value)
    settings = load_settings(path, top_k=3, inputs={"c": 3}, host=None)
    assert (settings.top_k, settings.server.port, settings.server.host, settings.logits) == (3, 2, "file", True)
    assert settings.models[0].inputs == {"a": 1, "b": 2, "c": 3}


def test_several_models_inherit_the_top_and_can_be_picked_by_name(config):
    path = config("providers = 'cpu'\n[[models]]\nname = 'a'\nmodel = 'x/a'\n[[models]]\nname = 'b'\nmodel = 'b.onnx'")
    assert [model.providers for model in load_settings(path).models] == [("cpu",), ("cpu",)]
    assert [model.model for model in load_settings(path, model="b").models] == [str(path.parent / "b.onnx")]
    assert [(model.name, model.model) for model in load_settings(path, model="x/c").models] == [(None, "x/c")]


@pytest.mark.parametrize(
    "encode",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r\n").encode(),
    ],
)
def test_a_file_saved_on_windows_reads_the_same(config, encode):
    text = "top_k = 3\nname = 'café'\n"
    assert load_settings(config(encode(text))) == load_settings(config(text))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("topk = 3", "unknown key 'topk' (did you mean 'top_k'?)"),
        ("port = 3", "it belongs under [server]"),
        ("[server]\ntop_k = 3", "it belongs at the top of the file"),
        ("[session]\nintra_op_thread = 3", "did you mean 'intra_op_threads'"),
        ("top_k = 0", "top_k: it must be a whole number of at least 1, or all"),
        ("top_k = ", "not valid TOML"),
        ("top_k =\xa03", "no-break space"),
        ("version = 2", "upgrade onnx-classify"),
        ("version = '1'", "write version = 1"),
        (r'model = "C:\Users\me\m.onnx"', "single quotes"),
        (r'model = "C:\models\m.onnx"', "single quotes"),
        (r'labels = "C:\temp\names.txt"', "single quotes"),
        ("[server]\nhost = ''", "server.host: it is blank"),
        ("models = ['a']", "[[models]]"),
        ("name = 'caf\xe9'".encode("latin-1"), "save it as UTF-8"),
    ],
)
def test_a_faulty_file_is_named_with_its_cause(config, text, cause):
    path = config(text)
    with pytest.raises(ConfigError, match=re.escape(cause)) as caught:
        load_settings(path)
    assert str(path) in caught.value.message


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("providers = ['cdua']", "did you mean 'cuda'"),
        ("providers = ['gpu']", "did you mean 'cuda'"),
        ("providers = ['DmlExecutionProvider']", "did you mean 'directml'"),
        ("[provider_options.cuda]\ngpu_mem_limit = -1", "cannot be negative"),
        ("providers = ['rocm']", "use migraphx"),
        ("[provider_options.cuda]\ngpu_memory_limit = 1", "did you mean 'gpu_mem_limit'"),
        ("[provider_options.cuda]\ngpu_mem_limit = '2GB'", "must be a whole number"),
        ("[provider_options.cuda]\ncudnn_conv_algo_search = 'fast'", "EXHAUSTIVE, HEURISTIC, DEFAULT"),
        ("[provider_options.tensorrt]\ntrt_fp16_enable = true", "follows from precision"),
        ("[provider_options.openvino]\ndevice = 'CPU'", "did you mean 'device_type'"),
    ],
)
def test_a_misspelt_provider_or_option_is_an_error_even_where_it_is_absent(config, text, cause):
    with pytest.raises(ConfigError, match=re.escape(cause)):
        check_providers(load_settings(config(text)).models[0])


@pytest.mark.parametrize("text", ["", "# model = 'mine.onnx'\n", "version = 1\n"])
def test_a_config_that_sets_nothing_is_refused_on_every_surface(config, text):
    path = config(text)
    for surface in (Classifier, create_app):
        with pytest.raises(ConfigError, match="sets nothing"):
            surface(config=path)
    done = run_classify(SAMPLE, env={"CLASSIFY_CONFIG": str(path)})
    assert (done.returncode, done.stdout, "sets nothing" in done.stderr) == (2, "", True)


def test_a_blank_name_for_the_config_does_not_mean_the_defaults():
    with pytest.raises(ConfigError, match="--config is blank"):
        load_settings("")


def test_the_port_variable_that_kubernetes_sets_is_explained(monkeypatch):
    monkeypatch.setenv("CLASSIFY_PORT", "tcp://10.0.0.1:8000")
    with pytest.raises(ConfigError, match="enableServiceLinks"):
        load_settings()


def test_the_api_key_is_never_shown(config):
    assert "secret" not in repr(load_settings(api_key="secret"))
    with pytest.raises(ConfigError) as caught:
        load_settings(config("[server]\napi_key = 123456"))
    assert "123456" not in caught.value.message


def test_a_model_is_picked_by_the_name_that_its_results_carry(config):
    path = config("[[models]]\nmodel = 'x/a@v1'\n[[models]]\nmodel = 'models/b.onnx'\nactivation = 'none'")
    for model in load_settings(path).models:
        assert load_settings(path, model=model_name(model)).models == (model,)
    assert load_settings(config("name = 'mine'\nmodel = 'x/a'"), model="mine").models[0].model == "x/a"


def test_models_as_a_keyword_is_refused_and_not_ignored():
    with pytest.raises(ConfigError, match="config file"):
        load_settings(models=[{"model": "x/a"}])


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(monkeypatch):
    monkeypatch.setenv("CLASSIFY_CACHE_DIR", "~/cache")
    assert load_settings().cache_dir == Path.home() / "cache"


@pytest.mark.parametrize(
    "tables",
    [
        "[[models]]\nmodel = 'run@2.onnx'",
        "[[models]]\nmodel = './checkpoint@best'",
        "[[models]]\nmodel = 'x/b@refs/pr/1'",
        "[[models]]\nmodel = '/'",
        "model = 'x/inherited'\n[[models]]\nactivation = 'none'",
    ],
)
def test_an_unusual_name_picks_its_model_too(config, tables):
    path = config(f"{tables}\n[[models]]\nmodel = 'x/other'")
    model = load_settings(path).models[0]
    assert load_settings(path, model=model_name(model)).models == (model,)


def test_a_missing_model_file_is_looked_for_beside_the_config_whatever_its_case(config):
    path = config("model = 'NET.ONNX'")
    assert load_settings(path).models[0].model == str(path.parent / "NET.ONNX")


def test_an_images_baked_model_is_only_a_default(config, monkeypatch):
    monkeypatch.setenv("CLASSIFY_DEFAULT_MODEL", "/models/baked")
    assert load_settings().models[0].model == "/models/baked"
    assert load_settings(config("model = 'x/mine'")).models[0].model == "x/mine"
    assert "siglip" in load_settings(classes="cat,dog").models[0].model


def test_a_recipes_name_means_the_same_in_every_folder(tmp_path, monkeypatch, config):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "imagenet").write_text("mean = 0")
    settings = [load_settings(recipe=each) for each in ("imagenet", "./imagenet", Path("imagenet"))]
    settings += [load_settings(config(f'recipe = "{each}"')) for each in ("imagenet", "./imagenet")]
    assert [recipe_name(each.models[0].recipe) for each in settings] == ["imagenet", None, None, "imagenet", None]


def test_a_variable_gives_an_input_one_value(monkeypatch):
    monkeypatch.setenv("CLASSIFY_INPUT", "s_id=1; s_id=1")
    assert load_settings().models[0].inputs == {"s_id": 1}
    monkeypatch.setenv("CLASSIFY_INPUT", "s_id=1; s_id=2")
    with pytest.raises(ConfigError, match="'s_id' is given twice"):
        load_settings()


@pytest.mark.parametrize(("key", "value"), [("decoder", "cuda"), ("precision", "fp16")])
def test_a_flag_for_a_gpu_is_refused_where_no_gpu_is_listed(config, key, value):
    with pytest.raises(ConfigError, match=f"--{key} {value} is for a GPU"):
        load_settings(providers="cpu", **{key: value})
    for settings in (load_settings(**{key: value}), load_settings(config(f'{key} = "{value}"'), providers="cpu")):
        assert getattr(settings.models[0], key) == value


def test_a_stored_config_that_names_the_hardware_decoder_opens_with_the_default(tmp_path):
    (file := tmp_path / "old.toml").write_text(
        'version = 1\ndecoder = "hardware"\n[[models]]\nmodel = "a/b"\n[[models]]\nmodel = "a/c"\ndecoder = "hardware"'
    )
    assert [model.decoder for model in load_settings(file).models] == ["auto", "auto"]
