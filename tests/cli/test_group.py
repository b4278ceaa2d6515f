import click
import pytest

from onnx_classify.cli.group import COMMANDS, Commands

from ..jobs.collection import make_photos
from ..support import as_flags, run_classify


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_its_own_help(name):
    text = run_classify(name, "-h").stdout
    assert text.startswith(f"Usage: classify {name} [OPTIONS]")
    assert [title in text for title in ("\nOptions:\n", "\nThe model:\n", "--sort-into")] == [True, True, False]


def test_learn_names_one_default_model(capsys):
    Commands().main(["learn", "--help"], "classify", standalone_mode=False)
    text = capsys.readouterr().out
    assert "dinov2" in text and "resnet" not in text and "siglip" not in text


def test_the_main_help_loads_no_other_command_and_no_settings():
    done = run_classify("--help", env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.stdout.startswith("Usage: classify [OPTIONS] PATH...")
    assert imported & {"click", "pydantic", "numpy", "asyncio"} == {"click"}


@pytest.mark.parametrize("paths", [["./eval"], ["--", "eval"], ["--", "-k"]])
def test_a_folder_named_like_a_command_or_an_option_can_be_given(tmp_path, colour_model, paths):
    make_photos(tmp_path / paths[-1], 1)
    before = paths if "--" not in paths else []
    done = run_classify(*before, *as_flags(colour_model), *paths[len(before) :], cwd=tmp_path)
    assert (done.returncode, done.stdout.split()[0]) == (0, f"{paths[-1]}/00000.jpg")


def usage_error(*arguments):
    with pytest.raises(click.UsageError) as raised:
        Commands().main(arguments, "classify", standalone_mode=False)
    return raised.value.format_message()


@pytest.mark.parametrize("name", COMMANDS)
def test_a_folder_does_not_hide_the_command_of_its_name(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).mkdir()
    Commands().main([name, "--help"], "classify", standalone_mode=False)
    assert capsys.readouterr().out.startswith(f"Usage: classify {name} ")


@pytest.mark.parametrize("name", ["run", *COMMANDS])
def test_no_option_of_any_command_takes_two_values(name):
    command = Commands().get_command(None, name)
    single = [each for each in command.params if isinstance(each, click.Option) and not each.multiple]
    cases = [[*each.opts[-1:], *each.secondary_opts] for each in single if each.secondary_opts]
    cases += [[each.opts[0], "1", f"{each.opts[-1]}=2"] for each in single if not each.is_flag]
    assert ["-m", "1", "--model=2"] in cases
    for case in cases:
        with pytest.raises(click.UsageError, match="keep one"):
            context, options = click.Context(command), command.make_parser(click.Context(command)).parse_args(case)[0]
            for each in single:
                each.consume_value(context, options)


@pytest.mark.parametrize("twice", ["-m a -m b", "--labels a --labels b", "--activation none --activation sigmoid"])
def test_an_option_with_two_values_is_refused(twice):
    assert "keep one" in usage_error("photo.jpg", *twice.split())


def test_an_input_with_two_values_is_refused():
    done = run_classify("photo.jpg", "--input", "s=1", "--input", "s=2")
    assert (done.returncode, "'s' is given twice" in done.stderr) == (2, True)


def test_an_option_may_be_repeated_with_its_value(tmp_path, colour_model):
    make_photos(tmp_path, 1)
    assert run_classify(tmp_path, *[*as_flags(colour_model), "--json"] * 2).returncode == 0


@pytest.mark.parametrize(
    ("command", "ignored"),
    [
        ("eval .", "--top-k 1"),
        ("eval .", "--no-logits"),
        ("learn . -o m", "--labels names.txt"),
        ("learn . -o m", "--classes a,b"),
        ("quantize . -o m", "--providers cuda"),
        ("pull", "--embedding"),
    ],
)
def test_an_option_that_would_do_nothing_is_refused_and_not_offered(capsys, command, ignored):
    flag, name = ignored.split()[0], command.split()[0]
    message = usage_error(*command.split(), *ignored.split())
    assert message.startswith(flag) and f"`classify {name}`; leave it out" in message
    Commands().main([name, "--help"], "classify", standalone_mode=False)
    assert "--recipe" in (offered := capsys.readouterr().out) and f" {flag} " not in offered


@pytest.mark.parametrize("ignored", ["--sample 9", "--overwrite"])
def test_an_option_of_eval_needs_the_one_that_it_serves(ignored):
    assert "--find-recipe" in usage_error("eval", ".", *ignored.split())


@pytest.mark.parametrize("command", ["a.jpg -k 0", "serve --port 70000", "serve --grpc-port x", "serve --workers 0"])
def test_a_bad_number_is_refused_by_its_flag(command):
    assert f"Invalid value for '{command.split()[1]}'" in usage_error(*command.split())
