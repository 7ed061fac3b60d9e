"""What is measured. It imports nothing, so the parent process never touches the device."""

RATE = 0.1
DROPOUT = ["jdrop", "floor", "Flax", "Flax, rbg key"]
ATTENTION = ["kernel", "kernel, no dropout", "default", "Flax", "cuDNN, no dropout", "PyTorch"]
STEP = ["kernel", "default", "Flax", "cuDNN, no dropout"]
TUNING = ["as chosen", "other width", "other depth of queue", "other turn-taking"]


def dropout_shapes(rehearsal):
    return [(4, 256)] if rehearsal else [(8, 512, 1024), (32, 1024, 1024), (64, 56, 56, 256)]


def attention_cases(rehearsal):
    """Examples, tokens, heads, depth, and whether attention is causal."""
    if rehearsal:
        return [(1, 64, 1, 64, True)]
    return [
        (64, 197, 12, 64, False),
        (16, 1024, 16, 64, False),
        (16, 1024, 16, 64, True),
        (4, 4096, 16, 64, False),
        (2, 4096, 16, 128, True),
    ]


def step_sizes(rehearsal):
    """Examples, tokens, heads of depth 64, and layers."""
    return [(1, 64, 1, 1)] if rehearsal else [(16, 1024, 16, 4)]


def tuning_cases(rehearsal):
    return [(1, 64, 1, 64, False)] if rehearsal else [(4, 2048, 16, d, False) for d in (64, 128)]


def label(case):
    sizes = "x".join(str(size) for size in case if not isinstance(size, bool))
    return sizes + (", causal" if case[-1] is True else "")
