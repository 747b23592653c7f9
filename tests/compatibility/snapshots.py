"""Saves and loads the frozen files: the two stores, and the recorded results of the probes."""

import base64
import gzip
import json
import sqlite3
from contextlib import closing

_DATABASE_NAME = "explorank.sqlite"
# By Redis type: the command that writes a key, and a function that reads that command's arguments.
_CODECS = {
    b"list": ("RPUSH", lambda client, key: client.lrange(key, 0, -1)),
    b"hash": ("HSET", lambda client, key: [part for pair in client.hgetall(key).items() for part in pair]),
    b"zset": (
        "ZADD",
        lambda client, key: [
            part
            for member, score in client.zrange(key, 0, -1, withscores=True)
            for part in (b"%d" % score, member)
        ],
    ),
}


def save_sqlite(data_directory, directory):
    with closing(sqlite3.connect(data_directory / _DATABASE_NAME)) as connection:
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    content = (data_directory / _DATABASE_NAME).read_bytes()
    (directory / f"{_DATABASE_NAME}.gz").write_bytes(gzip.compress(content, mtime=0))


def load_sqlite(data_directory, directory):
    data_directory.mkdir(parents=True, exist_ok=True)
    content = gzip.decompress((directory / f"{_DATABASE_NAME}.gz").read_bytes())
    (data_directory / _DATABASE_NAME).write_bytes(content)


def save_redis(client, directory):
    """Save one command for each key, with base64 values and no expiry. `DUMP` would tie it to a version."""
    commands = []
    for key in sorted(client.scan_iter()):
        if b":claim:" not in key:  # a lease of a background job, not data
            command, read_values = _CODECS[client.type(key)]
            values = [base64.b64encode(value).decode() for value in read_values(client, key)]
            commands.append([command, key.decode(), *values])
    (directory / "redis.json.gz").write_bytes(gzip.compress(json.dumps(commands).encode(), mtime=0))


def load_redis(client, directory):
    for command, key, *values in json.loads(gzip.decompress((directory / "redis.json.gz").read_bytes())):
        client.execute_command(command, key, *map(base64.b64decode, values))


def save_results(results, directory, name):
    """Write one line for each label, with numbers rounded to 12 significant digits."""
    rounded = json.loads(json.dumps(results), parse_float=lambda text: float(f"{float(text):.12g}"))
    lines = [
        json.dumps({label: value}, ensure_ascii=False, separators=(",", ":"))[1:-1]
        for label, value in rounded.items()
    ]
    (directory / "expected").mkdir(exist_ok=True)
    (directory / "expected" / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", "utf-8")


def load_results(directory, name):
    return json.loads((directory / "expected" / f"{name}.json").read_text("utf-8"))
