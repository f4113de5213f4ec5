"""redis-py, and two libraries that are built on it."""

import sys

import redis
from django.core.cache.backends.redis import RedisCache
from limits import parse, storage, strategies

port, store = int(sys.argv[1]), sys.argv[2]
token = sys.argv[3] if len(sys.argv) > 3 else None
url = f"redis://:{token}@127.0.0.1:{port}" if token else f"redis://127.0.0.1:{port}"

for n, options in enumerate([{}, {"protocol": 2}, {"protocol": 3}]):
    kind = redis.RedisCluster if store == "cluster" else redis.Redis
    client, key = kind(host="127.0.0.1", port=port, password=token, **options), f"{{py{n}}}"
    assert [client.incr(key), client.incr(key, 4), client.get(key)] == [1, 5, b"5"]
    pipeline = client.pipeline().hincrbyfloat(f"{key}h", "usd", 0.25).expire(f"{key}h", 60, nx=True)
    assert pipeline.hgetall(f"{key}h").execute() == [0.25, True, {b"usd": b"0.25"}]
    if store != "rows":
        assert client.zincrby(f"{key}z", 1.5, "ann") == 1.5
        with client.lock(f"{key}lock", timeout=5):
            messages = client.pubsub(ignore_subscribe_messages=True)
            messages.subscribe(key)
            messages.get_message(timeout=5)
            client.publish(key, "hi")
            assert messages.get_message(timeout=5)["data"] == b"hi"

if store != "rows":
    counters = storage.storage_from_string(url.replace(":", "+cluster:", store == "cluster"))
    for name, strategy in strategies.STRATEGIES.items():
        limiter, limit = strategy(counters), parse("3/day")
        assert [limiter.hit(limit, name) for _ in range(4)] == [True, True, True, False]
        assert limiter.get_window_stats(limit, name).remaining == 0
        limiter.clear(limit, name)
        assert limiter.hit(limit, name)

if store != "cluster":
    cache = RedisCache(url, {})
    cache.set_many({"n": 1, "user": {"name": "ann"}})
    assert [cache.incr("n"), cache.decr("n", 5), cache.add("n", 0)] == [2, -3, False]
    assert cache.get_many(["n", "user", "none"]) == {"n": -3, "user": {"name": "ann"}}
    assert cache.touch("n", None) and cache.delete("user") and not cache.has_key("user")
    if store == "redis" and not token:
        assert cache.incr("n") == -2 and cache.clear() and cache.get("n") is None

print("done")
