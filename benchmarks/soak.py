"""Overload a server with good images, bad images and dropped connections, and check every answer.

python -m benchmarks.soak BUNDLE --images DIR [--minutes 10]
"""

import argparse
import asyncio
import json
import random
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil

import vitforge
from benchmarks.http_load import closed_loop, post, read_reply, server
from vitforge.bundle.reading import served_name
from vitforge.data.folders import find_images

# Percentages. The good requests alone come at twice the capacity.
KINDS = {"good": 85, "bad image": 5, "dropped while sending": 5, "dropped while waiting": 5}
SAMPLES = 10


async def soak(
    port: int, pid: int, url: str, images: list[bytes], expected: list, rate: float, seconds: float
) -> tuple[Counter, list[int]]:
    """Arrivals are random and wait for no answer. Returns the outcomes, and the server's memory."""
    outcomes, memory, chance, running = Counter(), [], random.Random(0), set()

    async def request(kind: str, number: int) -> str:
        image = images[number]
        data = post(url, image[: len(image) // 2] if kind == "bad image" else image)
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            writer.write(data[: len(data) // 2] if kind == "dropped while sending" else data)
            if kind.startswith("dropped"):
                await asyncio.sleep(chance.random())
                return kind
            status, body = await read_reply(reader)
        finally:
            writer.transport.abort()
        if status == 503:
            return "refused with 503"
        if (kind, status) == ("bad image", 400):
            return "bad image, 400"
        if (kind, status) != ("good", 200):
            return f"WRONG: {kind}, {status}"
        (classes,), right = json.loads(body)["predictions"], expected[number]
        is_own = [each["index"] for each in classes] == right.indices and np.allclose(
            [each["probability"] for each in classes], right.probabilities, atol=1e-5
        )
        return "right answer" if is_own else "WRONG: answer"

    def count(task: asyncio.Task) -> None:
        running.discard(task)
        outcomes[f"WRONG: {task.exception()!r}" if task.exception() else task.result()] += 1

    start = due = time.monotonic()
    while (due := due + chance.expovariate(rate * 100 / KINDS["good"])) < start + seconds:
        await asyncio.sleep(due - time.monotonic())
        (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
        running.add(task := asyncio.create_task(request(kind, chance.randrange(len(images)))))
        task.add_done_callback(count)
        if due - start >= (len(memory) + 0.5) * seconds / SAMPLES:
            memory.append(psutil.Process(pid).memory_info().rss >> 20)
    while running:
        await asyncio.sleep(0.1)
    return outcomes, memory


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle")
    parser.add_argument("--images", type=Path, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    options, for_server = parser.parse_known_args()
    images, seconds = [f.read_bytes() for f in find_images(options.images)], 60 * options.minutes
    with vitforge.load(options.bundle) as classifier:
        expected = classifier.predict(images)
    url = f"/v1/models/{served_name(options.bundle)}/classify"
    serve = ["vitforge", "serve", options.bundle, "--port", 0, "--json", *for_server]
    with server(*serve) as (port, pid):
        requests = [post(url, image) for image in images]
        capacity = closed_loop(port, requests, 16, min(10, seconds / 4))
        outcomes, memory = asyncio.run(
            soak(port, pid, url, images, expected, 2 * capacity, seconds)
        )
    print(f"Capacity {capacity:.1f} images/s; twice that was sent for {seconds:g} s.")
    print(*(f"{count:8,}  {outcome}" for outcome, count in outcomes.most_common()), sep="\n")
    print(f"The server's memory at even intervals, MiB: {memory}")
    return int(any(outcome.startswith("WRONG") for outcome in outcomes))


if __name__ == "__main__":
    raise SystemExit(main())
