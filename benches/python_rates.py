"""The package beside redis-py on durable Redis. It runs `coalescer` and `redis-server`."""

import asyncio
import contextlib
import socket
import subprocess
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import redis
import redis.asyncio

import coalescer

SECONDS = 3
ROUNDS = 3
THREADS = 16
TASKS = 64


@contextlib.contextmanager
def server(command: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port: int = free.getsockname()[1]
    with tempfile.TemporaryDirectory() as data:
        words, quiet = command.format(port=port).split(), subprocess.DEVNULL
        with subprocess.Popen(words, cwd=data, stdout=quiet, stderr=quiet) as process:
            time.sleep(1)
            try:
                yield port
            finally:
                process.terminate()


def from_threads(call: Callable[[], object]) -> int:
    end = time.monotonic() + SECONDS

    def work(_: int) -> int:
        count = 0
        while time.monotonic() < end:
            call()
            count += 1
        return count

    with ThreadPoolExecutor(THREADS) as pool:
        return sum(pool.map(work, range(THREADS)))


async def from_tasks(call: Callable[[], Awaitable[object]]) -> int:
    end = time.monotonic() + SECONDS

    async def work() -> int:
        count = 0
        while time.monotonic() < end:
            await call()
            count += 1
        return count

    return sum(await asyncio.gather(*(work() for _ in range(TASKS))))


def own_threads(address: str | None, data: str) -> int:
    with coalescer.connect(address) if address else coalescer.open(data) as c:
        c.write("hot", delete=True)
        count = from_threads(lambda: c.write("hot", incr={"n": 1}))
        assert c.get("hot") == {"n": count}
        return count


def own_tasks(address: str | None, data: str) -> int:
    async def run() -> int:
        async with coalescer.aio.connect(address) if address else coalescer.aio.open(data) as c:
            await c.write("hot", delete=True)
            count = await from_tasks(lambda: c.write("hot", incr={"n": 1}))
            assert await c.get("hot") == {"n": count}
            return count

    return asyncio.run(run())


def redis_threads(port: int) -> int:
    with redis.Redis("127.0.0.1", port) as client:
        return from_threads(lambda: client.incr("hot"))


def redis_tasks(port: int) -> int:
    async def run() -> int:
        async with redis.asyncio.Redis(host="127.0.0.1", port=port) as client:
            return await from_tasks(lambda: client.incr("hot"))

    return asyncio.run(run())


def main() -> None:
    print("| Load | coalescer, a second | redis-py, a second | Ratio | Target |")
    print("|---|--:|--:|--:|---|")
    durable = "redis-server --bind 127.0.0.1 --port {port} --appendonly yes --appendfsync always"
    service = "coalescer serve --listen 127.0.0.1:{port} --http 127.0.0.1:0"
    loads = [
        (f"{THREADS} threads", own_threads, redis_threads),
        (f"asyncio, {TASKS} tasks", own_tasks, redis_tasks),
    ]
    with server(durable) as other, server(service) as port, tempfile.TemporaryDirectory() as data:
        for name, own, peer in loads:
            for way, address in (("connect", f"127.0.0.1:{port}"), ("open", None)):
                rounds = [(own(address, data), peer(other)) for _ in range(ROUNDS)]
                ours, theirs = sorted(rounds, key=lambda it: it[0] / it[1])[ROUNDS // 2]
                rates = " | ".join(f"{count / SECONDS / 1000:.1f} k" for count in (ours, theirs))
                verdict = "met" if ours >= theirs else "**missed**"
                print(f"| `{way}`, {name} | {rates} | {ours / theirs:.2f} | 1, {verdict} |")


if __name__ == "__main__":
    main()
