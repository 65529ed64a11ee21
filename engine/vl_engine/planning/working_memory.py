"""The memory that a rank needs on a GPU besides its weights and its KV cache."""

import torch

from vl_engine.checkpoints.loader import VisionLanguageModel, kernel_shapes
from vl_engine.lora.vision import vision_slot_bytes
from vl_engine.planning.buckets import CHUNKS_IN_A_GRAPH, decode_buckets, mixed_buckets, vision_buckets
from vl_engine.planning.limits import EngineLimits
from vl_engine.planning.sampler_memory import logprob_bytes, sampler_bytes, scored_rows
from vl_kernels import prefill_workspace_bytes, vision_workspace_bytes
from vl_kernels.shapes import CUDNN_IMAGE_SIZES, lora_workspace_bytes

_SCORED_TOKEN_BYTES = 512  # its index and id, and its results until they have been copied to the host


def working_bytes(model: VisionLanguageModel, limits: EngineLimits, graphs: bool) -> int:
    """An upper bound. The encoder and the decoder take turns, but a half-encoded batch rests through a decoder step."""
    dtype, vocab_size = _dtype(limits), model.config.vocab_size
    sampler_state = sampler_bytes(vocab_size, 0, limits.max_seqs, limits.max_model_len)
    sampling = sampler_bytes(vocab_size, limits.max_logits, limits.max_seqs, limits.max_model_len) - sampler_state
    sampling += limits.max_logits * vocab_size * dtype.itemsize  # the logits
    scoring = scoring_bytes(model, limits)
    if model.config.pooling:  # it has hidden states in float32 in place of logits, and no sampler
        sampler_state, sampling, scoring = 0, limits.max_logits * model.config.width * 8, 0
    prefill = model.decoder.peak_bytes(limits.step_tokens, dtype) + limits.step_tokens * limits.embedding_token_bytes
    prefill += prefill_workspace_bytes(kernel_shapes(model), limits.step_tokens)
    resting = model.vision.resting_bytes(limits.encoder_patches, dtype)
    peak = max(encoder_peak_bytes(model, limits), resting + max(prefill, sampling, scoring))
    lasting = sampler_state + limits.embedding_bytes + collective_buffer_bytes(model, limits)
    lasting += limits.max_logits * model.decoder.journal_row_bytes(dtype)
    if model.decoder.mtp:  # its input and its output
        lasting += 2 * decode_buckets(limits)[-1] * model.config.width * dtype.itemsize
    return peak + lasting + adapter_bytes(model, limits) + (_graph_bytes(model, limits) if graphs else 0)


def adapter_bytes(model: VisionLanguageModel, limits: EngineLimits) -> int:
    """The slots, each with a vision encoder of its own, and the kernels' workspace."""
    if not limits.adapter_slots:
        return 0
    dtype, rank = _dtype(limits), limits.adapter_rank
    layouts = [layer.lora_layout(on_gpu=True) for layer in model.decoder.lora_layers()]
    factors = limits.adapter_slots * sum(each.values(rank) for each in layouts) * dtype.itemsize
    return factors + _used_adapter_bytes(model, limits)


def beyond_warm_up_bytes(model: VisionLanguageModel, limits: EngineLimits) -> int:
    """What the warm-up's peak leaves out: adapters in use, and a vendor's copy of a long context."""
    return _used_adapter_bytes(model, limits) + prefill_workspace_bytes(kernel_shapes(model), limits.step_tokens)


def _used_adapter_bytes(model: VisionLanguageModel, limits: EngineLimits) -> int:
    if not limits.adapter_slots:
        return 0
    parts = max(len(layer.lora_layout(on_gpu=True).widths) for layer in model.decoder.lora_layers())
    workspace = lora_workspace_bytes(limits.adapter_rank, parts, max(limits.step_tokens, limits.encoder_patches))
    return limits.adapter_slots * vision_slot_bytes(model, limits.adapter_rank, _dtype(limits)) + workspace


def scoring_bytes(model: VisionLanguageModel, limits: EngineLimits) -> int:
    """For prompt_logprobs: a whole step's hidden states, and the logits and logprobs of one block of them."""
    rows, width, vocab_size = scored_rows(limits.max_seqs), model.config.width, model.config.vocab_size
    values = (limits.step_tokens + rows) * width + rows * model.tp.size * model.decoder.lm_head.shard_size
    return values * _dtype(limits).itemsize + logprob_bytes(vocab_size, rows) + _SCORED_TOKEN_BYTES * limits.step_tokens


def encoder_peak_bytes(model: VisionLanguageModel, limits: EngineLimits) -> int:
    """For the largest batch, from its pixels to the buffer through which the ranks share its embeddings."""
    dtype, patches = _dtype(limits), limits.encoder_patches
    # cuDNN needs a workspace, and takes only images up to a size. A larger image is alone in its batch.
    by_cudnn = min(patches, max(limits.step_patches, CUDNN_IMAGE_SIZES[-1]))
    workspace = vision_workspace_bytes(kernel_shapes(model), limits.image_patches)
    encoders = 1 if model.tp.shard_vision else model.tp.size
    return max(
        model.vision.peak_bytes(patches, dtype),
        model.vision.peak_bytes(by_cudnn, dtype) + workspace,
        (1 + encoders) * patches // model.config.vision.token_patches * limits.embedding_token_bytes,
    )


def collective_buffer_bytes(model: VisionLanguageModel, limits: EngineLimits) -> int:
    """Room for the gathered logits, or for any one all-reduce."""
    if model.tp.size == 1:
        return 0
    sizes = [model.tp.size * max(scored_rows(limits.max_seqs), limits.max_logits) * model.decoder.lm_head.shard_size]
    sizes += model.decoder.all_reduce_sizes(limits.step_tokens, limits.max_logits)
    if model.tp.shard_vision:
        sizes += model.vision.all_reduce_sizes(limits.encoder_patches, range(len(model.vision.blocks)))
    return max(sizes) * _dtype(limits).itemsize


def _graph_bytes(model: VisionLanguageModel, limits: EngineLimits) -> int:
    """The graphs' shared pool, which eager steps cannot use, and each graph's inputs and outputs."""
    dtype, decodes, mixed = _dtype(limits), decode_buckets(limits), mixed_buckets(limits)
    tokens, patches = max([*decodes, *(size for size, _ in mixed)]), vision_buckets(limits)
    pool = model.decoder.peak_bytes(tokens, dtype) + model.vision.peak_bytes(patches[-1], dtype)
    # The MTP head reads the hidden state of every token.
    outputs = (size if model.decoder.mtp else count + CHUNKS_IN_A_GRAPH for size, count in mixed)
    rows = tokens + sum(decodes) + sum(outputs)
    rows *= 2 if limits.adapter_slots else 1  # steps with adapters have graphs of their own
    rows += sum(patches) // model.config.vision.token_patches
    return pool + model.vision.resting_bytes(patches[-1], dtype) + rows * limits.embedding_token_bytes


def _dtype(limits: EngineLimits) -> torch.dtype:
    return getattr(torch, limits.dtype)
