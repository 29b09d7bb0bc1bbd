"""A small GPT: learnt positions, pre-norm blocks and causal attention."""

import jax
import jax.numpy as jnp
from flax import nnx

from starter.jax.attention import causal_attention
from starter.shapes import check_transformer, gpt2_std, transformer_flops


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, dropout: float, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.attention_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.qkv = nnx.Linear(width, 3 * width, rngs=rngs)
        self.project = nnx.Linear(width, width, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        qkv = self.qkv(self.attention_norm(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        q, k, v = jnp.unstack(qkv, axis=2)
        mixed = causal_attention(q, k, v, mask)
        x = x + self.dropout(self.project(mixed.reshape(x.shape)))
        return x + self.dropout(self.down(nnx.gelu(self.up(self.mlp_norm(x)))))


class Transformer(nnx.Module):
    def __init__(
        self,
        input_shape: tuple[int, ...],
        num_classes: int,
        width: int,
        depth: int,
        heads: int,
        dropout: float,
        rngs: nnx.Rngs,
        tie_embeddings: bool = False,
        init_std: float | None = None,
    ) -> None:
        check_transformer(input_shape, width, heads)
        small = nnx.initializers.normal(0.02)
        self.tokens = nnx.Embed(num_classes, width, embedding_init=small, rngs=rngs)
        self.positions = nnx.Embed(input_shape[0], width, embedding_init=small, rngs=rngs)
        self.blocks = nnx.List(Block(width, heads, dropout, rngs) for _ in range(depth))
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)
        self.head = None if tie_embeddings else nnx.Linear(width, num_classes, rngs=rngs)
        self.flops_per_token = transformer_flops(input_shape[0], num_classes, width, depth)
        if init_std is not None:
            for path, layer in nnx.iter_modules(self.blocks):
                if isinstance(layer, nnx.Linear):
                    normal = nnx.initializers.normal(gpt2_std(str(path[-1]), init_std, depth))
                    layer.kernel[...] = normal(rngs.params(), layer.kernel.shape)

    def __call__(self, tokens: jax.Array, positions: jax.Array | None = None) -> jax.Array:
        """Where `positions` is 0, a document starts that sees no earlier one."""
        if positions is None:
            placed, mask = self.positions.embedding[...][: tokens.shape[1]], None
        else:
            placed, documents = self.positions(positions), jnp.cumsum(positions == 0, axis=1)
            mask = documents[:, None, :, None] == documents[:, None, None, :]
        x = self.tokens(tokens.astype(jnp.int32)) + placed
        for block in self.blocks:
            x = block(x, mask)
        x = self.norm(x)
        return self.tokens.attend(x) if self.head is None else self.head(x)
