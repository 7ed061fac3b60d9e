"""PyTorch's fastest attention with dropout, both passes. It runs without JAX."""

import statistics
import sys
import time

from benchmarks.gpu import plan
from benchmarks.gpu.jobs import report

_BURST = 20


def seconds(torch, back_end, case, device):
    examples, tokens, heads, depth, is_causal = case
    *operands, cotangent = (
        torch.randn(examples, tokens, heads, depth, dtype=torch.bfloat16, device=device)
        .transpose(1, 2)
        .requires_grad_()
        for _ in range(4)
    )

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

    with torch.nn.attention.sdpa_kernel(back_end):
        burst()
        return statistics.median(burst() for _ in range(5))


def main():
    rehearsal = "--rehearse" in sys.argv
    try:
        import torch
        from torch.nn.attention import SDPBackend
    except ImportError:
        for case in plan.attention_cases(rehearsal):
            report(plan.label(case), "not installed")
        return
    fused = SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    back_ends, device = ([SDPBackend.MATH], "cpu") if rehearsal else (fused, "cuda")
    for case in plan.attention_cases(rehearsal):
        times = []
        for back_end in back_ends:
            try:
                times.append(seconds(torch, back_end, case, device))
            except RuntimeError as error:
                print(back_end, error)
        report(plan.label(case), min(times, default="failed"))


if __name__ == "__main__":
    main()
