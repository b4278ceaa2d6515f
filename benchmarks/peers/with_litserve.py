"""LitServe as its documentation advises: several batching workers, each decoding its batch on a pool of threads."""

from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Any

import litserve
from common import PORT, TunedModel, knob, prepare
from fastapi import Body

BATCH = 32


class Classify(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.model = TunedModel(BATCH)
        self.pool = ThreadPoolExecutor(knob("threads"))

    def decode_request(self, request: Annotated[bytes, Body(media_type="image/jpeg")]) -> bytes:
        return request

    def batch(self, inputs: list[bytes]) -> list[Any]:
        return list(self.pool.map(prepare, inputs))

    def predict(self, x: list[Any]) -> list[dict[str, Any]]:
        return self.model(x)


if __name__ == "__main__":
    api = Classify(max_batch_size=BATCH, batch_timeout=0.001)
    # "cpu" only stops it from looking for PyTorch: the workers find the GPU themselves.
    server = litserve.LitServer(
        api, accelerator="cpu", workers_per_device=knob("workers"), timeout=False, fast_queue=bool(knob("fast_queue"))
    )
    server.run("127.0.0.1", PORT, num_api_servers=knob("servers"), log_level="warning", generate_client_file=False)
