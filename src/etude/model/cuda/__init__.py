"""The CUDA back end: fused kernels and compiled layers, each checked before it is trusted."""
