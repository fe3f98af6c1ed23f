"""Muon with the per-head split and QK-clip, written from the formulas, for a transformers model."""

import sys

import torch


def orthogonalised(matrix):
    tall = matrix.shape[0] > matrix.shape[1]
    x = (matrix.T if tall else matrix).double()
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        a = x @ x.T
        x = 3.4445 * x + (-4.7750 * a + 2.0315 * a @ a) @ x
    return (x.T if tall else x).float()


def takes(name, weight):
    outer = ("embed_tokens", "lm_head", "mlp.gate.", "indexer")
    return weight.ndim > 1 and not any(part in name for part in outer)


class Muon:
    def __init__(self, model, limit):
        self.model, self.limit = model, limit
        self.weights = {n: w for n, w in model.named_parameters() if takes(n, w)}
        self.momenta = {n: torch.zeros_like(w) for n, w in self.weights.items()}
        self.largest, self.clipped = {}, 0
        self.modeling = sys.modules[type(model).__module__]
        self.attend = self.modeling.eager_attention_forward
        self.modeling.eager_attention_forward = self.watch

    def close(self):
        self.modeling.eager_attention_forward = self.attend

    def watch(self, module, query, key, value, mask, scaling, **rest):
        logits = query @ key.transpose(2, 3) * scaling + mask
        self.largest[module] = logits.detach().amax((0, 2, 3))
        return self.attend(module, query, key, value, mask, scaling, **rest)

    def matrices(self, name, tensor):
        c = self.model.config
        if tensor.ndim == 3:
            return [m for e in tensor for m in e.chunk(2 if "gate_up" in name else 1)]
        if "q_b_proj" in name:
            return tensor.chunk(c.num_attention_heads)
        if "kv_b_proj" in name:
            return tensor.split([c.qk_nope_head_dim, c.v_head_dim] * c.num_attention_heads)
        return [tensor]

    @torch.no_grad()
    def step(self, rate):
        for name, weight in self.weights.items():
            self.momenta[name].mul_(0.95).add_(weight.grad)
            direction = weight.grad + 0.95 * self.momenta[name]
            pairs = zip(self.matrices(name, weight), self.matrices(name, direction), strict=True)
            for w, d in pairs:
                w -= rate * (0.2 * max(w.shape) ** 0.5 * orthogonalised(d) + 0.1 * w)

        nope, heads = self.model.config.qk_nope_head_dim, self.model.config.num_attention_heads
        for module, largest in self.largest.items():
            queries, keys = (p.weight.chunk(heads) for p in (module.q_b_proj, module.kv_b_proj))
            for head in (largest > self.limit).nonzero().flatten():
                factor = self.limit / largest[head]
                queries[head][:nope] *= factor**0.5
                queries[head][nope:] *= factor
                keys[head][:nope] *= factor**0.5
                self.clipped += 1
