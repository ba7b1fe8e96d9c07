"""A load generator for loopback servers. It uses raw sockets, so that it is never the bottleneck."""

import itertools
import json
import math
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from random import Random
from typing import Any, NamedTuple

import numpy as np

RequestFactory = Callable[[Random], tuple[str, Any]]  # returns a path, and a POST body or None

_seeds = itertools.count()  # a new seed for each run avoids the users that the previous run left in caches


class LoadResult(NamedTuple):
    latencies: list[float]
    failure_count: int
    bodies: list[bytes]
    duration: float

    def summarize_metrics(self) -> dict[str, float]:
        median, p99 = np.percentile(self.latencies, [50, 99]) * 1000
        return {
            "rate": len(self.latencies) / self.duration,
            "median": median,
            "p99": p99,
            "failures": self.failure_count,
        }


def _encode_request(path: str, body: Any, api_key: str) -> bytes:
    content = b"" if body is None else json.dumps(body).encode()
    headers = {"Host": "127.0.0.1", "Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    lines = [f"{'GET' if body is None else 'POST'} {path} HTTP/1.1", *map(": ".join, headers.items())]
    return "\r\n".join([*lines, f"Content-Length: {len(content)}", "", ""]).encode() + content


def run_load_test(
    port: int,
    create_request: RequestFactory,
    duration_seconds: float,
    connection_count: int = 8,
    rate: float = 0,
    key: str = "none",
) -> LoadResult:
    """Send requests for `duration_seconds`, at a constant `rate` per second or, if it is 0, in a closed loop."""
    rng = Random(next(_seeds))
    latencies = []
    bodies = []
    statuses = []
    start_time = time.perf_counter()

    def run_connection(connection_index: int) -> None:
        with socket.create_connection(("127.0.0.1", port)) as sock, sock.makefile("rb") as response_stream:
            for request_index in itertools.takewhile(
                lambda _: time.perf_counter() < start_time + duration_seconds, itertools.count(1)
            ):
                request = _encode_request(*create_request(rng), key)
                due = start_time + (request_index * connection_count + connection_index) / (rate or math.inf)
                lead_seconds = due - time.perf_counter()
                if lead_seconds > 0:
                    time.sleep(lead_seconds)
                # A request that is behind schedule is timed from `due`.
                sent_at = due if rate and lead_seconds < 0 else time.perf_counter()
                sock.sendall(request)
                headers = b"".join(itertools.takewhile(bytes.strip, response_stream)).lower()
                bodies.append(response_stream.read(int(headers.split(b"content-length:")[1].split()[0])))
                latencies.append(time.perf_counter() - sent_at)
                statuses.append(headers.split()[1])

    with ThreadPoolExecutor(connection_count) as pool:
        list(pool.map(run_connection, range(connection_count)))
    return LoadResult(latencies, sum(status != b"200" for status in statuses), bodies, time.perf_counter() - start_time)
