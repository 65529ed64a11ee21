"""One layer of Qwen3-VL-30B-A3B's experts on this CPU, beside transformers'. Both compute in float32.

python -m benchmarks.experts [--experts 128]
"""

import argparse
import statistics
import timeit
from functools import partial

import torch
from transformers import Qwen3VLMoeTextConfig
from transformers.models.qwen3_vl_moe.modeling_qwen3_vl_moe import Qwen3VLMoeTextSparseMoeBlock

from vl_kernels import WeightFormat, select_kernels
from vl_kernels.experts import Expert
from vl_kernels.selection.comparison import RandomInputs
from vl_kernels.selection.expert_cases import random_expert

WIDTH, INNER, CHOSEN = 2048, 768, 8
TOKENS = 1, 8, 32, 512


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--experts", type=int, default=128, help="each takes about 30 MB of memory")
    count, random = parser.parse_args().experts, RandomInputs(torch.bfloat16)
    kernels, rounded = select_kernels(torch.device("cpu"), torch.float32), random_expert(None, WIDTH, INNER, random)
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": INNER, "num_experts": count, "num_experts_per_tok": CHOSEN}
    theirs = Qwen3VLMoeTextSparseMoeBlock(Qwen3VLMoeTextConfig(**sizes, experts_implementation="grouped_mm"))
    theirs.gate.weight[:] = random.normal(count, WIDTH, scale=WIDTH**-0.5)
    theirs.experts.gate_up_proj[:], theirs.experts.down_proj[:] = rounded.gate_up, rounded.down
    router = kernels.prepare_linear(theirs.gate.weight, None)

    def report(name: str, layer) -> None:
        """Each run has other tokens, so that their experts are not in the processor's cache."""
        runs = ([partial(layer, random.normal(tokens, WIDTH).float()) for _ in range(6)] for tokens in TOKENS)
        seconds = (statistics.median([timeit.timeit(run, number=1) for run in each][1:]) for each in runs)
        print(f"{name:<24}", *(f"{1000 * each:9.1f}" for each in seconds))

    def ours(expert: Expert):
        experts = kernels.prepare_experts([expert] * count, count)
        return lambda x: experts(x, kernels.route(router(x), None, CHOSEN, range(count)))

    print(f"{'Milliseconds, by tokens':<24}", *(f"{tokens:9}" for tokens in TOKENS))
    report("transformers", lambda x: theirs(x[None]))
    report("bfloat16", ours(rounded))
    for weight_format in WeightFormat("fp8", 128), WeightFormat("int4", 128):
        report(str(weight_format), ours(random_expert(weight_format, WIDTH, INNER, random)))


if __name__ == "__main__":
    main()
