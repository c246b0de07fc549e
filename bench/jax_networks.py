"""The same meta-gradients in JAX, under jit and vmap: what a user who wants speed picks instead of PyTorch.

Each network takes the parameters of its twin in `networks`, by the same names. Images are channels last.
"""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

Params = dict[str, Array]


def linear(p: Params, name: str, x: Array) -> Array:
    return x @ p[f"{name}.weight"].T + p[f"{name}.bias"]


def conv(weight: Array, x: Array) -> Array:
    """As one matrix product over patches. XLA's own convolution is slower here once vmap gives it groups."""
    side, (_, height, width, _) = weight.shape[-1], x.shape
    x = jnp.pad(x, ((0, 0), (side // 2,) * 2, (side // 2,) * 2, (0, 0)))
    patches = jnp.concatenate([x[:, i : i + height, j : j + width] for i in range(side) for j in range(side)], -1)
    return patches @ weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))


def native_conv(weight: Array, x: Array) -> Array:
    return lax.conv_general_dilated(
        x, weight.transpose(2, 3, 1, 0), (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def standardize(x: Array, axes: int | tuple[int, ...]) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def norm(p: Params, name: str, x: Array, axes: int | tuple[int, ...] = (0, 1, 2)) -> Array:
    return standardize(x, axes) * p[f"{name}.weight"] + p[f"{name}.bias"]


def windows(x: Array) -> Array:
    samples, height, width, channels = x.shape
    return x[:, : height // 2 * 2, : width // 2 * 2].reshape(samples, height // 2, 2, width // 2, 2, channels)


def max_pool(x: Array) -> Array:
    """By pairs: the derivative of `max` over axes gave NaN in ResNet-12."""
    x = windows(x)
    x = jnp.maximum(x[:, :, 0], x[:, :, 1])
    return jnp.maximum(x[:, :, :, 0], x[:, :, :, 1])


def mlp(p: Params, x: Array, _: Callable) -> Array:
    return linear(p, "4", jax.nn.relu(linear(p, "2", jax.nn.relu(linear(p, "0", x)))))


def conv4(p: Params, x: Array, conv: Callable) -> Array:
    x = x.transpose(0, 2, 3, 1)
    for i in range(0, 16, 4):
        x = max_pool(jax.nn.relu(norm(p, str(i + 1), conv(p[f"{i}.weight"], x) + p[f"{i}.bias"])))
    return linear(p, "17", x.reshape(len(x), -1))


def resnet12(p: Params, x: Array, conv: Callable) -> Array:
    x = x.transpose(0, 2, 3, 1)
    for b in range(4):
        y = x
        for i in range(3):
            y = norm(p, f"{b}.norms.{i}", conv(p[f"{b}.convs.{i}.weight"], jax.nn.leaky_relu(y, 0.1) if i else y))
        y += norm(p, f"{b}.norms.3", conv(p[f"{b}.skip.weight"], x))
        x = max_pool(jax.nn.leaky_relu(y, 0.1))
    return linear(p, "6", x.mean((1, 2)))


def siren(p: Params, x: Array, _: Callable) -> Array:
    for i in range(4):
        x = jnp.sin(30 * linear(p, f"layers.{i}", x))
    return linear(p, "out", x)


def transformer(p: Params, x: Array, _: Callable) -> Array:
    x = p["embed.weight"][x] + p["position"]
    for b in ("blocks.0", "blocks.1"):
        qkv = linear(p, f"{b}.qkv", norm(p, f"{b}.norm1", x, -1)).reshape(*x.shape[:2], 3, 4, -1)
        mixed = jax.nn.dot_product_attention(*jnp.moveaxis(qkv, 2, 0), is_causal=True)
        x += linear(p, f"{b}.proj", mixed.reshape(x.shape))
        x += linear(p, f"{b}.down", jax.nn.gelu(linear(p, f"{b}.up", norm(p, f"{b}.norm2", x, -1)), approximate=False))
    return linear(p, "out", norm(p, "norm", x, -1))


NETS = {
    "mlp": mlp,
    "conv4": conv4,
    "resnet12": resnet12,
    "siren": siren,
    "transformer": transformer,
    "transformer-long": transformer,
}


def loss(output: Array, target: Array) -> Array:
    if jnp.issubdtype(target.dtype, jnp.floating):
        return jnp.mean((output - target) ** 2)
    return -jnp.take_along_axis(jax.nn.log_softmax(output), target[..., None], -1).mean()


def maml(name: str, steps: int, lr: float, conv: Callable = conv, looped: bool = False) -> Callable:
    """(parameters, batch) -> (loss, meta-gradient), with the tasks under vmap or under scan."""

    def task_loss(p: Params, x: Array, y: Array) -> Array:
        return loss(NETS[name](p, x, conv), y)

    def outer(p: Params, task: tuple[Array, ...]) -> Array:
        for _ in range(steps):
            p = jax.tree.map(lambda w, g: w - lr * g, p, jax.grad(task_loss)(p, *task[:2]))
        return task_loss(p, *task[2:])

    def scanned(p: Params, batch: tuple[Array, ...]) -> tuple[Array, Params]:
        def add(total: tuple, task: tuple[Array, ...]) -> tuple[tuple, None]:
            return jax.tree.map(lambda a, b: a + b / len(batch[0]), total, jax.value_and_grad(outer)(p, task)), None

        return lax.scan(add, jax.tree.map(jnp.zeros_like, (0.0, p)), batch)[0]

    return jax.jit(
        scanned if looped else jax.value_and_grad(lambda p, batch: jax.vmap(outer, (None, 0))(p, batch).mean())
    )
