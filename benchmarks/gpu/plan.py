"""What is measured. It imports nothing, so the parent process never touches the device."""

RATE = 0.1
TITLES = {
    "dropout": "Dropout",
    "operations": "The other operations",
    "attention": "Attention, B x T x H x D",
    "patterns": "Other kinds of attention, B x T x S x H x D",
    "step": "A training step, B x T x H x layers",
    "tuning": "The kernels' settings, B x T x H x D",
}
# How many processes share each job's cases. More of them compile sooner.
PROCESSES = {"dropout": 1, "operations": 2, "attention": 3, "patterns": 4, "step": 1, "tuning": 2}


def attention_cases(rehearsal):
    """Examples, tokens, heads, depth, and whether attention is causal."""
    if rehearsal:
        return [(1, 64, 1, 64, True)]
    return [
        (64, 197, 12, 64, False),
        (16, 1024, 16, 64, False),
        (16, 1024, 16, 64, True),
        (4, 4096, 16, 64, False),
        (8, 2048, 8, 128, False),
        (2, 4096, 16, 128, True),
    ]


def label(case):
    sizes = "x".join(str(size) for size in case if not isinstance(size, bool))
    return sizes + (", causal" if case[-1] is True else "")
