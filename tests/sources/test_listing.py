import os

import pytest

from app.errors import ConfigError
from app.sources.listing import Listing, read_path_list


def read(tmp_path, content):
    (tmp_path / "list.txt").write_bytes(content)
    return list(read_path_list(str(tmp_path / "list.txt")))


def test_a_listing_gives_its_paths_back_each_time():
    paths = [f"caf\udce9/line\n{number}.jpg" for number in range(10_000)]
    listing = Listing(iter(paths))
    assert (len(listing), list(listing), list(listing)) == (10_000, paths, paths)


@pytest.mark.parametrize(
    "content",
    [
        "a b.jpg\ncafé.jpg".encode(),
        "a b.jpg\r\ncafé.jpg\r\n\r\n".encode("utf-8-sig"),
        "a b.jpg\r\ncafé.jpg\r\n".encode("utf-16"),
        "a b.jpg\rcafé.jpg\r".encode(),
        '\n"a b.jpg"\n \t\n  café.jpg \n'.encode(),
    ],
)
def test_a_list_reads_the_same_however_it_was_saved(tmp_path, content):
    assert read(tmp_path, content) == ["a b.jpg", "café.jpg"]


def test_odd_names_in_a_list_still_name_their_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / " padded.jpg ").touch()
    assert read(tmp_path, b" padded.jpg \ncaf\xe9.jpg\n-\n") == [" padded.jpg ", os.fsdecode(b"caf\xe9.jpg"), "./-"]


def test_a_folder_followed_by_its_contents_is_not_listed_too(tmp_path, caplog):
    assert read(tmp_path, b"p\np/a\np/a/1.jpg\np/b\np/b2\n") == ["p/a/1.jpg", "p/b", "p/b2"]
    [warning] = caplog.messages  # a list of folders alone, from `find -type d`, would lose pictures unnoticed
    assert warning.startswith("p is not searched")


@pytest.mark.parametrize(
    ("content", "cause"), [(b"a.jpg\0b.jpg\0", r"line 1 .* NUL"), ("a.jpg".encode("utf-16")[:-1], "UTF-16")]
)
def test_a_list_that_is_not_text_is_refused(tmp_path, content, cause):
    with pytest.raises(ConfigError, match=cause):
        read(tmp_path, content)


def test_a_missing_list_is_named():
    with pytest.raises(ConfigError, match=r"cannot read the list nowhere\.txt: No such file"):
        list(read_path_list("nowhere.txt"))
