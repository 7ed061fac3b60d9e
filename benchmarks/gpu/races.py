"""The races in JAX. Each job gives its cases' labels, and for each a maker of every contender."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jdrop
import jdrop.nnx
from benchmarks import core, h100, timing
from benchmarks.gpu import plan
from benchmarks.gpu.plan import RATE
from benchmarks.patterns import soft_cap
from benchmarks.timing import KEY, ON_CPU, both_passes, jitted

RBG = timing.FAST_KEYS["rbg"]
KERNEL = functools.partial(jdrop.nnx.attention_fn, implementation="mosaic_gpu")


def cudnn(query, key, value, *, is_causal=False, **_):
    """`jax.nn` has no dropout. A rehearsal has no cuDNN either."""
    implementation = "xla" if ON_CPU else "cudnn"
    return jax.nn.dot_product_attention(
        query, key, value, is_causal=is_causal, implementation=implementation
    )


ATTENTION_FNS = {
    "kernel": KERNEL,
    "kernel, no dropout": functools.partial(KERNEL, deterministic=True),
    "XLA": functools.partial(jdrop.nnx.attention_fn, implementation="xla"),
    "Flax": nnx.dot_product_attention,
    "Flax, rbg key": nnx.dot_product_attention,
    "cuDNN, no dropout": cudnn,
}


def filled(tree):
    """Random arrays in place of the types in `tree`."""
    leaves, structure = jax.tree.flatten(tree)

    def one(x, seed):
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        key = jax.random.key(seed, impl="rbg")
        if jnp.issubdtype(x.dtype, jnp.integer):
            return jax.random.randint(key, x.shape, 0, 1000, x.dtype)
        return jax.random.normal(key, x.shape, x.dtype)

    return structure.unflatten(map(one, leaves, range(len(leaves))))


def maker(function, *args):
    return lambda: jitted(function, *filled(args))


def key_for(contender):
    return RBG if "rbg" in contender else KEY


def dropout(rehearsal):
    shapes = [(4, 256)] if rehearsal else [(8, 512, 1024), (32, 1024, 1024), (64, 56, 56, 256)]
    functions = {"jdrop": core.ours, "floor": core.floor, "Flax": core.flaxs}
    for shape in shapes:
        x = h100.half(*shape)
        yield (
            plan.label(shape),
            {
                name: maker(both_passes(function), key_for(name), x, x)
                for name, function in (functions | {"Flax, rbg key": core.flaxs}).items()
            },
        )


def operations(rehearsal):
    for name, (ours, peer), arrays in h100.programs():
        if name == "dropout" or name.startswith("attention"):
            continue
        if rehearsal:
            arrays = [h100.half(4, 256)]
        yield name, {"jdrop": maker(ours, KEY, *arrays), "its peer": maker(peer, KEY, *arrays)}
        if rehearsal:
            return


def attention_passes(attention_fn, case, key=KEY):
    """Both passes with a decision for each weight, as in PyTorch, and their arguments."""
    options = {"dropout_rate": RATE, "broadcast_dropout": False, "is_causal": case[4]}

    def attend(key, operands):
        return attention_fn(*operands, dropout_rng=key, **options)

    x = h100.half(*case[:4])
    return both_passes(attend), key, [x, x, x], x


def attention(rehearsal):
    for case in plan.attention_cases(rehearsal):
        yield (
            plan.label(case),
            {
                name: maker(*attention_passes(function, case, key_for(name)))
                for name, function in ATTENTION_FNS.items()
            },
        )


def patterns(rehearsal):
    """Calls on which the kernels may lose to XLA."""
    cases = [
        ("", (512, 16, 16, 12, 64), {}),
        ("", (128, 64, 64, 12, 64), {}),
        (", decoding", (32, 1, 2048, 16, 128), {"dropout_rate": 0.0}),
        (", few keys", (8, 4096, 77, 8, 64), {}),
        (", one example", (1, 256, 256, 4, 64), {}),
        (", learned bias", (8, 512, 512, 12, 64), {"bias": h100.half(1, 12, 512, 512)}),
        (", soft cap", (4, 2048, 2048, 8, 128), {"score_fn": soft_cap, "is_causal": True}),
        (
            ", 8 segments",
            (2, 4096, 4096, 8, 64),
            {"segment_ids": np.arange(8192).reshape(2, -1) // 512},
        ),
        (", window of 128", (1, 8192, 8192, 8, 64), {"local_window_size": (127, 0)}),
        (", window of 128", (1, 65536, 65536, 8, 64), {"local_window_size": (127, 0)}),
    ]
    for kind, sizes, options in [("", (1, 8, 8, 1, 64), {})] if rehearsal else cases:
        examples, queries, keys, heads, depth = sizes
        query, key = (h100.half(examples, n, heads, depth) for n in (queries, keys))
        options = {"dropout_rate": RATE, **options}
        operands = [query, key, key, options.pop("bias", None)]

        def attend(name, key, operands, options=options):
            return jdrop.dot_product_attention(
                *operands, dropout_key=key, implementation=name, **options
            )

        yield (
            plan.label(sizes) + kind,
            {
                contender: maker(both_passes(functools.partial(attend, name)), KEY, operands, query)
                for contender, name in {"kernel": "mosaic_gpu", "XLA": "xla"}.items()
            },
        )


def step(rehearsal):
    from benchmarks.steps import training_step
    from examples.transformer import KINDS, Transformer

    examples, tokens, heads, layers = sizes = (1, 64, 1, 1) if rehearsal else (16, 1024, 16, 4)
    shape = {"context": tokens, "width": 64 * heads, "heads": heads, "layers": layers}
    KINDS.update(kernel=(jdrop.nnx.Dropout, KERNEL), cuDNN=(nnx.Dropout, cudnn))

    def make(kind, rate, key):
        model = Transformer(256, dropout=kind, rate=rate, rngs=nnx.Rngs(0, dropout=key), **shape)
        nnx.update(model, jax.tree.map(jnp.bfloat16, nnx.state(model, nnx.Param)))
        model.tokens.dtype = model.positions.dtype = jnp.bfloat16
        return training_step(model, jax.random.randint(KEY, (examples, tokens), 0, 256))

    yield (
        plan.label(sizes),
        {
            "jdrop, with the kernel": functools.partial(make, "kernel", RATE, KEY),
            "jdrop, with XLA": functools.partial(make, "jdrop", RATE, KEY),
            "Flax": functools.partial(make, "flax", RATE, KEY),
            "Flax, rbg key": functools.partial(make, "flax", RATE, RBG),
            "cuDNN, no dropout": functools.partial(make, "cuDNN", 0.0, KEY),
        },
    )


def tuning(rehearsal):
    """Each change is made to all three kernels."""
    from jdrop._attention.mosaic_gpu import passes
    from jdrop._attention.mosaic_gpu.tuning import Tunings, choose

    changes = {
        "kernels as chosen": lambda t: t,
        "other width": lambda t: t._replace(columns=192 - t.columns, stages=2),
        "other turn-taking": lambda t: t._replace(take_turns=not t.take_turns),
        "short queues": lambda t: t._replace(stages=2),
    }

    def make(change, case):
        function, *args = attention_passes(KERNEL, case)

        def changed(*args):
            jax.clear_caches()  # Or it would find the trace of another setting.
            with mock.patch.object(passes, "choose", lambda c: Tunings(*map(change, choose(c)))):
                return function(*args)

        return jitted(changed, *filled(args))

    cases = [(8, 2048, 16, 64, False), (8, 2048, 8, 128, False)]
    for case in plan.attention_cases(rehearsal) if rehearsal else cases:
        yield plan.label(case), {n: functools.partial(make, c, case) for n, c in changes.items()}
