import random

import torch

from demo import network, sight, train
from testbed.standins import Oracle
from vl_engine.checkpoints.checkpoint import DEMO_FOLDER


def test_the_training_script_writes_the_model_that_it_trained_in_the_shipped_format(tmp_path):
    vision, pool = train.train_sight(3)
    tensors = vision | train.train_speech(2, pool)
    train.export(tmp_path, tensors)
    for path in DEMO_FOLDER.glob("*.json"):
        assert (tmp_path / path.name).read_bytes() == path.read_bytes()

    oracle, pixels = Oracle(tmp_path), sight.batch(random.Random(5), 1)[2]
    inputs = oracle.inputs(
        [{"role": "user", "content": [{"type": "image", "image": pixels[0].numpy()}]}], do_resize=False
    )
    positions, _ = oracle.model.model.get_rope_index(**inputs)
    ids = inputs["input_ids"]
    with torch.no_grad():
        x = tensors["model.embed_tokens.weight"][train.SHARED_ROWS[ids]]
        codes = network.linear(tensors, "code", network.encode(tensors, pixels))
        x[ids == oracle.model.config.image_token_id] = network.linear(tensors, "picture", codes)[0]
        causal = torch.ones(1, ids.shape[1], ids.shape[1]).tril().bool()
        hidden = network.decode(tensors, x, positions.permute(1, 2, 0).float(), causal)[-1]
        trained, exported = network.linear(tensors, "lm_head", network.norm(hidden)), oracle.model(**inputs).logits
    assert (trained - exported).norm() < 0.01 * trained.norm()  # the weights are stored in bfloat16
