"""Times each feature through each interface, beside vLLM and another checkout: `python -m benchmarks.wide`."""
