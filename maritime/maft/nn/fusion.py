"""The Transformer that fuses the sensors' tokens into [CLS] (the paper's equations 2 to 5)."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from tidetune.maritime.maft.nn.dropout import FastDropout

EMBEDDING_STD = 0.02


class Fusion(nn.Module):
    """Maps `tokens` [row, sensor, width] and `present` [row, sensor] to [CLS] [row, width]."""

    def __init__(
        self,
        sensor_count: int,
        *,
        layers: int,
        heads: int,
        width: int,
        dropout: float,
        pre_norm: bool,
    ) -> None:
        super().__init__()
        self.cls_token = nn.Parameter(EMBEDDING_STD * torch.randn(width))
        self.modality_embeddings = nn.Parameter(
            EMBEDDING_STD * torch.randn(1 + sensor_count, width)
        )
        self.layers = nn.ModuleList(
            FusionLayer(heads, width, dropout, pre_norm) for _ in range(layers)
        )
        self.final_norm = nn.LayerNorm(width) if pre_norm else nn.Identity()

    def forward(self, tokens: Tensor, present: Tensor) -> Tensor:
        cls_token = self.cls_token.expand(len(tokens), 1, -1)
        tokens = tokens.masked_fill(~present[..., None], 0)
        tokens = torch.cat([cls_token, tokens], dim=1) + self.modality_embeddings
        bias = functional.pad(torch.where(present, 0.0, -torch.inf), (1, 0))[:, None, None]
        for depth, layer in enumerate(self.layers, start=1):
            # Only [CLS] is used after the last layer, so that layer skips the other tokens.
            tokens = layer(tokens, bias, cls_only=depth == len(self.layers))
        return self.final_norm(tokens[:, 0])


class FusionLayer(nn.Module):
    """Equivalent to `nn.TransformerEncoderLayer`; `cls_only` updates only the [CLS] token."""

    def __init__(self, heads: int, width: int, dropout: float, pre_norm: bool) -> None:
        super().__init__()
        self.heads = heads
        self.pre_norm = pre_norm
        self.query_key_value = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.expand = nn.Linear(width, 4 * width)
        self.contract = nn.Linear(4 * width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.dropout = FastDropout(dropout)
        nn.init.xavier_uniform_(self.query_key_value.weight)
        nn.init.zeros_(self.query_key_value.bias)
        nn.init.zeros_(self.attention_out.bias)

    def forward(self, tokens: Tensor, bias: Tensor, cls_only: bool) -> Tensor:
        hidden = tokens[:, :1] if cls_only else tokens
        if self.pre_norm:
            hidden = hidden + self._apply_attention(self.attention_norm(tokens), bias, cls_only)
            return hidden + self._apply_feed_forward(self.feed_forward_norm(hidden))
        hidden = self.attention_norm(hidden + self._apply_attention(tokens, bias, cls_only))
        return self.feed_forward_norm(hidden + self._apply_feed_forward(hidden))

    def _apply_attention(self, tokens: Tensor, bias: Tensor, cls_only: bool) -> Tensor:
        projections = self.query_key_value(tokens).unflatten(-1, (3, self.heads, -1))
        query, key, value = projections.permute(2, 0, 3, 1, 4)  # each [row, head, token, feature]
        context = functional.scaled_dot_product_attention(
            query[:, :, :1] if cls_only else query,
            key,
            value,
            attn_mask=bias,
            dropout_p=self.dropout.p if self.training else 0.0,
        )
        return self.dropout(self.attention_out(context.transpose(1, 2).flatten(2)))

    def _apply_feed_forward(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.contract(self.dropout(self.expand(tokens).relu())))
