"""Score raw columns: encode them, look up their embeddings, and run the network."""

from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.bundle.code import stored_class
from rec_spark.bundle.manifest import DENSE, MANIFEST, Bundle, Weights
from rec_spark.bundle.sentence_encoder import embed_texts
from rec_spark.bundle.tensors import read_tensors
from rec_spark.config.model import ModelOptions
from rec_spark.features import layout
from rec_spark.features.encoder import Encoder
from rec_spark.features.fitted import Columns, count_rows
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.keys import id_text
from rec_spark.features.vectors import as_matrix, encoder_folder_name
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.members.portfolio import NETWORK
from rec_spark.members.row_blend import BLEND_FILE, RowBlend, read_row_members
from rec_spark.models.network import Embeddings, Network, build_network, tables_with_weights
from rec_spark.models.unpooled import arrange, assemble
from rec_spark.serving.devices import to_device, torch_device
from rec_spark.serving.recent_events import with_events
from rec_spark.serving.runtime import Runtime
from rec_spark.serving.store import StoredTable, TieredTable
from rec_spark.tasks import task_for

_ROWS_PER_ENCODING = 65_536
# Attention needs memory for the square of each sequence's length.
_MOST_SEQUENCES_PER_BATCH = 256


class Scorer:
    def __init__(self, bundle: Bundle, runtime: Runtime) -> None:
        self.bundle = bundle
        self.carried = KeyedStore(bundle.carried) if bundle.carried else None
        self.encoder = Encoder(bundle.features)
        self._columns = self.encoder.features.columns
        self.device = torch_device(runtime.device)
        self.batch_size = runtime.batch_size
        folder = storage.local_copy(bundle.weights)
        weights = Weights.read(str(folder / MANIFEST))
        features = self.encoder.features
        self.network = Network(
            ModelOptions(type=weights.model["type"], loss=weights.model.get("loss", "bce")), features
        )
        if weights.has_network:
            network_type = stored_class(weights.model["type"], bundle.code)
            self.network = build_network(weights.model, features, network_type=network_type)
            self.network.load_state_dict(read_tensors(str(folder / DENSE)))
        self.blend = RowBlend.read_if_present(storage.join(bundle.selection, BLEND_FILE)) if bundle.selection else None
        self._members = read_row_members(str(bundle.selection), self.blend, features) if self.blend else {}
        self.network.to(self.device).eval()
        self.task = task_for(self.network.options.loss, labels=self.encoder.features.labels)
        if any(table.lookup == "sequence" for table in self.network.tables.values()):
            self.batch_size = min(self.batch_size, _MOST_SEQUENCES_PER_BATCH)
        cache_share = runtime.cache_share if self.device.type == "cuda" else 0.0
        self.tables: dict[str, TieredTable] = {}
        for name, table in tables_with_weights(self.network.tables).items():
            stored_table = StoredTable(folder, table, weights.tables[name], weights.kind)
            self.tables[name] = TieredTable(stored_table, self.device, cache_share=cache_share)

    def scores(self, columns: Columns) -> np.ndarray:
        """Return probabilities or, under a ranking loss, the network's raw scores, which only order a list."""
        if not count_rows(columns):
            return np.empty(0)
        return self.from_logits(self.logits(columns))

    def all_scores(self, columns: Columns, name: str = "score") -> dict[str, np.ndarray]:
        """Return the score as `name`, after that of each of `labels` as `<name>_<column>`."""
        logits = self.logits(columns) if count_rows(columns) else np.empty((0, self.network.label_count))
        by_label = (
            self.task.scores_by_label(logits.astype(np.float64)) if self.encoder.features.scores_each_label else {}
        )
        scores = self.from_logits(logits).reshape(len(logits))
        return {f"{name}_{column}": values for column, values in by_label.items()} | {name: scores}

    def from_logits(self, logits: np.ndarray) -> np.ndarray:
        return self.task.link(logits.astype(np.float64))

    def logits(self, columns: Columns) -> np.ndarray:
        if self.blend is None:
            return self.task.rescaled(self.apply(self.network, columns))
        row_count, outputs = count_rows(columns), defaultdict(list)
        for encoded, size in self.encoded_batches(self.with_all_columns(columns), row_count):
            for name in self.blend.weights:
                outputs[name].append(
                    self._members[name].outputs(encoded, size)
                    if name != NETWORK
                    else self.network_outputs(encoded, size)
                )
        blended = self.blend.of({name: np.concatenate(each) for name, each in outputs.items()})
        return self.task.rescaled(blended if blended.shape[1] > 1 else blended[:, 0])

    @torch.inference_mode()
    def network_outputs(self, encoded: layout.Encoded, row_count: int) -> np.ndarray:
        """Return [B, T]."""
        return self.network(*self.inputs(encoded, row_count)).cpu().numpy().reshape(row_count, -1)

    def stored_outputs(self, encoded: layout.Encoded, row_count: int) -> np.ndarray:
        """Do as `network_outputs` does for rows of the encoded table, which lack their frozen vectors."""
        stores = self.encoder.vector_stores
        vectors = {
            layout.vectors_column(each): store.gather(encoded[layout.ids_column(each)])
            for each, store in stores.items()
        }
        return self.network_outputs(encoded | vectors, row_count)

    @property
    def position_effects(self) -> np.ndarray:
        """With `label.position`, what each place adds to the network's outputs or to their blend, [places, T]."""
        effects = {NETWORK: self.network.position_effects.detach().cpu().numpy()}
        effects |= {name: member.arrays["places"] for name, member in self._members.items()}
        return self.blend.of(effects) - self.blend.intercepts if self.blend else effects[NETWORK]

    @torch.inference_mode()
    def apply(self, forward: Callable[[Embeddings, Tensor], Tensor], columns: Columns) -> np.ndarray:
        """Run `forward`, which is the network or one of its towers, on raw columns, a batch at a time."""
        row_count = count_rows(columns)
        columns = self.with_all_columns(columns)
        results = [forward(*self.inputs(*batch)).cpu().numpy() for batch in self.encoded_batches(columns, row_count)]
        return np.concatenate(results)

    def encoded_batches(self, columns: Columns, row_count: int) -> Iterator[tuple[layout.Encoded, int]]:
        """Yield each batch with its size. Many are encoded at once, so that an id that repeats is looked up once."""
        if row_count <= self.batch_size:
            yield self._encode(columns), row_count
            return
        chunk_size = max(_ROWS_PER_ENCODING // self.batch_size, 1) * self.batch_size
        for chunk_start in range(0, row_count, chunk_size):
            size = min(chunk_size, row_count - chunk_start)
            encoded = self._encode({name: values.slice(chunk_start, size) for name, values in columns.items()})
            yield from layout.in_batches(encoded, self.encoder.features, size, self.batch_size)

    def _encode(self, columns: Columns) -> layout.Encoded:
        """Encode the rows, and add their frozen vectors. The encoder runs only on texts that training did not see."""
        encoded = self.encoder.encode(columns)
        for position, store in self.encoder.vector_stores.items():
            feature = self.encoder.features.ids[position]
            if not feature.pretrained:
                encoded[layout.vectors_column(position)] = as_matrix(columns[feature.name], feature)
                continue
            indices = encoded[layout.ids_column(position)]
            vectors = encoded[layout.vectors_column(position)] = store.gather(indices)
            if len(new_rows := np.flatnonzero(indices == UNKNOWN_INDEX)):
                texts = id_text(columns[feature.name].take(new_rows), feature.name).dictionary_encode()
                folder = storage.join(self.bundle.features, encoder_folder_name(position))
                vectors[new_rows] = embed_texts(folder, texts.dictionary.to_pylist())[texts.indices.to_numpy()]
        return encoded

    def with_all_columns(self, columns: Columns) -> Columns:
        """Return the model's columns, with nulls for those that are absent, such as the other tower's."""
        columns = with_events(columns, self.encoder.features, self.carried)
        row_count = count_rows(columns)
        return {name: columns[name] if name in columns else pa.nulls(row_count) for name in self._columns}

    def inputs(self, encoded: layout.Encoded, row_count: int) -> tuple[Embeddings, Tensor]:
        """Return the network's arguments for encoded rows: the embeddings and the numeric features."""
        embeddings: dict[str, Tensor] = {}
        for name, table in self.network.tables.items():
            stored = self.tables.get(table.shares or name)
            if stored and table.lookup == "pooled":
                ids = encoded[layout.ids_column(table.position)]
                embeddings[name] = stored.look_up(ids, encoded.get(layout.lengths_column(table.position)))
            else:
                distinct_ids, arrays = arrange(table, encoded)
                tensors = {key: to_device(array, self.device) for key, array in arrays.items()}
                rows = stored.look_up(distinct_ids, None) if stored else None
                embeddings |= assemble(self.network, table, rows, tensors, row_count)
        numeric = layout.numeric_matrix(encoded, self.encoder.features, row_count)
        return embeddings, to_device(numeric, self.device)
