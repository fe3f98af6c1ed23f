"""What transformers lacks, written from the formulas for autograd: multi-token prediction, the
indexer's loss and the balance loss. Each document runs on its own, in double precision.

It covers plain RoPE and ungrouped routing; transformers is the oracle for the rest.
"""

import torch
from torch.nn.functional import (
    cross_entropy,
    layer_norm,
    rms_norm,
    scaled_dot_product_attention,
    silu,
)


class Formulas:
    def __init__(self, config, weights, sparse):
        self.c = config
        self.w = {name: t.double().requires_grad_() for name, t in weights.items()}
        self.sparse = sparse
        self.indexer_loss = self.balance_loss = torch.zeros((), dtype=torch.double)

    def linear(self, name, x):
        return x @ self.w[f"{name}.weight"].T + self.w.get(f"{name}.bias", 0)

    def norm(self, name, x, eps=None):
        return rms_norm(x, x.shape[-1:], self.w[f"{name}.weight"], eps or self.c.rms_norm_eps)

    def rope(self, x):
        """x is [tokens, heads, width], in interleaved pairs."""
        width = x.shape[-1]
        rates = self.c.rope_parameters["rope_theta"] ** (-torch.arange(0, width, 2) / width)
        turn = torch.exp(1j * torch.arange(len(x))[:, None, None] * rates.double())
        return torch.view_as_real((x[..., 0::2] + 1j * x[..., 1::2]) * turn).flatten(-2)

    def index_scores(self, name, x, latent):
        heads, width, rope = self.c.index_n_heads, self.c.index_head_dim, self.c.qk_rope_head_dim
        gain, bias = self.w[f"{name}.k_norm.weight"], self.w[f"{name}.k_norm.bias"]
        q = self.linear(f"{name}.wq_b", latent).view(-1, heads, width)
        k = layer_norm(self.linear(f"{name}.wk", x), (width,), gain, bias, 1e-6)[:, None]
        q, k = (torch.cat([self.rope(t[..., :rope]), t[..., rope:]], -1) for t in (q, k))
        u = self.linear(f"{name}.weights_proj", x) / (heads * width) ** 0.5
        return torch.einsum("tj,tjs->ts", u, (q @ k[:, 0].T).relu())

    def grouped_query_attention(self, name, x):
        c = self.c
        rotary = int(c.head_dim * c.rope_parameters["partial_rotary_factor"])
        q, k, v = (self.linear(f"{name}.{p}_proj", x).view(len(x), -1, c.head_dim) for p in "qkv")
        if c.use_qk_norm:
            q, k = self.norm(f"{name}.q_norm", q), self.norm(f"{name}.k_norm", k)
        # Queries and keys may be permuted alike, so this interleaves the two rotary halves.
        pairs = torch.arange(rotary).view(2, -1).T.flatten()
        q, k = (torch.cat([self.rope(t[..., pairs]), t[..., rotary:]], -1) for t in (q, k))
        heads = (t.transpose(0, 1) for t in (q, k, v))
        out = scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        return self.linear(f"{name}.o_proj", out.transpose(0, 1).flatten(1))

    def attention(self, name, x, allowed):
        if f"{name}.k_proj.weight" in self.w:
            return self.grouped_query_attention(name, x), None
        c, heads = self.c, self.c.num_attention_heads
        latent = self.norm(f"{name}.q_a_layernorm", self.linear(f"{name}.q_a_proj", x), 1e-6)
        q = self.linear(f"{name}.q_b_proj", latent).view(len(x), heads, -1)
        kv, rotary = self.linear(f"{name}.kv_a_proj_with_mqa", x).tensor_split([c.kv_lora_rank], -1)
        kv = self.linear(f"{name}.kv_b_proj", self.norm(f"{name}.kv_a_layernorm", kv, 1e-6))
        k, v = kv.view(len(x), heads, -1).tensor_split([c.qk_nope_head_dim], -1)
        k = torch.cat([k, self.rope(rotary[:, None]).expand(-1, heads, -1)], -1)
        q = torch.cat([q[..., : c.qk_nope_head_dim], self.rope(q[..., c.qk_nope_head_dim :])], -1)

        scores = None
        causal = torch.ones(len(x), len(x), dtype=torch.bool).tril()
        if f"{name}.indexer.wk.weight" in self.w:
            scores = self.index_scores(f"{name}.indexer", x.detach(), latent.detach())
            order = scores.masked_fill(~causal, -torch.inf).argsort(descending=True, stable=True)
            allowed = causal & (order.argsort() < c.index_topk)
        if not self.sparse:
            allowed = causal
        logits = torch.einsum("thw,shw->hts", q, k) / q.shape[-1] ** 0.5
        p = logits.masked_fill(~allowed, -torch.inf).softmax(-1)
        if scores is not None:
            target = p.mean(0).detach()
            log_q = scores.masked_fill(~allowed, -torch.inf).log_softmax(-1)
            terms = target[allowed] * (target[allowed].clamp_min(1e-10).log() - log_q[allowed])
            self.indexer_loss = self.indexer_loss + terms.sum()
        return self.linear(f"{name}.o_proj", torch.einsum("hts,shw->thw", p, v).flatten(1)), allowed

    def mlp(self, name, x):
        gated = silu(self.linear(f"{name}.gate_proj", x)) * self.linear(f"{name}.up_proj", x)
        return self.linear(f"{name}.down_proj", gated)

    def moe(self, name, x):
        experts, chosen = self.c.n_routed_experts, self.c.num_experts_per_tok
        logits = self.linear(f"{name}.gate", x)
        bias = self.w.get(f"{name}.gate.e_score_correction_bias")
        scores = logits.softmax(-1) if bias is None else logits.sigmoid()
        picks = (scores if bias is None else scores + bias).topk(chosen).indices
        weights = scores * torch.zeros_like(scores).scatter(1, picks, 1)
        if self.c.norm_topk_prob:
            weights = weights / weights.sum(-1, keepdim=True)

        p = scores / scores.sum(-1, keepdim=True)
        counts = torch.bincount(p.topk(chosen).indices.flatten(), minlength=experts)
        shares = counts.double() * experts / (chosen * len(x))
        self.balance_loss = self.balance_loss + (shares * p.mean(0)).sum()

        routed = sum(weights[:, [e]] * self.mlp(f"{name}.experts.{e}", x) for e in range(experts))
        return self.c.routed_scaling_factor * routed + self.mlp(f"{name}.shared_experts", x)

    def layer(self, name, h, allowed):
        x = self.norm(f"{name}.input_layernorm", h)
        attended, allowed = self.attention(f"{name}.self_attn", x, allowed)
        h = h + attended
        mlp = self.moe if f"{name}.mlp.gate.weight" in self.w else self.mlp
        return h + mlp(f"{name}.mlp", self.norm(f"{name}.post_attention_layernorm", h)), allowed

    def document(self, ids, labels, mtp_layers):
        """Return the logits, and for each depth from 0 its summed loss and count of targets."""
        embedding = self.w["model.embed_tokens.weight"]
        h, allowed = embedding[ids], None
        for i in range(self.c.num_hidden_layers):
            h, allowed = self.layer(f"model.layers.{i}", h, allowed)
        states = [self.norm("model.norm", h)]
        for depth, i in enumerate(mtp_layers, start=1):
            name = f"model.layers.{i}"
            later = self.norm(f"{name}.enorm", embedding[shifted(ids, depth, 0)])
            joined = torch.cat([later, self.norm(f"{name}.hnorm", states[-1])], -1)
            h, _ = self.layer(name, self.linear(f"{name}.eh_proj", joined), None)
            states.append(self.norm(f"{name}.shared_head.norm", h))
        logits = [state @ self.w.get("lm_head.weight", embedding).T for state in states]
        targets = [shifted(labels, depth + 1, -100) for depth in range(len(states))]
        sums = [cross_entropy(x, t, reduction="sum") for x, t in zip(logits, targets, strict=True)]
        return logits[0], torch.stack(sums), torch.stack([(t >= 0).sum() for t in targets])


def shifted(values, places, vacant):
    return torch.cat([values, torch.full((places,), vacant)])[places:]


def documents(batch):
    """Each document's ids and labels, without padding."""
    fields = ("input_ids", "labels", "position_ids", "attention_mask")
    for ids, labels, positions, real in zip(*(batch[f] for f in fields), strict=True):
        cuts = (positions[real == 1] == 0).nonzero().flatten().tolist()
        pieces = (t[real == 1].tensor_split([cut for cut in cuts if cut]) for t in (ids, labels))
        yield from zip(*pieces, strict=True)


def probe(config, weights, batch, loss_weights, mtp_layers=(), warmup=False):
    """What `moxie probe` should write, but for the logits; and the logits of the real tokens."""
    model = Formulas(config, weights, sparse=hasattr(config, "index_topk") and not warmup)
    results = [model.document(ids, labels, mtp_layers) for ids, labels in documents(batch)]
    means = sum(r[1] for r in results) / sum(r[2] for r in results)
    losses = {
        "lm": means[0],
        "mtp": means[1:].sum() / max(len(mtp_layers), 1),
        "indexer": model.indexer_loss / batch["attention_mask"].sum(),
        "balance": model.balance_loss / len(results),
    }
    losses = {name: loss * (name == "lm" or name in loss_weights) for name, loss in losses.items()}
    total = sum(loss_weights.get(name, 1) * loss for name, loss in losses.items())
    total.backward()
    result = {f"{name}_loss": loss for name, loss in losses.items()} | {"loss": total}
    for name, weight in model.w.items():
        if weight.grad is not None and (".indexer." in name or not warmup):
            result[f"grad.{name}"] = weight.grad
    logits = torch.cat([r[0] for r in results]).detach().float()
    return {name: t.detach().float() for name, t in result.items()}, logits
