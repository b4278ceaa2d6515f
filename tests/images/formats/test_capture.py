import io
import random
import shutil
import struct
import subprocess

import pytest
from PIL import Image
from PIL.ExifTags import GPS, IFD, Base
from PIL.TiffImagePlugin import IFDRational

from onnx_classify.config.settings import Limits
from onnx_classify.errors import ImageError
from onnx_classify.images.formats import capture
from onnx_classify.images.formats.capture import Capture, read_capture

from ...support import RED
from .test_raw import dng

needs_exiftool = pytest.mark.skipif(not shutil.which("exiftool"), reason="needs exiftool")
SYDNEY = {GPS.GPSLatitudeRef: "S", GPS.GPSLatitude: (33, 51, 36), GPS.GPSLongitudeRef: "E"}
SYDNEY[GPS.GPSLongitude] = (151, 12, 0)


def photo(taken=None, colour=RED, format="JPEG", first=(), details=(), place=()):
    exif = Image.Exif()
    exif.update(first)
    exif[IFD.Exif] = dict(details) | ({Base.DateTimeOriginal: taken} if taken else {})
    exif[IFD.GPSInfo] = dict(place)
    Image.new("RGB", (64, 48), colour).save(file := io.BytesIO(), format, exif=exif.tobytes())
    return file.getvalue()


def read(data):
    return read_capture(data, Limits())


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "HEIF"])
def test_each_format_gives_its_time_place_camera_and_upright_size(format):
    pytest.importorskip("pillow_heif").register_heif_opener()
    first = {Base.Make: "NIKON CORPORATION", Base.Model: "NIKON D750 ", Base.Orientation: 1 if format == "PNG" else 6}
    data = photo("2024:05:06 07:08:09", RED, format, first, {Base.OffsetTimeOriginal: "+10:00"}, SYDNEY)
    size = (64, 48) if format == "PNG" else (48, 64)
    assert read(data) == ("2024-05-06T07:08:09+10:00", -33.86, 151.2, "NIKON D750", *size)


@pytest.mark.parametrize(
    ("tags", "taken"),
    [
        ({"taken": "2024:05:06 07:08:09", "details": {Base.OffsetTimeOriginal: "   :  "}}, "2024-05-06T07:08:09"),
        ({"taken": "2024:05:06 07:08:09", "details": {Base.SubsecTimeOriginal: "05"}}, "2024-05-06T07:08:09.050000"),
        ({"taken": "0000:00:00 00:00:00"}, None),
        ({"first": {Base.DateTime: "2024:05:06 07:08:09"}}, None),
    ],
)
def test_only_a_real_time_of_capture_is_given(tags, taken):
    assert read(photo(**tags))[0] == taken


@pytest.mark.parametrize(
    "change",
    [
        {GPS.GPSStatus: "V"},
        {GPS.GPSLatitudeRef: ""},
        {GPS.GPSLatitude: (91, 0, 0)},
        {GPS.GPSLatitude: (IFDRational(0, 0),) * 3},
        {GPS.GPSLatitude: (0, 0, 0), GPS.GPSLongitude: (0, 0, 0)},
    ],
)
def test_a_receiver_without_a_fix_gives_no_place(change):
    assert read(photo(place=SYDNEY | change))[1:3] == (None, None)


@needs_exiftool
def test_a_raw_photo_gives_what_exiftool_wrote_and_the_size_of_its_sensor(tmp_path):
    (path := tmp_path / "a.dng").write_bytes(dng(6))
    tags = ["-DateTimeOriginal=2020:01:02 03:04:05", "-GPSLatitude*=12.5", "-GPSLongitude*=-70.25", "-Model=K-1"]
    subprocess.run(["exiftool", "-q", "-m", *tags, "-Make=Pentax", path], check=True)
    assert read(path.read_bytes()) == ("2020-01-02T03:04:05", 12.5, -70.25, "Pentax K-1", 480, 640)


def test_the_tags_of_raw_files_with_other_layouts_are_found():
    def box(name, tags):
        (exif := Image.Exif()).update(tags)
        return struct.pack(">I4s", len(tiff := exif.tobytes()[6:]) + 8, name) + tiff

    time = {Base.DateTimeOriginal: "2020:01:02 03:04:05"}
    cr3 = b"\0\0\0\x0cftypcrx " + box(b"CMT1", {Base.Model: "R5"}) + box(b"CMT2", time)
    orf = b"MMOR" + box(b"", time | {Base.Model: "R5"})[12:]
    for data in (cr3, orf):
        assert capture._raw_tags(data)[0] == time | {Base.Model: "R5"}


def test_damaged_tags_never_raise():
    whole, chance = photo("2024:05:06 07:08:09", first={Base.Make: "Canon"}, place=SYDNEY), random.Random(0)
    start = whole.index(b"Exif") + 6
    length = int.from_bytes(whole[start - 8 : start - 6]) - 8
    for _ in range(300):
        data = bytearray(whole)
        for _ in range(3):
            data[start + chance.randrange(length)] = chance.randrange(256)
        assert isinstance(read_capture(bytes(data), Limits()), Capture)
    with pytest.raises(ImageError):
        read(b"notes")
