"""Each kernel in Triton.

A kernel is compiled once for a model: what the model fixes is a `tl.constexpr`, and what varies from step to step is
in `do_not_specialize`. Triton's autotuner is not used: the self-test picks the attention kernels' tiles at start-up.
"""
