"""One job in JAX: `python -m benchmarks.gpu.measure JOB CONTENDER [--rehearse]`."""

import argparse
import functools
import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import jdrop
import jdrop.nnx
from benchmarks import core, timing
from benchmarks.gpu import plan
from benchmarks.gpu.jobs import report
from benchmarks.gpu.plan import RATE
from benchmarks.timing import KEY, ON_CPU, both_passes, jitted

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
    "default": jdrop.nnx.attention_fn,
    "Flax": nnx.dot_product_attention,
    "cuDNN, no dropout": cudnn,
}


def report_time(name, make_contender):
    """A case that raises, as for lack of memory, leaves the later ones to run."""
    try:
        contender = make_contender()
        if "--only-compile" in sys.argv:
            contender.func.lower(*contender.args).compile()
        elif ON_CPU:
            report(name, timing._time(contender, 1))
        else:
            report(name, timing.race({name: contender})[name])
    except Exception:
        traceback.print_exc()
        report(name, "failed")


def normal(shape, count):
    return [jax.random.normal(jax.random.key(seed), shape, "bfloat16") for seed in range(count)]


def dropout(contender, rehearsal):
    function = {"jdrop": core.ours, "floor": core.floor}.get(contender, core.flaxs)
    key = timing.FAST_KEYS["rbg"] if "rbg" in contender else KEY
    for shape in plan.dropout_shapes(rehearsal):
        make = functools.partial(jitted, both_passes(function), key, *normal(shape, 2))
        report_time(plan.label(shape), make)


def attention_passes(contender, case):
    """Both passes with a decision for each weight, as in PyTorch, and their arguments."""
    *operands, cotangent = normal(case[:4], 4)
    options = {"dropout_rate": RATE, "broadcast_dropout": False, "is_causal": case[4]}

    def attend(key, operands):
        return ATTENTION_FNS[contender](*operands, dropout_rng=key, **options)

    return both_passes(attend), KEY, operands, cotangent


def attention(contender, rehearsal):
    for case in plan.attention_cases(rehearsal):
        report_time(plan.label(case), functools.partial(jitted, *attention_passes(contender, case)))


def step(contender, rehearsal):
    from benchmarks.steps import training_step
    from examples.transformer import KINDS, Transformer

    layer = nnx.Dropout if contender == "Flax" else jdrop.nnx.Dropout
    KINDS[contender] = layer, ATTENTION_FNS[contender]
    for sizes in plan.step_sizes(rehearsal):
        examples, tokens, heads, layers = sizes
        shape = {"context": tokens, "width": 64 * heads, "heads": heads, "layers": layers}
        model = Transformer(256, dropout=contender, rate=RATE, rngs=nnx.Rngs(0, dropout=1), **shape)
        nnx.update(model, jax.tree.map(jnp.bfloat16, nnx.state(model, nnx.Param)))
        model.tokens.dtype = model.positions.dtype = jnp.bfloat16
        inputs = jax.random.randint(KEY, (examples, tokens), 0, 256)
        report_time(plan.label(sizes), functools.partial(training_step, model, inputs))


def agreement(_, rehearsal):
    """A race shows under load: with every multiprocessor busy, runs must agree bit for bit."""
    case = plan.attention_cases(rehearsal)[-1]
    (ours, *args), (theirs, *_) = (attention_passes(name, case) for name in ("kernel", "default"))
    run = jax.jit(ours)
    first = jax.tree.leaves(run(*args))
    for got, want in zip(first, jax.tree.leaves(jax.jit(theirs)(*args)), strict=True):
        got, want = np.float32(got), np.float32(want)
        assert np.linalg.norm(got - want) < 0.02 * np.linalg.norm(want)
    for _ in range(1 if rehearsal else 50):
        assert all(map(jnp.array_equal, first, jax.tree.leaves(run(*args))))


def tuning(contender, rehearsal):
    from jdrop._attention.back_end import Call, Cotangents, Dropout
    from jdrop._attention.mosaic_gpu import passes
    from jdrop._attention.mosaic_gpu.tuning import Tunings, choose
    from jdrop._attention.spec import Scoring, Spec, Visibility

    def changed(chosen):
        return {
            "as chosen": chosen,
            "other width": chosen._replace(columns=192 - chosen.columns),
            "other depth of queue": chosen._replace(stages=6 - chosen.stages),
            "other turn-taking": chosen._replace(take_turns=not chosen.take_turns),
        }[contender]

    def backward(field, tunings, *args):
        # XLA removes the kernel whose results are not used.
        return getattr(passes.backward(*args, Scoring(None), tunings), field)

    for case in plan.tuning_cases(rehearsal):
        *operands, cotangent = normal(case[:4], 4)
        # A shared mask takes next to no time to draw, which leaves the kernel's own.
        rate, shape = jnp.float32(RATE), (1, 1, case[1], case[1])
        dropout = Dropout(jax.random.key_data(KEY), rate, 1 / (1 - rate), shape)
        call = Call(*operands, Spec(Visibility(), Scoring(jnp.float32(case[3] ** -0.5))), dropout)
        saved = call, jax.jit(passes.forward)(call), Cotangents(cotangent, None)
        tunings = Tunings(*map(changed, choose(call)))
        runs = {
            "forward": (functools.partial(passes.forward, tunings=tunings), call),
            "queries": (functools.partial(backward, "query", tunings), *saved),
            "keys": (functools.partial(backward, "key", tunings), *saved),
        }
        for kernel, run in runs.items():
            name = f"{plan.label(case)}, {kernel}"
            report(f"{name}: setting", repr(getattr(tunings, kernel)))
            report_time(name, functools.partial(jitted, *run))


def device(*_):
    report("device", f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    report("is GPU", not ON_CPU)


def main():
    jobs = {job.__name__: job for job in (device, agreement, dropout, attention, step, tuning)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("contender")
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--only-compile", action="store_true", help="to fill the cache")
    options = parser.parse_args()
    if options.rehearse:
        import jax.experimental.pallas.mosaic_gpu as plgpu

        plgpu.set_gpu_interpret_mode(plgpu.InterpretGPUParams())
    jobs[options.job](options.contender, options.rehearse)


if __name__ == "__main__":
    main()
