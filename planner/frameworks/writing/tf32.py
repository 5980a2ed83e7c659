"""An fp32 job is priced with TF32 matmuls, which PyTorch leaves off. They change numerics, so nothing turns them on."""

from planner.frameworks.writing.target import Run

TRAINERS_SWITCH = "--tf32 true (in a config, tf32: true)"
PYTORCHS_SWITCH = "torch.backends.cuda.matmul.allow_tf32 = True in your training code"
# NVIDIA's peaks in TFLOP/s, in TF32 and in true fp32: 494 and 67 for the H100 SXM, 156 and 19.5 for the A100.
_SLOWDOWN = "matmuls in true fp32 are up to 7 times slower on an H100, and 8 times on an A100"


def tf32_note(switch: str) -> str:
    return f"fp32 is timed with TF32, which rounds a matmul's inputs and needs {switch}; {_SLOWDOWN}"


def tf32_notes(run: Run) -> list[str]:
    """A device without bf16 has no TF32 either, and is priced without it."""
    if run.job.precision != "fp32" or not run.scenario.device.has_bf16:
        return []
    return [tf32_note(TRAINERS_SWITCH if run.scenario.framework.hugging_face else PYTORCHS_SWITCH)]
