"""An LSTM classifier on sequences of uneven length, batched by length and padded with their lengths.

Needs the extra `torch`.
"""

import numpy as np
import torch
from torch import nn

import stoker


def make_sequences(count=3000):
    """Made-up sequences. The class is whichever of the tokens 1, 2 and 3 came last."""
    generator = np.random.default_rng(0)
    sequences = [[1, *generator.integers(1, 10, length).tolist()] for length in generator.integers(2, 30, count)]
    labels = [next(token for token in reversed(tokens) if token <= 3) - 1 for tokens in sequences]
    return stoker.from_arrays({"tokens": sequences, "label": labels})


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm, self.head = nn.Embedding(10, 16), nn.LSTM(16, 24, batch_first=True), nn.Linear(24, 3)

    def forward(self, tokens, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(self.embedding(tokens), lengths, True, enforce_sorted=False)
        _, (last, _) = self.lstm(packed)
        return self.head(last[0])


def loader(data, **options):
    by_length, pad = stoker.ByLength("tokens", max_tokens=1024), stoker.Pad(lengths=True)
    return stoker.Loader(data, by_length, collate_fn=pad, output="torch", **options)


def main():
    train, test = make_sequences().split([0.8, 0.2])
    columns = "tokens", "tokens_length", "label"

    torch.manual_seed(0)
    model, batches = Classifier(), loader(train, shuffle=True, epochs=2)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for tokens, lengths, labels in batches.tuples(*columns):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(tokens, lengths), labels).backward()
        optimizer.step()

    right = sum(int((model(x, lengths).argmax(1) == y).sum()) for x, lengths, y in loader(test).tuples(*columns))
    print(
        f"accuracy {right / len(test):.3f} on {len(test):,} held-out rows, with {batches.stats().padding:.1%} padding"
    )


if __name__ == "__main__":
    main()
