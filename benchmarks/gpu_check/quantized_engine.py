"""The 7B with quantised dummy weights: whether it starts on the tuned path, and its steps' times by batch."""

import tempfile

from benchmarks.gpu_check.engine import time_per_step, time_per_token
from benchmarks.gpu_check.probed_llm import ProbedLLM
from benchmarks.gpu_check.self_test import start_report
from benchmarks.gpu_check.sizes import Size
from benchmarks.gpu_check.stage import Results

AWQ = {"hf_overrides": {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}}
FP8_BLOCK = {"hf_overrides": {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}}
SETTINGS = {
    "awq": AWQ,
    "fp8": {"quantization": "fp8"},
    "fp8_block": FP8_BLOCK,
    "bfloat16": {},  # which the others are to beat at every batch
    "awq_int8_cache": AWQ | {"kv_cache_dtype": "int8"},
}


def run(size: Size) -> Results:
    """A missed target does not fail the stage: the card need not be an H100."""
    folder = size.write_checkpoint(tempfile.mkdtemp())
    settings = {"load_format": "dummy", "max_num_seqs": size.step_batches[-1], "enable_speculation": False}
    for name in size.quantized_engines:
        with ProbedLLM(folder, size, **settings, **SETTINGS[name]) as llm:
            yield f"{name}/start", start_report(llm)
            result = {"seconds": time_per_token(llm, size.single)}
            if target := size.h100_targets.get(f"{name}/time_per_token"):
                result |= {"h100_target": target, "meets_target": result["seconds"] <= target}
            yield f"{name}/time_per_token", result
            steps = {batch: time_per_step(llm, size.single._replace(requests=batch)) for batch in size.step_batches}
            yield f"{name}/time_per_step", {"seconds_by_batch": steps}
