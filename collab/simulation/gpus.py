"""A GPU as a roofline: a piece of work waits for its arithmetic or for its memory traffic."""

from dataclasses import dataclass

from collab.arguments import require_amount, require_name


@dataclass(frozen=True)
class GPU:
    """Peak figures in FLOP/s and bytes, and the share of each that a training step reaches.

    `flops` is for dense 16-bit matrix products. A precision with no figure runs at that rate.
    """

    name: str
    flops: float
    memory: float
    memory_bandwidth: float
    float32_flops: float | None = None
    float8_flops: float | None = None
    # Fitted to published runs in `published.py`. The defaults are the H100's.
    matmul_efficiency: float = 0.55
    memory_efficiency: float = 0.56
    attention_efficiency: float = 0.54  # of `flops`, in a fused kernel

    def __post_init__(self) -> None:
        for name in ("flops", "memory", "memory_bandwidth"):
            require_amount(f"a GPU's {name}", getattr(self, name))
        for name in ("float32_flops", "float8_flops"):
            if getattr(self, name) is not None:
                require_amount(f"a GPU's {name}", getattr(self, name))
        for name in ("matmul_efficiency", "memory_efficiency", "attention_efficiency"):
            require_amount(f"a GPU's {name}", getattr(self, name), most=1)

    @classmethod
    def named(cls, name: "GPU | str") -> "GPU":
        """One of `GPUS`, such as "h100". Each is the SXM part. A GPU is returned as it is."""
        if isinstance(name, GPU):
            return name
        require_name("GPU", str(name).lower(), GPUS)
        return GPUS[name.lower()]

    def peak(self, dtype: object = "bfloat16") -> float:
        """FLOP/s in a dtype of torch or NumPy, or its name. float32 does not use TF32."""
        name = str(dtype)
        if "float8" in name:
            return self.float8_flops or self.flops
        return self.flops if "float16" in name else self.float32_flops or self.flops

    def seconds(self, flops: float, nbytes: float = 0, dtype: object = "bfloat16") -> float:
        """One kernel that does `flops` and reads and writes `nbytes` in all."""
        return max(
            flops / (self.peak(dtype) * self.matmul_efficiency),
            nbytes / (self.memory_bandwidth * self.memory_efficiency),
        )


GPUS = {
    "a100": GPU("A100", 312e12, 80e9, 2.0e12, 19.5e12, None, 0.77, 0.56, 0.65),
    "a100-40gb": GPU("A100", 312e12, 40e9, 1.555e12, 19.5e12, None, 0.77, 0.56, 0.65),
    "h100": GPU("H100", 989e12, 80e9, 3.35e12, 67e12, 1979e12),
    "b200": GPU("B200", 2250e12, 180e9, 8.0e12, 75e12, 4500e12),
}
# How the driver names each, as a regular expression.
DRIVER_NAMES = {
    "a100": r"A100.*80GB",
    "a100-40gb": r"A100.*40GB",
    "h100": r"H100.*(HBM3|SXM)",
    "b200": r"\bB200",
}
# The share of the peak that the best shape of matrix product has been measured to reach.
BEST_MATMUL = {"A100": 271 / 312, "H100": 795 / 989}
