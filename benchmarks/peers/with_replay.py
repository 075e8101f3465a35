"""RePlay's SASRec at our default size: OUTPUT FILE BATCH_SIZE. It prints its seconds for each event.

It gets ready tensors of the same windows, and has the same full softmax at every position. The faster of float32 and
bfloat16 counts.
"""

import sys
import time
from itertools import cycle

import pandas as pd
import torch
from replay.data import FeatureHint, FeatureType
from replay.data.nn import TensorFeatureInfo, TensorSchema
from replay.models.nn.sequential.sasrec.model import SasRecModel

from rec_spark.training.hosts import keep_freed_memory

LENGTH = 200
_, source, events_per_batch = sys.argv[1:]
keep_freed_memory()
events = pd.read_parquet(source)
item_count = int(events["item"].max()) + 1
windows = [
    torch.tensor(items[max(end - LENGTH - 1, 0) : end])
    for items in events.groupby("user")["item"].agg(list)
    for end in range(len(items), 1, -LENGTH)
]
padded = torch.stack([torch.nn.functional.pad(ids, (LENGTH + 1 - len(ids), 0), value=item_count) for ids in windows])
batch_size = round(int(events_per_batch) * len(windows) / len(events))
batches = padded[torch.randperm(len(padded))].split(batch_size)[:-1]

feature = TensorFeatureInfo(
    "item", FeatureType.CATEGORICAL, is_seq=True, feature_hint=FeatureHint.ITEM_ID, cardinality=item_count
)
model = SasRecModel(TensorSchema(feature), num_blocks=2, num_heads=2, hidden_size=64, max_len=LENGTH, dropout=0.2)
optimizer = torch.optim.Adam(model.parameters(), fused=True)


def seconds_for_each_event(*, in_bfloat16: bool) -> float:
    remaining = cycle(batches)
    event_count, started = 0, time.perf_counter()
    while time.perf_counter() - started < 8:
        batch = next(remaining)
        inputs, mask = batch[:, :-1], batch[:, :-1] != item_count
        with torch.autocast("cpu", torch.bfloat16, enabled=in_bfloat16):
            logits = model.get_logits(model.forward_step({"item": inputs}, mask)[mask])
            loss = torch.nn.functional.cross_entropy(logits, batch[:, 1:][mask])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        event_count += int(mask.sum())
    return (time.perf_counter() - started) / event_count


seconds_for_each_event(in_bfloat16=True)
print(min(seconds_for_each_event(in_bfloat16=choice) for choice in (True, False)))
