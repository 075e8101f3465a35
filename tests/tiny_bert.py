"""A BERT with random weights that is small enough to train in a test, as a folder."""

import torch
import transformers

from rec_spark.synthetic.reviews import WORDS


def write_tiny_bert(folder, *, positions=24, **options):
    vocabulary = {word: number for number, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS])}
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    torch.manual_seed(0)
    settings = transformers.BertConfig(
        vocab_size=len(vocabulary), max_position_embeddings=positions, **sizes, **options
    )
    transformers.BertModel(settings).save_pretrained(folder)
    transformers.BertTokenizer(vocabulary).save_pretrained(folder)
    return str(folder)
