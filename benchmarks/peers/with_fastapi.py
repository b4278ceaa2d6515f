"""The server that people write first: one process, fp32, one `session.run` a request."""

from typing import Annotated, Any

import onnxruntime
import uvicorn
from common import PORT, SETTINGS, SPEC, prepare, replies
from fastapi import Body, FastAPI

from app.gpu.libraries import load_cuda
from app.preprocess import to_tensor

on_gpu = "cuda" in SETTINGS.models[0].providers
if on_gpu:
    load_cuda()
session = onnxruntime.InferenceSession(
    SPEC.path, providers=["CUDAExecutionProvider" if on_gpu else "CPUExecutionProvider"]
)
assert not on_gpu or "CUDAExecutionProvider" in session.get_providers()
app = FastAPI()


@app.post("/predict")
def predict(data: Annotated[bytes, Body(media_type="image/jpeg")]) -> dict[str, Any]:
    tensor = to_tensor([prepare(data)], SPEC.recipe, "float32")
    return replies(session.run(None, {SPEC.image_input.name: tensor})[0])[0]


if __name__ == "__main__":
    uvicorn.run(app, host="127.0.0.1", port=PORT, log_level="warning", backlog=4096)
