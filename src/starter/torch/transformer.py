"""A small GPT: learnt positions, pre-norm blocks and causal attention."""

import torch
from torch import nn
from torch.nn import functional

from starter.shapes import check_transformer, gpt2_std, transformer_flops


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        q, k, v = qkv.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None)
        x = x + self.dropout(self.project(mixed.transpose(1, 2).reshape(x.shape)))
        expanded = functional.gelu(self.up(self.mlp_norm(x)), approximate="tanh")
        return x + self.dropout(self.down(expanded))


class Transformer(nn.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        width: int,
        depth: int,
        heads: int,
        dropout: float,
        tie_embeddings: bool = False,
        init_std: float | None = None,
    ) -> None:
        super().__init__()
        check_transformer(input_shape, width, heads)
        self.tokens = nn.Embedding(num_classes, width)
        self.positions = nn.Embedding(input_shape[0], width)
        for table in (self.tokens, self.positions):
            nn.init.normal_(table.weight, std=0.02)
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = None if tie_embeddings else nn.Linear(width, num_classes)
        self.flops_per_token = transformer_flops(input_shape[0], num_classes, width, depth)
        if init_std is not None:
            for name, layer in self.blocks.named_modules():
                if isinstance(layer, nn.Linear):
                    nn.init.normal_(layer.weight, std=gpt2_std(name, init_std, depth))
                    nn.init.zeros_(layer.bias)

    def forward(self, tokens: torch.Tensor, positions: torch.Tensor | None = None) -> torch.Tensor:
        """Where `positions` is 0, a document starts that sees no earlier one."""
        if positions is None:
            x, mask = self.tokens(tokens.long()) + self.positions.weight[: tokens.shape[1]], None
        else:
            x = self.tokens(tokens.long()) + self.positions(positions.long())
            documents = (positions == 0).cumsum(1)
            mask = (documents[:, None, :, None] == documents[:, None, None, :]).tril()
        if torch.is_autocast_enabled(x.device.type):  # else the residual stream stays in float32
            x = x.to(torch.get_autocast_dtype(x.device.type))
        for block in self.blocks:
            x = block(x, mask)
        x = self.norm(x)
        return functional.linear(x, self.tokens.weight) if self.head is None else self.head(x)
