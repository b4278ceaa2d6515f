"""Which frames are read from a video, and what they look like."""

import io
import random
import struct
import subprocess
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from onnx_classify.config.settings import Limits
from onnx_classify.errors import ImageError
from onnx_classify.images.formats.capture import Capture
from onnx_classify.sources.video import recording
from onnx_classify.sources.video.clips import Clip
from onnx_classify.sources.video.jpeg_stream import split_jpegs
from onnx_classify.sources.video.piped import Pipe
from onnx_classify.sources.video.sampling import Sampling
from onnx_classify.sources.video.video_facts import video_facts
from onnx_classify.sources.video.video_kinds import without_secrets

from ...photo_files import cat, insert, jpeg_segment, mean_error
from ...support import BLUE, RED, solid_image
from ...video_files import painted, write_video

CAT = np.asarray(cat((144, 96)))
EACH = Sampling(all_frames=True)


def read(path, sampling=Sampling(), **limits):  # noqa: B008
    """Return each sample's number, time and pixels, and the error that ended them."""
    found = []
    try:
        with Clip(str(path), str(path), Limits(**limits)) as clip:
            for sample in clip.samples(sampling):
                found.append((sample.number, sample.time, np.asarray(sample.image())))
    except ImageError as error:
        return found, error
    return found, None


def facts_of(video):
    return video_facts("a video", video, Limits())


def colours(found):
    return "".join("rgb"[pixels.mean((0, 1)).argmax()] for *_, pixels in found)


def moving(count):
    return [np.roll(CAT, 2 * number, 1) for number in range(count)]


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.mp4", "libx264"),
        ("a.mov", "libx265"),
        ("a.mkv", "libsvtav1"),
        ("a.webm", "libvpx-vp9"),
        ("a.avi", "mjpeg"),
        ("a.avi", "libx264"),
        ("a.mts", "libx264"),
        ("a.ts", "libx264"),
    ],
)
def test_each_format_gives_a_frame_a_second_and_is_known_when_cut(tmp_path, name, codec):
    muxing = {"movflags": "faststart"} if name in ("a.mp4", "a.mov") else None
    path = write_video(tmp_path / name, painted("rgbrgb", 10), codec, muxing=muxing)
    found, error = read(path)
    assert ([each[:2] for each in found], colours(found), error) == ([(10 * n, n) for n in range(6)], "rgbrgb", None)
    with av.open(path) as container:
        packet = [each for each in container.demux() if each.size][45]
    path.write_bytes(path.read_bytes()[: packet.pos + 3])
    found, error = read(path)
    assert colours(found) == "rgbrg"
    assert error.code == "corrupt_image"


@pytest.mark.parametrize(
    ("codec", "options"),
    [
        ("libx264", {"x264-params": "bframes=3:b-adapt=0:b-pyramid=normal"}),
        ("libx264", {"x264-params": "bframes=3:b-adapt=0:open-gop=1"}),
        ("libx264", {"x264-params": "intra-refresh=1"}),
        ("libx265", {}),
    ],
)
def test_skipping_gives_the_very_frames_that_decoding_all_does(tmp_path, codec, options):
    path = write_video(tmp_path / "a.mp4", moving(130), codec, options=options)
    with av.open(path) as container:
        assert sum(1 for _ in container.decode()) == 130
    each = [pixels for *_, pixels in read(path, EACH)[0]]
    for tenths in (3, 19, 47):
        found, error = read(path, Sampling(tenths / 10))
        assert ([number for number, *_ in found], error) == (list(range(0, 130, tenths)), None)
        assert all(np.array_equal(pixels, each[number]) for number, _, pixels in found)


def test_an_ordinary_file_is_never_decoded_in_full(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", moving(60), options={"x264-params": "bframes=3:b-adapt=0:open-gop=1"})
    monkeypatch.delattr(recording, "decode_all")
    assert [number for number, *_ in read(path, Sampling(1.9))[0]] == [0, 19, 38, 57]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv"])
def test_a_variable_frame_rate_is_sampled_by_time(tmp_path, name):
    path = write_video(tmp_path / name, painted("rrrgbbr"), times=[0, 100, 200, 1500, 4000, 4900, 5000])
    found, _ = read(path)
    assert ([each[:2] for each in found], colours(found)) == ([(0, 0), (3, 1.5), (4, 4), (6, 5)], "rgbr")


@pytest.mark.parametrize("name", ["a.mp4", "a.mts"])
def test_a_frame_that_stays_on_screen_for_a_whole_second_is_read(tmp_path, name):
    path = write_video(tmp_path / name, painted("rrgbb"), times=[0, 100, 200, 5000, 5100])
    found, _ = read(path)
    assert ([each[:2] for each in found], colours(found)) == ([(0, 0), (2, 0.2), (3, 5)], "rgb")


@pytest.mark.parametrize(("name", "codec"), [("a.webm", "libvpx-vp9"), ("a.mkv", "mjpeg"), ("a.avi", "mjpeg")])
def test_a_hole_that_ffmpeg_steps_over_is_a_fault(tmp_path, name, codec):
    path = write_video(tmp_path / name, moving(40), codec)
    with av.open(path) as container:
        start, end = [each.pos for each in container.demux()][15:19:3]
    path.write_bytes((whole := path.read_bytes())[: start - 8] + bytes(end - start) + whole[end - 8 :])
    found, error = read(path, EACH)
    assert (len(found) in (14, 15), error.code) == (True, "corrupt_image")


@pytest.mark.parametrize(
    ("name", "codec", "muxing", "mark"),
    [("a.avi", "mjpeg", None, b"00dc"), ("a.mp4", "libx264", {"movflags": "frag_keyframe+empty_moov"}, b"moof")],
)
def test_a_copy_that_ends_in_zeros_is_a_fault(tmp_path, name, codec, muxing, mark):
    path = write_video(tmp_path / name, moving(40), codec, muxing=muxing)
    path.write_bytes((whole := path.read_bytes()) + bytes(4096))
    assert read(path)[1] is None
    at = whole.index(mark, len(whole) // 2) - 4
    path.write_bytes(whole[:at].ljust(len(whole), b"\0"))
    found, error = read(path)
    assert (0 < len(found) < 4, error.code) == (True, "corrupt_image")


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.avi", "mjpeg"), ("a.mts", "libx264")])
def test_a_pipe_that_ends_between_two_frames_is_a_fault(tmp_path, name, codec):
    muxing = {"movflags": "faststart"} if name == "a.mp4" else None
    path = write_video(tmp_path / name, painted("rgb", 10), codec, muxing=muxing)
    with av.open(path) as container:
        cut = [each.pos for each in container.demux()][20] + {"a.mp4": 0, "a.avi": -8, "a.mts": 3}[name]

    def times(size):
        with subprocess.Popen(["head", "-c", str(size), path], stdout=subprocess.PIPE) as head:  # noqa: SIM117
            with Clip("-", Pipe(head.stdout.fileno()), Limits()) as clip:
                return [sample.time for sample in clip.samples(Sampling())]

    assert times(path.stat().st_size) == [0, 1, 2]
    with pytest.raises(ImageError, match="ends too early"):
        times(cut)


def test_a_track_that_begins_in_mid_file_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.ts", moving(100))
    # Each packet begins a sound track that no table has announced.
    late = [b"G\x41%c\x10\0\0\1\xc0\0\xb2\x80\0\0".ljust(189, b"\1") % track for track in range(16, 80)]
    path.write_bytes(path.read_bytes() + b"".join(late))
    found, error = read(path)
    assert (len(found), error) == (10, None)


def test_a_recording_that_never_got_its_length_is_known_when_cut(tmp_path):
    path = write_video(tmp_path / "a.mkv", moving(30), muxing={"live": "1"})
    assert read(path)[1] is None
    path.write_bytes(path.read_bytes()[:-5])
    found, error = read(path)
    assert (len(found), error.code) == (3, "corrupt_image")


def test_recordings_joined_end_to_end_are_one_video(tmp_path):
    parts = [write_video(tmp_path / "a.mts", painted(letters, 10)).read_bytes() for letters in ("rg", "b")]
    (tmp_path / "a.mts").write_bytes(b"".join(parts))
    found, error = read(tmp_path / "a.mts")
    assert ([each[:2] for each in found], colours(found), error) == ([(0, 0), (10, 1), (20, 2)], "rgb", None)


@pytest.mark.parametrize(("degrees", "mirrored"), [(90, False), (180, False), (-90, False), (0, True)])
def test_a_phones_clip_is_turned_upright(tmp_path, degrees, mirrored):
    stored = np.ascontiguousarray(np.rot90(CAT[:, ::-1] if mirrored else CAT, -degrees // 90))
    path = write_video(
        tmp_path / "a.mov", [stored], options={"crf": "5"}, prepare=lambda s: s.set_display_rotation(degrees, mirrored)
    )
    assert mean_error(read(path)[0][0][2], CAT) < 3
    assert facts_of(str(path))[-2:] == (144, 96)


def test_pixels_that_are_not_square_are_stretched(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write_video(tmp_path / "a.mp4", [np.asarray(Image.fromarray(CAT).resize((72, 96)))], prepare=widen)
    assert read(path)[0][0][2].shape == CAT.shape
    only_in_the_codec = bytearray(path.read_bytes().replace(b"pasp", b"free"))
    struct.pack_into(">H", only_in_the_codec, only_in_the_codec.index(b"tkhd") + 80, 72)
    path.write_bytes(only_in_the_codec)
    assert read(path)[0][0][2].shape == CAT.shape


@pytest.mark.parametrize(("matrix", "code"), [("ITU709", 1), ("ITU601", 6)])
@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("format", ["yuv420p", "yuv444p"])
def test_the_colour_matrix_and_range_are_followed(tmp_path, matrix, code, levels, format):
    def tag(stream):
        stream.codec_context.colorspace, stream.codec_context.color_range = code, levels

    picture = np.full((64, 64, 3), (200, 60, 30), np.uint8)
    path = write_video(
        tmp_path / "a.mp4", [picture], prepare=tag, dst_colorspace=matrix, dst_color_range=levels, format=format
    )
    assert mean_error(read(path)[0][0][2], picture) < 1.5


@pytest.mark.parametrize("transfer", [16, 18])
def test_hdr_is_brought_to_srgb(tmp_path, transfer):
    def tag(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries = transfer, 9

    # By ITU-R BT.2408, a grey card gives 38% under either curve. That is 26 nits of 203, or 100 in sRGB.
    picture = np.full((64, 64, 3), 97, np.uint8)
    picture[32:] = 148 if transfer == 16 else 191  # This is the white of a page.
    pixels = read(write_video(tmp_path / "a.mp4", [picture], prepare=tag, format="yuv420p10le"))[0][0][2]
    assert pixels[:16].mean() == pytest.approx(100, abs=4)
    assert pixels[48:].mean() > 245


def test_hdr_keeps_its_colours(tmp_path):
    def tag(stream):
        stream.codec_context.color_trc, stream.codec_context.color_primaries, stream.codec_context.colorspace = 16, 9, 9

    # This is sRGB's (200, 60, 30) with white at 203 nits, in BT.2020's primaries under the PQ curve.
    picture = np.full((64, 64, 3), (123, 87, 64), np.uint8)
    path = write_video(tmp_path / "a.mp4", [picture], prepare=tag, format="yuv420p10le", dst_colorspace="BT2020")
    assert read(path)[0][0][2].mean((0, 1)) == pytest.approx((200, 60, 30), abs=6)


def test_a_frame_has_the_pixels_of_the_same_picture_as_a_file(tmp_path):
    path = write_video(tmp_path / "a.avi", [np.asarray(cat((143, 95)))], "mjpeg")
    with av.open(path) as container:
        jpeg = Image.open(io.BytesIO(bytes(next(container.demux()))))
    assert mean_error(read(path)[0][0][2], np.asarray(jpeg)) < 0.5


def test_too_many_pixels_are_refused(tmp_path):
    path = write_video(tmp_path / "a.mp4", painted("r", size=(640, 480)))
    assert read(path, max_pixels=640 * 480)[1] is None
    for limit in (640 * 480 - 1, 100):
        found, error = read(path, max_pixels=limit)
        assert (found, error.code) == ([], "too_large")


@pytest.mark.parametrize(
    "text", ["ffconcat version 1.0\nfile other.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nother.ts\n"]
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, text):
    monkeypatch.chdir(tmp_path)
    write_video(tmp_path / "other.ts", painted("r", 10))
    (tmp_path / "a.mp4").write_text(text)
    found, error = read("a.mp4")
    assert (found, error.code) == ([], "unsupported_format")


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.mts"])
def test_random_damage_gives_rows_in_order_and_at_most_an_error(tmp_path, name):
    whole, chance = write_video(tmp_path / name, moving(20)).read_bytes(), random.Random(name)
    errors = 0
    for _ in range(12):
        at = chance.randrange(len(whole))
        (tmp_path / name).write_bytes(whole[:at] + chance.randbytes(200) + whole[at + 200 :])
        found, error = read(tmp_path / name, Sampling(0.3))
        assert found or error
        assert (numbers := [number for number, *_ in found]) == sorted(set(numbers))
        errors += bool(error)
    assert errors


@pytest.mark.parametrize("seed", range(5))
def test_jpegs_are_split_however_their_bytes_arrive(seed):
    with_thumbnail = insert(solid_image(RED), 2, jpeg_segment(0xE1, b"Exif\0\0" + solid_image(BLUE)))
    files, chance = (
        [with_thumbnail, solid_image(BLUE, progressive=True), solid_image(RED)[:-2]] * 2,
        random.Random(seed),
    )
    stream = io.BytesIO((b"\r\n--frame\r\n\r\n" + files[0] + b"\0\0") + b"".join(files[1:]))
    assert list(split_jpegs(lambda _: stream.read(chance.randint(1, 10**seed)), 1 << 20)) == files


def test_a_video_says_when_and_where_it_was_taken(tmp_path):
    def tag(stream):
        stream.container.metadata.update(
            {
                "com.apple.quicktime.creationdate": "2024-05-06T07:08:09+0200",
                "com.apple.quicktime.location.ISO6709": "-33.8568+151.2153+004.000/",
                "com.apple.quicktime.make": "Apple",
                "com.apple.quicktime.model": "iPhone 15",
            }
        )

    path = write_video(tmp_path / "a.mov", painted("r"), prepare=tag, muxing={"movflags": "use_metadata_tags"})
    assert facts_of(path.read_bytes()) == (
        "2024-05-06T07:08:09+02:00",
        -33.8568,
        151.2153,
        "Apple iPhone 15",
        64,
        64,
    )
    assert facts_of(b"nothing") == Capture()


def test_a_tag_that_is_not_utf8_does_no_harm(tmp_path):
    path = write_video(tmp_path / "a.mkv", painted("r"), prepare=lambda s: s.container.metadata.update(model="Caf?"))
    path.write_bytes(path.read_bytes().replace(b"Caf?", b"Caf\xe9"))
    assert (colours(read(path)[0]), facts_of(str(path)).camera) == ("r", r"Caf\xe9")


@pytest.mark.parametrize(
    ("address", "shown"),
    [
        ("rtsp://me:p@ss/w:rd@camera:554/1", "rtsp://camera:554/1"),
        ("rtsp://camera/user=me&password=secret&channel=1", "rtsp://camera/user=me&password=***&channel=1"),
        ("photos/key=a@b.mp4", "photos/key=a@b.mp4"),
    ],
)
def test_an_address_is_shown_without_its_password(address, shown):
    assert without_secrets(address) == shown
