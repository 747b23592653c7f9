"""A stored model version, as a worker serves it."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

from xxhash import xxh3_128_hexdigest

from explorank.data.item_table import ItemScaler
from explorank.data.model_versions import assemble_model_version
from explorank.data.records import (
    Document,
    ModelVersion,
    decode_model,
)
from explorank.models.defaults import complete
from explorank.models.labels import is_embedding_feature, parse_label_feature
from explorank.models.model import Model
from explorank.models.predictor import Predictor
from explorank.service.errors import UnavailableError
from explorank.service.responses import ModelLabel
from explorank.service.stores.interface import Store


@dataclass(eq=False)
class ActiveModel:
    """A model version, with what a worker derives from it."""

    record: ModelVersion
    document_version: int
    builds_on: tuple[int, ...] = ()
    updated_item_count: int = 0  # in the popularity updates of `builds_on` and of this document
    digest: str = ""  # of the document, which identifies it even after a failover has reused its version
    confirmed_catalogue_version: int = 0  # a later catalogue version that gave the same derived values
    scaler: ItemScaler | None = None  # see `SharedStateCache.get_scaler`

    @classmethod
    def from_document(cls, store: Store, document: Document) -> Self:
        """Decode a model document, and read the documents that it builds on."""
        record = decode_model(document.body)
        bases = store.read_documents(record.builds_on) if record.builds_on else ()
        if None in bases:
            raise UnavailableError(f"a version of the model {record.name!r} was compacted; retry the request")
        parts = [*(decode_model(base.body) for base in bases if base), record]
        updated_item_count = sum(len(update.values["items"]) for update in parts[1:])
        return cls(
            record=assemble_model_version(parts),
            document_version=document.version,
            builds_on=record.builds_on,
            updated_item_count=updated_item_count,
            digest=xxh3_128_hexdigest(document.body, seed=document.version),
        )

    @cached_property
    def model(self) -> Model:
        """The model's parameters."""
        return complete(self.record.values)

    @cached_property
    def predictor(self) -> Predictor:
        """The model's learner and choice rule."""
        return Predictor(self.model)

    @cached_property
    def required_numbers(self) -> list[str]:
        """The features that an item must give: the model's, except for those of labels and of the text."""
        names = self.model.required_features
        return [name for name in names if not (parse_label_feature(name) or is_embedding_feature(name))]

    @cached_property
    def label(self) -> ModelLabel:
        """The identification of this version in a response."""
        return ModelLabel(self.record.name, self.record.version, self.model.fitted)
