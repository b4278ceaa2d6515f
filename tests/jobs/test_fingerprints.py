"""Tests that an old corrections file never labels another photo that has taken the same path."""

import json
import random
import re

import pytest

from onnx_classify.errors import ConfigError
from onnx_classify.jobs.fingerprints import fingerprints
from onnx_classify.tools.evaluation.table import read_table as read_labels

from ..support import BLUE, GREEN, RED, as_flags, run_classify, solid_image
from .collection import read_table, write_archive


def fill_card(folder, as_archive, colours):
    photos = [(f"IMG_{number}.JPG", solid_image(colour)) for number, colour in enumerate(colours)]
    if as_archive:
        write_archive(folder / "card.zip", photos)
        return
    (folder / "card").mkdir(exist_ok=True)
    for name, content in photos:
        (folder / "card" / name).write_bytes(content)


def label_all(page, corrections):
    """Write the file that the page would save if every photo were labelled."""
    data = json.loads(re.search(r'id="data"[^>]*>(.*?)</script>', page.read_text(), re.DOTALL)[1])
    photos = [dict(zip(data["fields"], cells, strict=True)) for cells in data["photos"]]
    lines = [f"{each['path']},fox,{each['source']},,{each['fingerprint']}\n" for each in photos]
    corrections.write_text("".join(["path,label,source,frame,fingerprint\n", *lines]))


@pytest.mark.parametrize("card", ["card", "card.zip"])
def test_rows_for_replaced_photos_are_refused_by_name(job, tmp_path, card, caplog):
    fill_card(tmp_path, card != "card", [RED, RED, RED])
    job(card, "--gallery", "page.html")
    label_all(tmp_path / "page.html", fixes := tmp_path / "fixes.csv")
    fill_card(tmp_path, card != "card", [RED, GREEN, BLUE])
    for use in (lambda: job(card, "-o", "out.csv", "--reviewed", fixes), lambda: read_labels(fixes)):
        caplog.clear()
        with pytest.raises(ConfigError, match=r"2 rows .* replaced or edited, such as .*IMG_1.JPG on line 3"):
            use()
        assert re.findall(r"line (\d): .*(IMG_\d)", caplog.text) == [("3", "IMG_1"), ("4", "IMG_2")]

    heading, same, edited, _ = fixes.read_text().splitlines()
    fixes.write_text("\n".join([heading, same, edited.rpartition(",")[0]]))
    assert job(card, "-o", "out.csv", "--reviewed", fixes) == 0
    assert [row["reviewed_label"] for row in read_table(tmp_path / "out.csv")] == ["fox", "fox", ""]
    assert [*read_labels(fixes).photos.values()] == [("fox",), ("fox",)]


def test_a_member_that_is_not_found_is_not_called_replaced(tmp_path, colour_model):
    write_archive(card := tmp_path / "card.zip", [("QQQQ.jpg", solid_image(RED))])
    card.write_bytes(card.read_bytes().replace(b"QQQQ", "写真".encode("cp932")))
    page, fixes, model = tmp_path / "page.html", tmp_path / "fixes.csv", as_flags(colour_model)
    run_classify(card, *model, "--gallery", page, "--zip-encoding", "cp932")
    label_all(page, fixes)
    fixes.write_text(fixes.read_text().replace(",fox,", ",red,"))
    message = run_classify("eval", fixes, *model).stderr
    assert "--zip-encoding" in message and "replaced" not in message
    assert run_classify("eval", fixes, *model, "--zip-encoding", "cp932").returncode == 0


@pytest.mark.slow
def test_the_row_of_a_replaced_object_is_refused(tmp_path, colour_model, bucket):
    command, fixes = [f"{bucket.url}/", *as_flags(colour_model)], tmp_path / "fixes.csv"
    bucket.put("a.jpg", solid_image(RED))
    run_classify(*command, "--gallery", page := tmp_path / "page.html", env=bucket.env)
    label_all(page, fixes)
    assert "reviewed_label: fox" in run_classify(*command, "--reviewed", fixes, env=bucket.env).stdout
    bucket.put("a.jpg", solid_image(BLUE, (80, 60)))
    assert f"such as {bucket.url}/a.jpg on line 2" in run_classify(*command, "--reviewed", fixes, env=bucket.env).stderr


def test_large_files_of_one_size_differ_by_their_start_middle_or_end(tmp_path):
    content, paths = random.Random(0).randbytes(200_000), []
    for at in (0, 100_000, 199_999):
        (path := tmp_path / str(at)).write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        paths.append(str(path))
    (tmp_path / "whole").write_bytes(content)
    assert len({*fingerprints([*paths, str(tmp_path / "whole")]).values()}) == 4
