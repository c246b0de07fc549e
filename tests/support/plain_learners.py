"""Every method on its `conv4` network in ordinary torch, one task at a time, from a learner's tensors by name.

Each function maps lists of per-task tensors to a list of per-task logits and a penalty. Tasks meet only in the norms
whose moments span the batch.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as fn

from dcn_meta.models import LearnerSpec


@dataclass
class Plain:
    spec: LearnerSpec
    p: dict
    """The learner's parameters and buffers."""
    training: bool
    noise: list
    """The learner's normal draws, in order."""

    def __call__(self, support, labels, queries):
        return _METHODS[self.spec.method](self, list(support), list(labels), list(queries))

    def conv(self, name, x):
        return fn.conv2d(x, self.p[f"{name}.weight"], self.p.get(f"{name}.bias"), padding=1)

    def batch_norm(self, name, xs, eps=1e-5):
        mean, variance = moments(torch.cat(xs)) if self.training else self.p[f"{name}.running"]
        return [affine(x, mean, variance, self.p[f"{name}.weight"], self.p[f"{name}.bias"], eps) for x in xs]

    def blocks(self, name, xs, count, pool):
        for i in range(count):
            xs = self.batch_norm(f"{name}.{i}.norm", [self.conv(f"{name}.{i}.conv", x) for x in xs])
            xs = [pool(x.relu(), 2) for x in xs]
        return xs

    def linear(self, name, x):
        return fn.linear(x, self.p[f"{name}.weight"], self.p[f"{name}.bias"])


def moments(x):
    return x.mean((0, 2, 3)), x.var((0, 2, 3), correction=0)


def affine(x, mean, variance, weight, bias, eps=1e-5):
    return ((x.movedim(1, 3) - mean) / (variance + eps).sqrt() * weight + bias).movedim(3, 1)


def own_norm(w, name, x, shots, eps=1e-5):
    """Batch norm of one task, by the moments of its first `shots` samples."""
    return affine(x, *moments(x[:shots]), w[f"{name}.weight"], w[f"{name}.bias"], eps)


def filters(flat):
    return flat.view(3, 3, 64, 64).permute(2, 3, 0, 1)


def max_pool_up(x):
    return fn.max_pool2d(x, 2, ceil_mode=True)


# The methods with an inner loop. `make_pass(fast, step, is_query)` gives a pass: `net(task, x, shots)`.


def inner_loop(model, fast, make_pass, support, labels, queries):
    spec, names = model.spec, list(fast[0])
    steps = spec.inner_steps if model.training or spec.eval_steps is None else spec.eval_steps
    fast = [{name: value.clone() for name, value in task.items()} for task in fast]
    for step in range(steps):
        net = make_pass(fast, step, False)
        loss = sum(fn.cross_entropy(net(t, x, None), labels[t]) for t, x in enumerate(support))
        leaves = [task[name] for task in fast for name in names]
        flat = torch.autograd.grad(loss, leaves, retain_graph=True, create_graph=not spec.first_order)
        fast = [update(model, task, flat[t * len(names) : (t + 1) * len(names)]) for t, task in enumerate(fast)]
    net = make_pass(fast, steps, True)
    if spec.transductive:
        return [net(t, x, None) for t, x in enumerate(queries)], fast
    shots = len(support[0])
    return [net(t, torch.cat((support[t], x)), shots)[shots:] for t, x in enumerate(queries)], fast


def update(model, values, grads):
    spec, start, new = model.spec, 0, {}
    factor = 1.0
    if spec.inner_clip is not None:
        factor = min(1.0, spec.inner_clip / (math.sqrt(sum(g.square().sum().item() for g in grads)) + 1e-6))
    for (name, value), grad in zip(values.items(), grads, strict=True):
        shape = (len(value), 1, 1) if name.endswith("latent") else ()
        own, start = slice(start, start + math.prod(shape)), start + math.prod(shape)
        lr = model.p["rule.lr"][own].view(shape) if "rule.lr" in model.p else spec.inner_lr
        decay = model.p["rule.decay"][own].view(shape) if "rule.decay" in model.p else spec.inner_decay
        new[name] = value - (lr.exp() if spec.rates == "log" else lr) * factor * grad - decay * value
    return new


def maml(model, support, labels, queries):
    def make_pass(fast, step, is_query):
        def net(t, x, shots):
            for i in range(4):
                x = fn.conv2d(x, fast[t][f"net.{i}.conv.weight"], padding=1)
                x = fn.max_pool2d(own_norm(fast[t], f"net.{i}.norm", x, shots).relu(), 2)
            return fn.linear(x.movedim(1, 3).flatten(1), fast[t]["net.5.weight"], fast[t]["net.5.bias"])

        return net

    start = {name: value for name, value in model.p.items() if name.startswith("net.")}
    return inner_loop(model, [start] * len(support), make_pass, support, labels, queries)[0], 0


_ORDINARY = [f"net.{layer}.{part}" for layer in (1, 3, 5) for part in ("weight", "bias")]


def classify(w, x, shots, conv):
    """The adapted part of DCN4 and LEO4. `conv(i, x)` is convolution i."""
    for i in range(2):
        x = own_norm(w, f"net.{2 * i + 1}", conv(i, x), shots).relu()
    return fn.linear(x.mean((2, 3)), w["net.5.weight"], w["net.5.bias"])


def choose(x, weight):
    """Routing from `[N, C, H, W]` with weights `[C, P, F]`, to firing strengths `[P, 2**F]`."""
    inputs = fn.unfold(x, 3, padding=1).unflatten(1, (64, 9)).permute(2, 1, 0, 3).flatten(2)
    votes = (inputs[..., None] * weight.transpose(0, 1)[:, :, None]).flatten(1, 2)
    logits = torch.zeros_like(votes)
    for _ in range(3):
        total = (logits.softmax(2) * votes).sum(1)
        length = total.norm(dim=1, keepdim=True)
        v = total * length**2 / (1 + length**2) / (length + 1e-5)
        logits = votes * v[:, None]
    state = (v + 1) / 2
    bits = torch.tensor([[head >> shift & 1 for shift in (3, 2, 1, 0)] for head in range(16)]).bool()
    return torch.where(bits, 1 - state[:, None], state[:, None]).prod(2)


def dcn(model, support, labels, queries):
    p, choices = model.p, {}
    d = {name.removeprefix("net.0.decoder."): value for name, value in p.items()}

    def make_pass(fast, step, is_query):
        latents = [torch.cat((w["net.0.latent"], w["net.2.latent"])) for w in fast]
        hidden = [torch.cat([z @ matrix.T for matrix in d["glt"]], 1) for z in latents]
        rows = torch.cat(hidden).flatten(0, 1)
        running = p["moments"][min(step, len(p["moments"]) - 1)]
        mean, variance = (rows.mean(0), rows.var(0, correction=0)) if model.training else running
        hidden = [fn.elu((h - mean) / (variance + 1e-5).sqrt() * d["hidden_weight"] + d["hidden_bias"]) for h in hidden]

        def conv(t, i, x):
            if not is_query:
                choices[t, i] = choose(x, d["capsules.64x9"]) if model.spec.choice else x.new_ones(9, 1)
            heads = torch.einsum("pgi,msi->pmgs", hidden[t][9 * i : 9 * i + 9], d["heads_weight"]) + d["heads_bias"]
            tiles = torch.einsum("pmgs,ps->pmg", fn.softshrink(heads, 0.01), choices[t, i]).flatten(1)
            tiles = fn.layer_norm(tiles, (4096,)) * p[f"net.{2 * i}.gain"][:, None] + p[f"net.{2 * i}.shift"][:, None]
            return fn.conv2d(x, filters(tiles), padding=1)

        return lambda t, x, shots: classify(fast[t], x, shots, lambda i, x: conv(t, i, x))

    start = {name: p[name] for name in ("net.0.latent", *_ORDINARY[:2], "net.2.latent", *_ORDINARY[2:])}
    support, queries = (model.blocks("embedding", xs, 2, fn.avg_pool2d) for xs in (support, queries))
    return inner_loop(model, [start] * len(support), make_pass, support, labels, queries)[0], 0


def leo(model, support, labels, queries):
    def encode(i, x):
        for layer in (0, 2):
            x = fn.instance_norm(model.conv(f"encoders.{i}.{layer}", x)).relu()
        return model.conv(f"encoders.{i}.5", x).mean((0, 2, 3)).view(2, 32)

    def make_pass(fast, step, is_query):
        noise = [model.noise.pop(0) for _ in range(2)] if model.training else None

        def conv(t, i, x):
            weight = model.linear(f"net.{2 * i}.to_weight", fast[t][_CODES[i]])
            if model.training:
                raw = model.linear(f"net.{2 * i}.to_scale", fast[t][_CODES[i]])
                weight = weight + noise[i][:, t].flatten() * (raw.exp() - 1 + math.sqrt(2 / (32 + 36864))).clamp(
                    min=1e-10
                )
            return fn.conv2d(x, filters(weight), padding=1)

        return lambda t, x, shots: classify(fast[t], x, shots, lambda i, x: conv(t, i, x))

    support, queries = (model.blocks("embedding", xs, 2, fn.avg_pool2d) for xs in (support, queries))
    noise = model.noise.pop(0) if model.training else torch.zeros(len(support), 64)
    starts, penalty = [], 0
    for t, x in enumerate(support):
        mean, log_scale = torch.cat((encode(0, x), encode(1, x)), 1)
        gaussian, prior = torch.distributions.Normal(mean, log_scale.exp()), torch.distributions.Normal(0, 1)
        penalty += 0.1 * torch.distributions.kl_divergence(gaussian, prior).mean()
        codes = dict(zip(_CODES, (mean + log_scale.exp() * noise[t]).chunk(2), strict=True))
        starts.append({name: model.p[name] for name in _ORDINARY} | codes)
    outputs, ends = inner_loop(model, starts, make_pass, support, labels, queries)
    for start, end in zip(starts, ends, strict=True):
        penalty += 1e-8 * sum((start[name] - end[name].detach()).square().sum() for name in _CODES)
    return outputs, penalty / len(support)


_CODES = "net.0.code", "net.2.code"


# The methods without one.


def attend(model, keys, labels, queries):
    cosines = fn.cosine_similarity(queries.flatten(1)[:, None], keys.flatten(1)[None], dim=2)
    attention = (cosines / model.p["log_temperature"].exp()).softmax(1)
    pooled = torch.stack([attention[:, labels == way].mean(1) for way in range(labels.max() + 1)], 1)
    return pooled / pooled.sum(1, keepdim=True)


def matching(model, support, labels, queries):
    support, queries = (model.blocks("net", xs, 4, fn.max_pool2d) for xs in (support, queries))
    return [attend(model, *task).log() for task in zip(support, labels, queries, strict=True)], 0


def proto(model, support, labels, queries):
    support, queries = (model.blocks("net", xs, 4, fn.max_pool2d) for xs in (support, queries))
    outputs = []
    for x, y, q in zip(support, labels, queries, strict=True):
        means = torch.stack([x[y == way].mean(0) for way in range(y.max() + 1)])
        outputs.append(-(q[:, None] - means).square().sum((2, 3, 4)) / model.p["log_temperature"].exp())
    return outputs, 0


def lgm(model, support, labels, queries):
    spec, shots = model.spec, len(support[0])

    def norm(name, xs, shots=None):
        if spec.intertask_norm:
            return model.batch_norm(name, xs, 1e-3)
        return [own_norm(model.p, name, x, shots, 1e-3) for x in xs]

    def embed(xs, shots=None):
        for i in range(4):
            xs = norm(f"embedding.{i}.norm", [model.conv(f"embedding.{i}.conv", x) for x in xs], shots)
            xs = [max_pool_up(x.relu()) if i < 3 else x.relu() for x in xs]
        return xs

    def encode(xs):
        for i in (0, 3):
            xs = [max_pool_up(x) for x in norm(f"encoder.{i + 2}", [model.conv(f"encoder.{i}", x).relu() for x in xs])]
        return [model.conv("encoder.7", x).mean((0, 2, 3)).view(2, 32) for x in xs]

    def target(codes, x):
        for layer, code in zip((0, 3), codes, strict=True):
            weight = filters(model.linear(f"net.{layer}.to_weight", code))
            weight = weight / (weight.square().sum((1, 2, 3), keepdim=True) + 1e-12).sqrt()
            x = fn.conv2d(x, weight, model.linear(f"net.{layer}.to_bias", code), padding=1)
            x = max_pool_up(x.relu()) if layer == 0 else x
        return x

    if spec.intertask_norm or spec.transductive:
        queries = embed(queries)
    else:
        queries = [x[shots:] for x in embed([torch.cat(pair) for pair in zip(support, queries, strict=True)], shots)]
    support = embed(support)
    gaussians = encode(support) if spec.context_encoder else support[0].new_zeros(len(support), 2, 32)
    noise = (model.noise.pop(0) if model.noise else torch.zeros(1, 2, 1, 32)).expand(-1, -1, len(support), -1)
    outputs = []
    for t, (mean, log_variance) in enumerate(gaussians):
        samples = mean + log_variance.exp().sqrt() * noise[:, :, t]
        answers = [attend(model, target(codes, support[t]), labels[t], target(codes, queries[t])) for codes in samples]
        outputs.append((sum(answers) / len(answers)).log())
    return outputs, 0


_METHODS = {"maml": maml, "dcn": dcn, "leo": leo, "matching": matching, "proto": proto, "lgm": lgm}
