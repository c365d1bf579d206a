from normfast.decoding.seeds import evaluation_seeds, prompt_indices, rollout_seeds


def test_every_prompt_comes_once_an_epoch_in_a_new_order():
    seen = [i for step in range(5) for i in prompt_indices(0, step, 4, 10)]
    assert sorted(seen[:10]) == sorted(seen[10:]) == list(range(10)) and seen[:10] != seen[10:]
    assert sorted(prompt_indices(0, 0, 6, 2)) == [0, 0, 0, 1, 1, 1]


def test_no_two_rows_share_a_seed():
    batches = [rollout_seeds(seed, step, 16, 4) for seed in range(3) for step in range(3)]
    batches.append(evaluation_seeds(0, 16, 4))
    assert len({seed for batch in batches for seed in batch.flatten().tolist()}) == 640
