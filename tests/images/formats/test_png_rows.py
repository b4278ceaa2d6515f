import random
import zlib

from onnx_classify.images.formats.header import Header
from onnx_classify.images.formats.png_rows import inflate_rows

from ...photo_files import cat, png, png_chunk


def test_a_stream_gives_rows_exactly_when_pythons_zlib_finds_it_whole():
    chance, pixels = random.Random(0), cat((20, 10)).quantize(8).convert("RGB").tobytes()
    rows = b"".join(b"\0" + pixels[at : at + 60] for at in range(0, 600, 60))
    head = png(20, 10, [], colour_type=2).partition(b"IDAT")[0][:-4]
    for trial in range(2000):
        stream = bytearray(zlib.compress(rows, trial % 10))
        if trial >= 10:
            stream[chance.randrange(len(stream))] ^= 1 << chance.randrange(8)
        try:
            expected = zlib.decompress(stream)
        except zlib.error:
            expected = None
        data = head + png_chunk(b"IDAT", bytes(stream)) + png_chunk(b"IEND", b"")
        assert inflate_rows(data, Header("PNG", 20, 10), 3) == expected, trial
