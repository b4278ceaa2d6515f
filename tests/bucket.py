import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from types import SimpleNamespace

import pytest


@pytest.fixture
def bucket(tmp_path):
    """A bucket on a real S3 server on loopback, and the variables that lead a run to it and nowhere else."""
    log = tmp_path / "s3.log"
    with log.open("w") as file:
        server = subprocess.Popen([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", "0"], stderr=file)

    def stop():
        server.kill()
        server.wait()

    def put(key, content):
        url = f"{address[0]}/bucket/{urllib.parse.quote(key)}".rstrip("/")
        request = urllib.request.Request(url, content, {"Content-Type": "application/octet-stream"}, method="PUT")
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).close()

    try:
        while not (address := re.search(r"http://127\.0\.0\.1:\d+", log.read_text())):
            assert server.poll() is None, log.read_text()
            time.sleep(0.05)
        put("", b"")
        env = {
            "AWS_ENDPOINT_URL_S3": address[0],
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        yield SimpleNamespace(url="s3://bucket", env=env, put=put, stop=stop)
    finally:
        stop()
