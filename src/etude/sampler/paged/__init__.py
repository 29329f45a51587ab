"""The CUDA sampler: a paged KV cache, Triton attention kernels, and decoding in CUDA graphs."""
