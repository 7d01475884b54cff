"""The servers that benchmarks/service.py sets beside ours.

python -m benchmarks.rival_servers fastapi|null BUNDLE
python -m benchmarks.rival_servers openvino BUNDLE STOCK.onnx
"""

import asyncio
import io
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import vitforge
from benchmarks.http_load import announce
from vitforge import host
from vitforge.bundle import open_bundle
from vitforge.service.online.repository import Repository
from vitforge.service.online.server import bind, serving


def fastapi_and_timm(path: str) -> None:
    """The usual handler, both ways that people write it: in the event loop, and in its threads."""
    import torch
    from fastapi import FastAPI, Request
    from fastapi.concurrency import run_in_threadpool
    from PIL import Image

    from benchmarks import peers

    bundle = open_bundle(path)
    app, model, transform = FastAPI(), peers.plain_model(bundle), peers.transform(bundle)

    @torch.inference_mode()
    def classify(body: bytes) -> dict[str, list[float]]:
        pixels = transform(Image.open(io.BytesIO(body)).convert("RGB"))
        best = model(pixels[None])[0].softmax(0).topk(5)
        return {"indices": best.indices.tolist(), "probabilities": best.values.tolist()}

    @app.post("/async")
    async def in_the_loop(request: Request) -> dict[str, list[float]]:
        return classify(await request.body())

    @app.post("/threads")
    async def in_threads(request: Request) -> dict[str, list[float]]:
        return await run_in_threadpool(classify, await request.body())

    run_app(app)


def fastapi_and_openvino(path: str, stock: str) -> None:
    """Two threads a core, so that one decodes while the other's image runs."""
    from fastapi import FastAPI, Request

    from benchmarks.openvino_peer import JpegClassifier

    app, classify = FastAPI(), JpegClassifier(Path(stock), open_bundle(path).model.preprocess)
    pool = ThreadPoolExecutor(2 * host.core_count())

    @app.post("/")
    async def in_the_pool(request: Request) -> dict[str, list[float]]:
        return await asyncio.wrap_future(pool.submit(classify, await request.body()))

    run_app(app)


def run_app(app: object) -> None:
    import uvicorn

    listener = socket.create_server(("127.0.0.1", 0))
    announce(f"http://127.0.0.1:{listener.getsockname()[1]}")
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])


def null_engine(path: str) -> None:
    """Our server around an engine that does nothing, which leaves the HTTP path and the batcher."""
    classifier = vitforge.load(path)
    shapes = classifier.model.output_shapes.items()
    classifier.replicas = [
        SimpleNamespace(
            run=lambda batch, crowded: {
                n: np.zeros((len(batch), *s), np.float32) for n, s in shapes
            },
            check=lambda sizes: None,
            step=classifier.model.max_batch,
            device="null",
            engine=classifier.engine,
            on_gpu=False,
            decoder=None,
            fault=None,
        )
    ]

    async def run() -> None:
        async with serving(
            Repository({"null": classifier}, {}), *bind("127.0.0.1", 0, False)
        ) as url:
            announce(url)
            await asyncio.Event().wait()

    asyncio.run(run())


if __name__ == "__main__":
    {"fastapi": fastapi_and_timm, "openvino": fastapi_and_openvino, "null": null_engine}[
        sys.argv[1]
    ](*sys.argv[2:])
