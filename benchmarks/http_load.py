"""A lean HTTP client and server launcher, so that the load leaves the cores to the server."""

import asyncio
import itertools
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from urllib.parse import urlsplit


@contextmanager
def server(*arguments: object) -> Iterator[tuple[int, int]]:
    """Run `python -m ARGUMENTS`, which prints {"url": ...} when ready. Yields its port and pid."""
    command = [sys.executable, "-m", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = itertools.takewhile(lambda line: line != "}\n", process.stdout)
            yield urlsplit(json.loads("".join(lines) + "}")["url"]).port, process.pid
        finally:
            process.terminate()


def announce(url: str) -> None:
    print(json.dumps({"url": url}, indent=1), flush=True)


def post(path: str, body: bytes, headers: dict[str, str] | None = None) -> bytes:
    fields = {"Host": "localhost", "Content-Length": len(body), **(headers or {})}
    lines = [f"POST {path} HTTP/1.1", *(f"{name}: {value}" for name, value in fields.items())]
    return "\r\n".join([*lines, "", ""]).encode() + body


async def read_reply(reader: asyncio.StreamReader) -> tuple[int, bytes]:
    head = (await reader.readuntil(b"\r\n\r\n")).lower()
    length = int(head.partition(b"\r\ncontent-length:")[2].partition(b"\r\n")[0])
    return int(head[9:12]), await reader.readexactly(length)


def closed_loop(port: int, requests: Sequence[bytes], clients: int, seconds: float) -> float:
    """Each client sends its next request on getting an answer. Returns the answers a second."""
    turns = itertools.cycle(requests)

    async def client(deadline: float) -> int:
        (reader, writer), answers = await asyncio.open_connection("127.0.0.1", port), 0
        while time.perf_counter() < deadline:
            writer.write(next(turns))
            status, body = await read_reply(reader)
            if status != 200:
                raise RuntimeError(f"{status}: {body!r}")
            answers += 1
        writer.close()
        return answers

    async def run() -> float:
        start = time.perf_counter()
        answers = await asyncio.gather(*(client(start + seconds) for _ in range(clients)))
        return sum(answers) / (time.perf_counter() - start)

    return asyncio.run(run())
