"""Runs redis-py's lock for the harness, in one task. See benches/src/protocol.rs."""

import json
import sys
import time
from typing import Literal, TypedDict

import redis

LEASE_SECONDS = 30


class Connect(TypedDict):
    addresses: list[str]
    store: str
    retry_ms: int | None


class Target(TypedDict):
    name: str


class Cycle(TypedDict):
    target: Target
    section: Literal["empty", "yield", "stock"]
    stock_key: str
    duration_ms: int


def client(address: str) -> redis.Redis:
    return redis.Redis.from_url(f"redis://{address}")


def reply(value: list[list[int]] | None) -> None:
    print(json.dumps(value), flush=True)


def take_turns(connect: Connect, cycle: Cycle) -> list[int]:
    """Returns when it asked, entered and left, turn after turn."""
    store = client(connect["store"])
    lock = client(connect["addresses"][0]).lock(cycle["target"]["name"], timeout=LEASE_SECONDS)
    pause = connect["retry_ms"] / 1000 if connect["retry_ms"] else None
    start = time.monotonic_ns()
    stamps: list[int] = []
    while (left := start + cycle["duration_ms"] * 10**6 - time.monotonic_ns()) > 0:
        stamps.append(time.monotonic_ns() - start)
        if not lock.acquire(sleep=pause, blocking_timeout=left / 10**9):
            break
        stamps.append(time.monotonic_ns() - start)
        if cycle["section"] == "stock":
            store.set(cycle["stock_key"], int(store.get(cycle["stock_key"]) or 0) - 1)
        stamps.append(time.monotonic_ns() - start)
        lock.release()
    return stamps


def main() -> None:
    connect: Connect = json.loads(input())
    reply(None)
    for line in sys.stdin:
        reply(None)
        reply([take_turns(connect, json.loads(line))])


if __name__ == "__main__":
    main()
