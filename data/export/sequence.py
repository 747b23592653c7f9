"""The table `store/sequence`, which holds the entries and the checkpoints of the choice sequence."""

from base64 import b64decode
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from operator import attrgetter

from explorank.data.choice_sequence import SequenceReader, iter_entry_pages
from explorank.data.export.parquet import Row, TableSchema
from explorank.data.records import CheckpointKey, SequenceEntry

# A checkpoint has a `statistics_id`, and an entry has none. `body` is in base64.
SEQUENCE = TableSchema(
    "store/sequence",
    {"position": "BIGINT", "statistics_id": "VARCHAR", "is_temporary": "BOOLEAN", "body": "VARCHAR"},
)

_get_position = attrgetter("position")


def build_sequence_rows(reader: SequenceReader, head: int) -> Iterator[Row]:
    """Yields the entries, then the checkpoints, which cover the entries that a compaction has removed."""
    for page in iter_entry_pages(reader, 0, head):
        yield from (SEQUENCE.row_type(position=position, body=body) for position, body in page)
    for key in sorted(reader.list_checkpoints()):
        if body := reader.read_checkpoint(key):
            yield SEQUENCE.row_type(**key._asdict(), body=body)


def parse_sequence_row(row: Row) -> SequenceEntry | tuple[CheckpointKey, bytes]:
    """Returns the entry, or the checkpoint with its key, in a row of `SEQUENCE`."""
    if row.statistics_id is None:
        return SequenceEntry(row.position, b64decode(row.body))
    return CheckpointKey(row.statistics_id, row.position, row.is_temporary), b64decode(row.body)


class ExportedSequence:
    """The `SequenceReader` of an export, in memory."""

    def __init__(self, parts: Iterable[SequenceEntry | tuple[CheckpointKey, bytes]]) -> None:
        self._entries: list[SequenceEntry] = []
        self._checkpoints: dict[CheckpointKey, bytes] = {}
        for part in parts:
            if isinstance(part, SequenceEntry):
                self._entries.append(part)
            else:
                self._checkpoints[part[0]] = part[1]

    def read_sequence(self, after_position: int, last_position: int, limit: int) -> list[SequenceEntry]:
        start = bisect_right(self._entries, after_position, key=_get_position)
        end = bisect_right(self._entries, last_position, key=_get_position)
        return self._entries[start : min(end, start + limit)]

    def list_checkpoints(self) -> list[CheckpointKey]:
        return list(self._checkpoints)

    def read_checkpoint(self, key: CheckpointKey) -> bytes | None:
        return self._checkpoints.get(key)
