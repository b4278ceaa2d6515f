import pytest

from ..jobs.collection import read_answers
from ..support import GREEN, RED, as_flags, run_classify, solid_image

pytestmark = pytest.mark.slow


def test_a_bucket_is_walked_like_a_folder_and_can_be_resumed(tmp_path, colour_model, bucket):
    for name in ("a.jpg", "a/50% off?#é.jpg", "no_extension", ".hidden/b.jpg"):
        bucket.put(f"photos/{name}", solid_image(RED))
    bucket.put("photos/notes.txt", b"not a photo")
    bucket.put("photos/big.jpg", bytes(5000))
    output = tmp_path / "results.csv"
    arguments = [f"{bucket.url}/photos/", f"{bucket.url}/gone.jpg", *as_flags(colour_model), "-o", output, "--resume"]
    env = {**bucket.env, "CLASSIFY_MAX_BYTES": "4000"}
    assert "Passed over 2 (hidden: 1, not pictures: 1)" in run_classify(*arguments, env=env).stderr
    bucket.put("photos/added.jpg", solid_image(GREEN))
    assert run_classify(*arguments, env=env).returncode == 1
    assert [(source.removeprefix(f"{bucket.url}/"), answer) for source, answer in read_answers(output)] == [
        ("photos/a/50% off?#é.jpg", "red"),
        ("photos/a.jpg", "red"),
        ("photos/big.jpg", "too_large"),
        ("photos/no_extension", "red"),
        ("gone.jpg", "unreadable"),
        ("photos/added.jpg", "green"),
    ]


def test_an_outage_stops_the_job_and_gives_no_rows(tmp_path, colour_model, bucket):
    bucket.put("a.jpg", solid_image(RED))
    bucket.stop()
    output = tmp_path / "results.csv"
    done = run_classify(f"{bucket.url}/a.jpg", *as_flags(colour_model), "-o", output, env=bucket.env)
    assert (done.returncode, read_answers(output)) == (2, [])
    assert f"the store did not deliver {bucket.url}/a.jpg" in done.stderr
