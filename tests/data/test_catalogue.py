import itertools

from hypothesis import given
from hypothesis import strategies as st

from explorank.data.catalogue import Catalogue, VersionedCatalogue
from explorank.data.item_table import ItemTable
from explorank.data.records import ITEM_PREFIX, Document, Item, encode_record


@given(st.lists(st.tuples(st.booleans(), st.sets(st.integers(0, 300), max_size=150)), max_size=8))
def test_catalogue_finds_the_latest_version_of_each_id(changes):
    catalogue = Catalogue()
    latest = {}
    counter = itertools.count(1)
    for is_addition, numbers in changes:
        versions = {f"i{n}": next(counter) for n in numbers}
        if is_addition:
            catalogue.add_items(ItemTable.from_items([*map(Item, versions)], [*versions.values()]))
            latest |= versions
        for item in () if is_addition else versions:
            catalogue.add_items(ItemTable.from_items([]), [item])
            latest.pop(item, None)
            assert catalogue.find_item_rows([item]) is None
    assert catalogue.table.versions[catalogue.find_item_rows([*latest])].tolist() == [*latest.values()]
    assert catalogue.find_item_rows([*latest, "unknown"]) is None


@given(st.lists(st.tuples(st.sampled_from("abc"), st.booleans()), max_size=12))
def test_versioned_catalogue_returns_the_rows_of_every_earlier_version(changes):
    documents = []
    expected = [dict.fromkeys("abcd", 0)]
    for version, (item_id, is_deletion) in enumerate(changes, 1):
        body = b"" if is_deletion else encode_record(Item(item_id))
        documents.append(Document(ITEM_PREFIX + item_id, body, 0, version))
        expected.append(expected[-1] | {item_id: 0 if is_deletion else version})
    catalogue = VersionedCatalogue(documents)
    for version, item_versions in enumerate(expected):
        rows = catalogue.find_past_rows("abcd", version)
        assert [0 if row < 0 else catalogue.table.versions[row] for row in rows] == [*item_versions.values()]
    assert catalogue.get_versions("abcd").tolist() == [*expected[-1].values()]
