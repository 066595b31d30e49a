"""A tiny GPT on a token file. Stopped at any step and started again, it gives the same losses.

`python tiny_gpt.py FOLDER [LAST_STEP]` trains to that step, and goes on from the checkpoint in the folder if there is
one. Needs the extra `torch`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn

import stoker

VOCABULARY, LENGTH, WIDTH = 256, 32, 48


def write_tokens(path):
    """Made-up sentences, with a token for each byte. For real text, see `stoker tokenize`."""
    generator = np.random.default_rng(0)
    words = [["the cat", "a stoker", "my engine"], ["feeds", "warms", "follows"], ["the fire.", "a train.", "us all."]]
    text = " ".join(generator.choice(choices) for _ in range(400) for choices in words)
    np.frombuffer(text.encode(), np.uint8).astype(np.uint16).tofile(path)


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.block = nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True, norm_first=True)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, inputs):
        causal = nn.Transformer.generate_square_subsequent_mask(LENGTH)
        return self.head(self.block(self.tokens(inputs) + self.positions.weight, causal, is_causal=True))


def main(folder, last_step):
    tokens, checkpoint = folder / "tokens.bin", folder / "checkpoint.pt"
    if not tokens.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_tokens(tokens)

    torch.manual_seed(0)
    model, step = GPT(), 0
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    with stoker.TokenReader(tokens, 16, LENGTH, dtype="uint16", shuffle=True, output="torch") as reader:
        parts = {"model": model, "optimizer": optimizer, "data": reader}
        if checkpoint.exists():
            saved = torch.load(checkpoint)
            step = saved["step"]
            for name, part in parts.items():
                part.load_state_dict(saved[name])

        while step < last_step:
            inputs, targets = reader.next_batch()
            loss = nn.functional.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            print(f"step {step} loss {loss.item():.6f}")

        torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": step}, checkpoint)


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "tiny_gpt"), int(sys.argv[2]) if sys.argv[2:] else 60)
