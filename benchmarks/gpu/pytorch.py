"""PyTorch's fastest attention with dropout, both passes. It runs without JAX."""

import statistics
import sys
import time

from benchmarks.gpu import jobs, plan

_BURST = 20


def contender(torch, back_end, case, device):
    """A function that times one burst of calls."""
    examples, tokens, heads, depth, is_causal = case
    *operands, cotangent = (
        torch.randn(examples, tokens, heads, depth, dtype=torch.bfloat16, device=device)
        .transpose(1, 2)
        .requires_grad_()
        for _ in range(4)
    )

    @torch.nn.attention.sdpa_kernel(back_end)
    def burst():
        start = time.perf_counter()
        for _ in range(_BURST):
            out = torch.nn.functional.scaled_dot_product_attention(
                *operands, dropout_p=plan.RATE, is_causal=is_causal
            )
            torch.autograd.grad(out, operands, cotangent)
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / _BURST

    burst()
    return burst


def contenders(torch, case, rehearsal):
    """One for each fused back end that takes the case."""
    kinds = torch.nn.attention.SDPBackend
    fused = kinds.FLASH_ATTENTION, kinds.CUDNN_ATTENTION, kinds.EFFICIENT_ATTENTION
    for back_end in [kinds.MATH] if rehearsal else fused:
        try:
            yield contender(torch, back_end, case, "cpu" if rehearsal else "cuda")
        except RuntimeError as error:
            print(back_end, error)


def main():
    rehearsal = "--rehearse" in sys.argv
    cases = plan.attention_cases(rehearsal)
    try:
        import torch
    except ImportError:
        for number, case in enumerate(cases):
            jobs.report_time(number, plan.label(case), "PyTorch", "not installed")
        return
    with jobs.device(alone=False):
        bursts = [list(contenders(torch, case, rehearsal)) for case in cases]
    with jobs.device(alone=True):
        for number, case in enumerate(cases):
            times = [statistics.median(burst() for _ in range(7)) for burst in bursts[number]]
            jobs.report_time(number, plan.label(case), "PyTorch", min(times, default="failed"))


if __name__ == "__main__":
    main()
