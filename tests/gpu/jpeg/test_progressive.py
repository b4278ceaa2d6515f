"""Progressive JPEGs against the CPU's pixels, on an emulation of CUDA and on a real GPU where there is one."""

import shutil
import subprocess

import numpy as np
import pytest

from onnx_classify.gpu.jpeg import pixel_check
from onnx_classify.images.formats.jpeg import plain_header

from .files import SAMPLINGS, any_kind, encode, mutate, photo, segment, with_pillow
from .test_decoder import CROP, IMAGENET, MIB, REGION, assert_same_pixels, compare_pictures, open_decoder

SCAN = b"\xff\xda"


@pytest.fixture(scope="module")
def decoder(cupy):
    return open_decoder(cupy)


@pytest.fixture
def rescan(tmp_path):
    """Returns a function that writes a JPEG's coefficients again, in the scans of a script."""
    if not shutil.which("jpegtran"):
        pytest.skip("needs jpegtran, from libjpeg-turbo")

    def run(data, script):
        (tmp_path / "scans").write_text(script)
        return subprocess.check_output(["jpegtran", "-scans", tmp_path / "scans"], input=data)

    return run


def any_script(chance):
    """Up to 16 scans, in any order that the standard allows."""
    groups = [["0 1 2"], ["0", "1 2"], ["0 2", "1"], ["0", "1", "2"]]
    shift = int(chance.integers(2))
    first = [f"{group}: 0 0 0 {shift};" for group in groups[chance.integers(4)]]
    chains = [[f"{group}: 0 0 1 0;"] for group in groups[chance.integers(2)] if shift]
    for component in range(3):
        cut, shift = int(chance.integers(1, 63)), int(chance.integers(2 if component else 4))
        bands = [(cut + 1, 63), (1, cut)][:: chance.choice([1, -1])] if chance.random() < 0.7 else [(1, 63)]
        chains.append([f"{component}: {start} {end} 0 {shift};" for start, end in bands])
        chains[-1] += [f"{component}: 1 63 {bit} {bit - 1};" for bit in range(shift, 0, -1)]
    turns = chance.permutation([number for number, chain in enumerate(chains) for _ in chain])
    return "\n".join(first + [chains[turn].pop(0) for turn in turns])


@pytest.mark.parametrize("sampling", SAMPLINGS)
def test_every_sampling_and_scale_gives_libjpegs_pixels(decoder, separate_memory, sampling):
    for turn, size in enumerate([(8, 8), (9, 17), (16, 15), (31, 33), (48, 32), (50, 71), (67, 46), (21, 330)], 1):
        data = encode(photo(*size, noise=60), sampling, orientation=turn, progressive=True)
        assert_same_pixels(decoder, data, 1 << turn % 4)


@pytest.mark.parametrize("recipe", [CROP, REGION], ids=["crop", "region"])
def test_a_batch_of_both_kinds_gives_the_cpus_pictures(cupy, separate_memory, recipe):
    chance = np.random.default_rng(2)
    page = np.full((900, 1200, 3), 255, np.uint8)
    page[-40:, -90:] = photo(90, 40)
    files = [any_kind(chance, 130, progressive=number % 4 > 0) for number in range(16)]
    files += [encode(page, progressive=True), with_pillow(photo(450, 390), progressive=True) + b"a trailer"]
    assert all(compare_pictures(open_decoder(cupy, recipe), files, recipe))


def test_scans_of_any_bands_and_order_give_libjpegs_pixels(decoder, separate_memory, rescan):
    chance = np.random.default_rng(3)
    for _ in range(20):
        pixels = photo(*chance.integers(8, 100, 2).tolist(), int(chance.choice([0, 9, 255])))
        data = encode(pixels, chance.choice(SAMPLINGS[1:]), chance.choice([20, 90, 100]))
        assert_same_pixels(decoder, rescan(data, any_script(chance)))


def test_unusual_and_incomplete_files_are_left_to_the_cpu_and_spare_their_neighbours(decoder, separate_memory, rescan):
    baseline, whole = encode(photo(70, 50)), encode(photo(70, 50), progressive=True)
    head, *scans = whole.split(SCAN)
    bands = "".join(f"0: {first} {first + 8} 0 0;" for first in range(1, 63, 9))
    declined = [
        whole[:-2],
        whole[:-9] + whole[-2:],
        whole[:-2] + b"\1" + whole[-2:],
        whole[: whole.rindex(b"\xff\xc4")] + whole[-2:],
        SCAN.join([head, *scans[:4], *scans[3:]]),
        SCAN.join([head, scans[0] + segment(0xDB, b"\1" + b"\2" * 64), *scans[1:]]),
        encode(photo(70, 50), restart=2, progressive=True),
        rescan(baseline, "0 1 2: 0 0 0 0; 0: 1 63 0 0; 1: 1 63 0 0; 2: 1 63 0 1;"),
        rescan(baseline, f"0 1 2: 0 0 0 0; {bands} 1: 1 63 0 0; 2: 1 63 0 0;"),
    ]
    assert all(plain_header(data, 10**8) for data in declined)
    taken = compare_pictures(decoder, [data for odd in declined for data in (odd, whole)])
    assert taken == [False, True] * len(declined)


def test_a_file_that_would_hold_up_its_batch_is_left_to_the_cpu(decoder):
    small, long = (encode(photo(side, side, noise=99), "444", 100, progressive=True) for side in (40, 200))
    assert compare_pictures(decoder, [small, long, small]) == [True, False, True]
    assert compare_pictures(decoder, [long]) == [True]


@pytest.mark.parametrize("count", [90, pytest.param(6000, marks=pytest.mark.slow)])
def test_a_mutated_file_gets_the_cpus_picture_or_none(decoder, separate_memory, count):
    chance = np.random.default_rng(count)
    taken = []
    for _ in range(0, count, 15):
        whole = any_kind(chance, 70, progressive=True)
        taken += compare_pictures(decoder, [mutate(whole, chance) for _ in range(15)])
    assert 0.02 < np.mean(taken) < 0.6


def test_pixels_that_differ_from_the_cpus_cost_only_the_progressive_files(cupy, monkeypatch, caplog):
    decoder, decode = open_decoder(cupy), pixel_check.decode
    monkeypatch.setattr(pixel_check, "decode", lambda *arguments: decode(*arguments) ^ 1)
    files = [encode(photo(50, 40), progressive=progressive) for progressive in (True, False)]
    assert compare_pictures(decoder, files) == compare_pictures(decoder, files) == [False, True]
    assert caplog.text.count("the GPU cannot decode progressive JPEGs") == 1


@pytest.mark.slow
def test_the_shared_photos_get_the_cpus_pictures(cupy, shared):
    from PIL import Image

    decoder = open_decoder(cupy, IMAGENET, 256 * MIB)
    photos = [np.asarray(Image.open(path).convert("RGB")) for path in sorted(shared.glob("photos/*.JPEG"))[::4]]
    files = [with_pillow(pixels, quality=85, progressive=True) for pixels in photos]
    assert np.mean(compare_pictures(decoder, files, IMAGENET)) > 0.95
