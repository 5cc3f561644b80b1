"""The workloads' model: a plain decoder-only transformer. Budgets depend on it, so it must not change."""

import torch
from torch import nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, hidden: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(hidden)
        self.query_key_value = nn.Linear(hidden, 3 * hidden)
        self.attention_out = nn.Linear(hidden, hidden)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden), nn.Linear(hidden, 4 * hidden), nn.GELU(), nn.Linear(4 * hidden, hidden)
        )

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        batch, sequence, _ = states.shape
        projected = self.query_key_value(self.attention_norm(states))
        query, key, value = projected.view(batch, sequence, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        states = states + self.attention_out(attended.transpose(1, 2).reshape(states.shape))
        return torch.add(states, self.feed_forward(states))


class Transformer(nn.Module):
    def __init__(self, layers: int, hidden: int, heads: int, sequence: int, vocabulary: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocabulary, hidden)
        self.positions = nn.Parameter(torch.zeros(sequence, hidden))
        self.blocks = nn.Sequential(*(Block(hidden, heads) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, vocabulary, bias=False))

    @classmethod
    def of(cls, sizes: dict[str, int]) -> "Transformer":
        return cls(*(sizes[name] for name in ("layers", "hidden", "heads", "sequence", "vocabulary")))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        """The loss of predicting each next token."""
        logits = self.head(self.blocks(self.tokens(tokens[:, :-1]) + self.positions))
        return functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
