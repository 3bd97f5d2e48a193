"""A model with many unlike tables, and its batches."""

import torch
from torch import nn

# Each has a table and a form of ids. The last two share a table with the first two.
FEATURES = [
    (0, "ragged"),
    (1, "one"),
    (2, "ragged"),
    (3, "square"),
    (4, "weighted"),
    (5, "closed"),
    (6, "ragged"),
]
FEATURES += [(7, "one"), (0, "square"), (1, "one")]


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(2, 3)
        self.tables = nn.ModuleList(
            [
                nn.EmbeddingBag(50, 8, mode="sum", sparse=True),
                nn.Embedding(3, 20, sparse=True, padding_idx=1),
                nn.EmbeddingBag(7, 5, mode="mean", sparse=True, padding_idx=-1),
                nn.EmbeddingBag(9, 8, mode="max", sparse=True),
                nn.EmbeddingBag(30, 2, mode="sum", sparse=True),
                nn.EmbeddingBag(11, 1, mode="mean", sparse=True, include_last_offset=True),
                nn.EmbeddingBag(6, 4, mode="sum", sparse=True).requires_grad_(False),
                nn.Embedding(4, 8, sparse=True, scale_grad_by_freq=True),
            ]
        )

    def forward(self, x, features):
        pooled = [self.tables[table](*given) for (table, _), given in zip(FEATURES, features, strict=True)]
        return torch.cat([self.dense(x).relu(), *pooled], 1)

    def batch(self, size, longest=3):
        features = []
        for table, form in FEATURES:
            rows, lengths = self.tables[table].num_embeddings, torch.randint(longest + 1, (size,))
            ids, ends = torch.randint(rows, (int(lengths.sum()),)), lengths.cumsum(0)
            forms = {
                "one": (torch.randint(rows, (size, 2))[:, 0],),
                "square": (torch.randint(rows, (size, 3), dtype=torch.int32)[:, 1:],),
                "ragged": (ids, ends - lengths),
                "weighted": (ids.int(), (ends - lengths).int(), torch.randn(len(ids))),
                "closed": (ids, torch.cat([ends - lengths, ends[-1:]])),
            }
            features.append(forms[form])
        return torch.randn(size, 2), features


def converted(tree, device=None, dtype=None):
    def convert(x):
        return x.to(device, dtype if x.is_floating_point() else None)

    return torch.utils._pytree.tree_map(convert, tree)
