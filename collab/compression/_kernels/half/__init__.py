"""The mean in float16 or bfloat16, without NumPy's slow conversions."""
