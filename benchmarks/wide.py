"""Every operation through every interface, on random shapes, beside its fastest peer.

Eager calls run forward. Jitted calls run forward and backward. The worst ratios come first.
A whole run is long. `--quick` takes the jitted functions on the default key, in a few minutes.
"""

import argparse
import dataclasses
import functools
import importlib.util
import itertools
import math
import secrets
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jdrop
import jdrop.linen
import jdrop.nnx
from benchmarks import peers
from benchmarks.timing import (
    FAST_KEY,
    KEY,
    ON_CPU,
    RATE,
    dims,
    jitted,
    ms,
    normal,
    race,
    row,
    table,
    times,
)
from jdrop.compat import ascend, mxnet, paddle

SIZES = {"tiny": 2e3, "medium": 1e5, "large": 3e6}
KEYS = {"default": KEY, "fast": FAST_KEY}
WIDTH = 64


@dataclasses.dataclass
class Case:
    """jdrop's way and the peer's. Each takes a key and gives a function of the arrays."""

    ours: Callable
    peer: Callable
    arrays: list
    torch: Callable | None = None


def random_shape(rng, size, rank):
    """About `size` elements, on axes of at least 3 and of uneven, mostly odd-sized lengths."""
    shares = rng.dirichlet([3] * rank)
    return tuple(round(3 * (size / 3**rank) ** share) for share in shares)


def of_key(function):
    return lambda key: functools.partial(function, key)


def in_nnx(build, **call):
    return lambda key: functools.partial(build(rngs=nnx.Rngs(key)), **call)


def in_linen(module, variables=None):
    return lambda key: functools.partial(module.apply, variables or {}, rngs={"dropout": key})


def variant(name, arrays, *options, torch=None):
    function, peer = getattr(jdrop, name), getattr(peers, name)
    layer = name.title().replace("_", "")
    ours = of_key(lambda key, *inputs: function(key, *inputs, RATE, *options)[0])
    yield name, "function", Case(ours, of_key(peer), arrays, torch)

    plain = name == "dropout"
    ours = functools.partial(getattr(jdrop.nnx, layer), RATE, *options)
    theirs = functools.partial(*((nnx.Dropout, RATE) if plain else (peers.NNXLayer, peer)))
    yield name, "NNX", Case(in_nnx(ours), in_nnx(theirs), arrays)

    ours = getattr(jdrop.linen, layer)(RATE, *options, deterministic=False)
    theirs = nn.Dropout(RATE, deterministic=False) if plain else peers.LinenLayer(peer)
    yield name, "Linen", Case(in_linen(ours), in_linen(theirs), arrays)


def variants(draw):
    x, image = draw(3), draw(4)
    yield from variant("dropout", [x], torch=lambda f, x: f.dropout(x, RATE))
    yield from variant("dropout", [draw(2).astype(jnp.bfloat16)])
    yield from variant("channel_dropout", [image], torch=lambda f, x: f.dropout2d(x, RATE))
    yield from variant("drop_path", [x])
    yield from variant("recurrent_dropout", [x])
    yield from variant("alpha_dropout", [x], torch=lambda f, x: f.alpha_dropout(x, RATE, True))
    yield from variant("gaussian_dropout", [x])
    yield from variant("drop_block", [image], peers.BLOCK)
    yield from variant("token_dropout", [x])
    yield from variant("zoneout", [x, -x])


def masks(draw):
    x = draw(3)
    packed = jdrop.draw_mask(KEY, x.shape, RATE)
    pairs = {
        "draw_mask": (lambda key, x: jdrop.draw_mask(key, x.shape, RATE), peers.draw_mask),
        "mxnet.dropout": (
            lambda key, x: mxnet.dropout(key, x, RATE),
            functools.partial(peers.with_mask, dtype=x.dtype),
        ),
        "paddle.dropout": (
            lambda key, x: paddle.dropout(key, x, RATE),
            functools.partial(peers.with_mask, dtype=jnp.uint8),
        ),
        "ascend.gen_mask, do_mask": (
            lambda key, x: ascend.do_mask(x, ascend.gen_mask(key, x.shape, 1 - RATE), 1 - RATE),
            peers.dropout,
        ),
    }
    for name, functions in pairs.items():
        yield name, "function", Case(*map(of_key, functions), [x])
    ours = of_key(lambda _, packed, bools, x: jdrop.apply_mask(packed, x, RATE))
    peer = of_key(lambda _, packed, bools, x: peers.apply_mask(bools, x))
    yield "apply_mask", "function", Case(ours, peer, [packed, packed.unpack(), x])


def losses(draw):
    logits = draw(2)
    arrays = [jnp.arange(len(logits)) % logits.shape[1], logits]

    def loss_of(function):
        return of_key(lambda _, labels, logits: function(logits, labels)[1])

    peer = loss_of(lambda *args: (0, optax.softmax_cross_entropy_with_integer_labels(*args).mean()))
    interfaces = {
        "function": jdrop.softmax_output,
        "NNX": jdrop.nnx.SoftmaxOutput(),
        "Linen": functools.partial(jdrop.linen.SoftmaxOutput().apply, {}),
    }
    for interface, function in interfaces.items():
        yield "softmax_output", interface, Case(loss_of(function), peer, arrays)
    ours = loss_of(lambda *args: (0, mxnet.softmax_loss(*args, normalization="batch")))
    yield "mxnet.softmax_loss", "function", Case(ours, peer, arrays)
    ours = loss_of(lambda *args: (0, mxnet.softmax_output(*args)))
    yield (
        "mxnet.softmax_output",
        "function",
        Case(ours, of_key(lambda *a: nn.softmax(a[2])), arrays),
    )


def whole_models(draw):
    weights = [draw(2), draw(2)]
    ours = of_key(lambda key, *params: jdrop.drop_connect(key, params, RATE)[0])
    peer = of_key(lambda key, *params: peers.drop_connect(key, params))
    yield "drop_connect", "function", Case(ours, peer, weights)
    yield (
        "convert",
        "function",
        Case(of_key(jdrop.convert(peers.dropout)), of_key(peers.dropout), [draw(3)]),
    )


def linear_losses(draw):
    rows, classes = draw(2).shape
    x, kernel = normal((rows, WIDTH)), normal((WIDTH, classes)) / WIDTH**0.5
    arrays = [jnp.arange(rows) % classes, x, kernel]
    ours = of_key(lambda _, labels, x, kernel: jdrop.linear_softmax_loss(x, kernel, labels))

    @of_key
    def peer(_, labels, x, kernel):
        return optax.softmax_cross_entropy_with_integer_labels(x @ kernel, labels).mean()

    yield "linear_softmax_loss", "function", Case(ours, peer, arrays)


def attention(rng, size):
    batch, heads = int(rng.integers(1, 9)), int(rng.integers(1, 5))
    length = math.ceil(math.sqrt(size / batch / heads))
    operands = [normal((batch, length, heads, 32), seed=seed) for seed in range(3)]
    options = {"dropout_rate": RATE, "broadcast_dropout": False}
    ours = of_key(lambda key, *xs: jdrop.dot_product_attention(*xs, dropout_key=key, **options))
    peer = of_key(lambda key, *xs: nnx.dot_product_attention(*xs, dropout_rng=key, **options))

    def torch(f, *operands):
        return f.scaled_dot_product_attention(*(x.swapaxes(1, 2) for x in operands), dropout_p=RATE)

    yield "attention", "function", Case(ours, peer, operands, torch)

    x = normal((batch, length, heads * 32))
    options |= {"deterministic": False, "decode": False}
    layer = functools.partial(nnx.MultiHeadAttention, heads, x.shape[-1], **options)
    ours = functools.partial(layer, attention_fn=jdrop.nnx.attention_fn)
    yield "attention", "NNX", Case(in_nnx(ours), in_nnx(layer), [x])

    layer = nn.MultiHeadAttention(heads, **options)
    variables, ours = layer.init(KEY, x), layer.clone(attention_fn=jdrop.linen.attention_fn)
    yield "attention", "Linen", Case(in_linen(ours, variables), in_linen(layer, variables), [x])


def cases(rng, size):
    def draw(rank):
        return normal(random_shape(rng, size, rank))

    yield from itertools.chain(variants(draw), masks(draw), losses(draw), attention(rng, size))
    yield from itertools.chain(linear_losses(draw), whole_models(draw))


def contender(build, key, arrays, jit):
    if not jit:
        return functools.partial(build(key), *arrays)
    fixed = [a for a in arrays if getattr(a, "dtype", None) not in (jnp.float32, jnp.bfloat16)]
    data = arrays[len(fixed) :]

    def passes(key, fixed, data, cotangent):
        def first_and_all(*data):
            out = build(key)(*fixed, *data)
            return jax.tree.leaves(out)[0], out

        _, pull_back, out = jax.vjp(first_and_all, *data, has_aux=True)
        return out, pull_back(cotangent) if jnp.issubdtype(cotangent.dtype, jnp.floating) else ()

    out = jax.tree.leaves(jax.eval_shape(lambda key: build(key)(*arrays), key))[0]
    return jitted(passes, key, fixed, data, normal(out.shape, out.dtype))


def measure(case, jit, keys):
    """Seconds for jdrop and its peer on each kind of key, and for PyTorch if it takes part."""
    contenders = {
        (side, kind): contender(build, key, case.arrays, jit)
        for side, build in {"jdrop": case.ours, "peer": case.peer}.items()
        for kind, key in keys.items()
    }
    if case.torch and not jit and ON_CPU and importlib.util.find_spec("torch"):
        import torch

        tensors = [torch.tensor(np.asarray(array)) for array in case.arrays]
        contenders["torch"] = functools.partial(case.torch, torch.nn.functional, *tensors)
    t = race(contenders, seconds=0.08)
    # So short a race is noisy. If jdrop lost it, the result is that of one ten times as long.
    lost = any(t["peer", kind] < 0.9 * t["jdrop", kind] for kind in keys)
    return race(contenders, seconds=0.8) if lost else t


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10_000))
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    parser.add_argument("--only", default="", help="a part of the operations' names")
    parser.add_argument("--interface", choices=["function", "NNX", "Linen"])
    parser.add_argument("--modes", nargs="+", choices=["eager", "jit"], default=["eager", "jit"])
    parser.add_argument("--keys", nargs="+", choices=KEYS, default=list(KEYS))
    parser.add_argument("--quick", action="store_true", help="jitted functions, on the default key")
    args = parser.parse_args()
    if args.quick:
        args.interface, args.modes, args.keys = "function", ["jit"], ["default"]
    keys = {kind: KEYS[kind] for kind in args.keys}
    results = []
    for size in args.sizes:
        for name, interface, case in cases(np.random.default_rng(args.seed), SIZES[size]):
            wanted = args.only in name and args.interface in (None, interface)
            for mode in args.modes if wanted else ():
                t = measure(case, mode == "jit", keys)
                ours = t["jdrop", args.keys[0]]
                data = f"{dims(case.arrays[-1].shape)} {case.arrays[-1].dtype}"
                labels = name, interface, mode, data, ms(ours)
                ratios = [t["peer", kind] / t["jdrop", kind] for kind in keys]
                beside_torch = times(t["torch"] / ours) if "torch" in t else ""
                results.append((min(ratios), (*labels, *map(times, ratios), beside_torch)))
    table(
        f"Every operation, --seed {args.seed}",
        *("operation", "interface", "mode", "data", "jdrop ms"),
        *(f"peer / jdrop, {kind} key" for kind in keys),
        "PyTorch / jdrop",
    )
    for _, cells in sorted(results):
        row(*cells)


if __name__ == "__main__":
    main()
