import csv
import io
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.core.text import valid_text
from app.errors import ImageError
from app.jobs.output.columns import Columns
from app.jobs.output.rows import CsvRows, FlatJsonRows, JsonRows
from app.results import Prediction, Result

WITH_LOGITS = Columns(1, ("logits",))
FORMATS = [CsvRows(Columns(1)), JsonRows(), FlatJsonRows(Columns(1))]
NAMES = st.text(st.sampled_from("'\"=+-@,; \t\r\n\\aé\udce9\ufeff\u2028"), min_size=1)


def good(source, label="cat", logits=None):
    return Result(source, "model", "cpu", (Prediction(7, label, 0.25),), logits)


def bad(source):
    return Result(source, error=ImageError("corrupt_image", 'cut "short"'))


def cells(row):
    return next(csv.reader(io.StringIO(row.decode(), newline=""), strict=True))


def test_csv_has_the_mark_and_line_ends_that_excel_needs():
    rows = CsvRows(WITH_LOGITS)
    assert rows.header() == b"\xef\xbb\xbfsource,label_1,score_1,index_1,logits,error\r\n"
    assert rows.encode(good("é.jpg", "a, b", [-1.5, 2.0])) == '"é.jpg","a, b",0.25,7,"[-1.5,2.0]",\r\n'.encode()
    assert cells(rows.encode(bad("b.jpg"))) == ["b.jpg", "", "", "", "", 'corrupt_image: cut "short"']


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(NAMES, st.none() | st.tuples(NAMES, NAMES), st.lists(st.tuples(st.integers(0, 1), st.floats()), max_size=3))
def test_the_short_cut_gives_the_same_row(source, labels, best):
    rows, indices, scores = CsvRows(Columns(3)), [index for index, _ in best], [score for _, score in best]
    predictions = tuple(Prediction(index, labels[index] if labels else str(index), score) for index, score in best)
    assert rows.short_cut(labels)(source, indices, scores) == rows.encode(Result(source, predictions=predictions))


@pytest.mark.parametrize("columns", [WITH_LOGITS, Columns(1, heads=(("colour", 1),))])
def test_a_table_with_further_columns_has_no_short_cut(columns):
    assert CsvRows(columns).short_cut(None) is None


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", " =1", "\uff1d1", "'=1"])
def test_text_that_starts_like_a_formula_stays_text(text):
    assert cells(CsvRows(Columns(1)).encode(good(text, text)))[:2] == [f"'{text}"] * 2


@pytest.mark.parametrize("text", ["'tis", "a=1", "t-shirt"])
def test_other_text_is_left_alone(text):
    assert cells(CsvRows(Columns(1)).encode(good(text, text)))[:2] == [text] * 2


def test_a_name_that_is_not_utf8_still_gives_strict_json():
    assert json.loads(JsonRows().encode(good("caf\udce9.jpg")).decode())["source"] == r"caf\xe9.jpg"


def test_a_csv_row_with_very_many_logits_reads_back():
    rows = CsvRows(WITH_LOGITS)
    assert rows.decode(rows.encode(good("a.jpg", logits=[0.123456789] * 22_000))).source == "a.jpg"


@pytest.mark.parametrize("rows", FORMATS, ids=lambda rows: type(rows).__name__)
@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(NAMES, st.booleans()), max_size=3))
def test_a_file_cut_at_any_byte_gives_back_exactly_its_whole_rows(rows, images):
    content, ends = rows.header(), []
    for name, failed in images:
        content += rows.encode(bad(name) if failed else good(name, name))
        ends.append(len(content))
    for cut in range(len(content) + 1):
        read = [(row.source, bool(row.error)) for row in map(rows.decode, rows.split(io.BytesIO(content[:cut]))) if row]
        assert read == [
            (valid_text(name), failed) for (name, failed), end in zip(images, ends, strict=True) if end <= cut
        ]
