import pytest
import torch
import transformers

from normfast.models.shallow_copy import shallow_copy


@pytest.mark.parametrize("length", [1, 7, 8, 9, 40])  # distances over 8 share buckets
@pytest.mark.parametrize(("buckets", "shared"), [(16, True), (16, False), (-1, True)])
def test_debertas_twin_has_its_outputs_and_gradients(length, buckets, shared):
    config = transformers.DebertaV2Config(
        vocab_size=20,
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=64,
        initializer_range=0.5,
        relative_attention=True,
        pos_att_type=["p2c", "c2p"],
        position_buckets=buckets,
        share_att_key=shared,
    )
    model, ids = transformers.DebertaV2Model(config).eval(), torch.randint(20, (3, length))
    table, results = model.encoder.rel_embeddings.weight, []
    for network in (shallow_copy(model), model):
        out = network(ids).last_hidden_state
        results.append((out, *torch.autograd.grad(out[..., 0].sum(), table)))
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)
