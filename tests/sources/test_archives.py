import io
import random
import tarfile
import tracemalloc
import zipfile
from contextlib import closing
from types import SimpleNamespace

import pytest

from onnx_classify.errors import ImageError
from onnx_classify.sources.finding import Finder
from onnx_classify.sources.names import Filter
from onnx_classify.sources.reader import Reader

from ..jobs.collection import write_archive
from ..support import RED, solid_image

KINDS = ["a.zip", "a.tar", "a.tar.gz", "a.tar.bz2", "a.tar.xz"]
MEMBERS = [(f"in/{number}.jpg", random.Random(number).randbytes(3000)) for number in range(6)]


def read_all(path, max_bytes=10**6, exclude=(), **options):
    """Each member's name with its content or its error's code, and what was passed over."""
    finder = Finder(Filter(exclude), **options)
    with closing(Reader(max_bytes)) as reader:
        found = [(name.removeprefix(f"{path}/"), reader.read(name)) for name in list(finder.pictures(str(path)))]
    return [(name, each.code if isinstance(each, ImageError) else each) for name, each in found], finder.passed_over


@pytest.mark.parametrize("name", KINDS)
def test_members_are_chosen_as_a_folders_files_are(tmp_path, name):
    photo, long_name = solid_image(RED), f"{'猫' * 60}/{'x' * 120}.JPG"
    taken = {"b.jpg": "b.jpg", "./no suffix": "no suffix", long_name: long_name, "/../../up.png": "up.png"}
    left = {".b.jpg": photo, "x/@eaDir/b.jpg": photo, "drafts/b.jpg": photo, "notes.json": b"{}", "inner.zip": b"PK"}
    archive = write_archive(tmp_path / name, [*dict.fromkeys(taken, photo).items(), *left.items()])
    found, passed_over = read_all(archive, exclude=["Drafts"])
    assert found == [(name, photo) for name in taken.values()]
    assert passed_over == {"hidden": 2, "excluded": 1, "not pictures": 1, "archives in archives": 1}
    assert [path.name for path in tmp_path.iterdir()] == [name]
    with closing(Reader(10**6)) as reader:
        assert [reader.read(f"{archive}/{name}") for name in ("up.png", "b.jpg")] == [photo] * 2
        assert reader.read(f"{archive}/absent.jpg").code == "unreadable"


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_every_tar_format_gives_long_names_and_passes_over_links(tmp_path, format):
    members = [(f"{'é' * 60}/{'y' * 90}.jpg", b"first"), ("a.jpg", b"old"), ("empty.jpg", b""), ("a.jpg", b"new")]
    with tarfile.open(write_archive(tmp_path / "a.tar", members, format=format), "a", format=format) as archive:
        for kind in (tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.DIRTYPE):
            (entry := tarfile.TarInfo(f"{kind.decode()}.jpg")).type, entry.linkname = kind, "a.jpg"
            archive.addfile(entry)
    found, passed_over = read_all(tmp_path / "a.tar")
    assert found == [members[0], ("a (1).jpg", b"old"), *members[2:]]
    assert passed_over == {"links in archives": 2}


def test_joined_tars_are_read_to_the_end_and_a_damaged_header_is_not_the_end(tmp_path):
    halves = [write_archive(tmp_path / "half.tar", half).read_bytes() for half in (MEMBERS[:3], MEMBERS[3:])]
    (tmp_path / "joined.tar").write_bytes(joined := b"".join(halves))
    assert read_all(tmp_path / "joined.tar")[0] == MEMBERS
    (tmp_path / "damaged.tar").write_bytes(joined.replace(b"in/1.jpg", b"in/X.jpg"))
    assert read_all(tmp_path / "damaged.tar")[0] == [MEMBERS[0], *MEMBERS[2:], ("", "corrupt_image")]


def streamed_zip(members):
    """As a web service writes one: each member's size comes after it."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(SimpleNamespace(write=buffer.write, flush=buffer.flush), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members:
            archive.writestr(name, content)
    return buffer.getvalue()


@pytest.mark.parametrize("name", ["a.zip", "streamed.zip", "a.tar", "a.tar.gz"])
def test_an_archive_cut_anywhere_keeps_the_members_before_the_cut(tmp_path, name):
    whole = streamed_zip(MEMBERS) if name == "streamed.zip" else write_archive(tmp_path / name, MEMBERS).read_bytes()
    end, counts = len(whole.rstrip(b"\0")), set()
    for length in [0, 3, *range(512, end, 512), end - 5]:
        (cut := tmp_path / f"{length}-{name}").write_bytes(whole[:length])
        *kept, last = read_all(cut)[0]
        assert (kept, last) == (MEMBERS[: len(kept)], ("", "corrupt_image"))
        counts.add(len(kept))
    assert counts >= set(range(len(MEMBERS)))


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zips_damaged_encrypted_and_huge_members_each_get_their_error(tmp_path, method):
    path = write_archive(tmp_path / "a.zip", [*MEMBERS[:3], ("bomb.jpg", bytes(30_000_000))], method)
    data = bytearray(path.read_bytes())
    data[1000] ^= 0xFF
    data[data.rindex(b"in/1.jpg") - 38] |= 1  # its flags, in the list at the end
    path.write_bytes(data)
    tracemalloc.start()
    found, peak = read_all(path, max_bytes=4000)[0], tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [content for _, content in found] == ["corrupt_image", "unreadable", MEMBERS[2][1], "too_large"]
    assert peak < 20_000_000


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz"])
def test_no_change_to_an_archive_raises(tmp_path, name):
    members = [(f"{'n' * 110}{number}.jpg", bytes([number]) * 40) for number in range(3)]
    whole, chance = write_archive(tmp_path / name, members).read_bytes(), random.Random(0)
    for trial in range(300):
        data = bytearray(whole)
        data[chance.randrange(len(whole.rstrip(b"\0")))] = chance.choice([0, 255, 45, chance.randrange(256)])
        (changed := tmp_path / f"{trial}-{name}").write_bytes(data)
        found = [content for _, content in read_all(changed)[0]]
        if name == "a.zip":  # the only one with a checksum for each member
            assert all(isinstance(content, str) or content in dict(members).values() for content in found)
        assert found


def test_archives_in_a_folder_are_opened_only_on_request(tmp_path):
    write_archive(tmp_path / "A.ZIP", MEMBERS[:1])
    (tmp_path / "photo.zip").write_bytes(photo := solid_image(RED))
    assert read_all(tmp_path) == ([("photo.zip", photo)], {"archives, which --archives opens": 1})
    assert read_all(tmp_path, archives=True)[0] == [("A.ZIP/in/0.jpg", MEMBERS[0][1]), ("photo.zip", photo)]


@pytest.mark.parametrize(
    ("glob", "left"),
    [
        ("*.PNG", "a.jpg raw/c.jpg x/raw/d.jpg"),
        ("raw/", "a.jpg b.png"),
        ("x/raw", "a.jpg b.png raw/c.jpg"),
        ("**/raw/*.jpg", "a.jpg b.png"),
        ("*root*", ""),
    ],
)
def test_a_glob_excludes_names_or_the_ends_of_paths(tmp_path, glob, left):
    for name in ("a.jpg", "b.png", "raw/c.jpg", "x/raw/d.jpg", "$Recycle.Bin/e.jpg", "@eaDir/a.jpg/thumb.jpg"):
        (tmp_path / "root" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "root" / name).touch()
    assert [name for name, _ in read_all(tmp_path / "root", exclude=[glob])[0]] == left.split()
