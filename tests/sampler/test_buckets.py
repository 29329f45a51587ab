import random

import torch

from etude.sampler import buckets


def test_buckets_are_bounded_and_aligned_and_give_every_tensor_back(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 512)
    rng = random.Random(0)
    weights = {}
    for i in range(200):
        shape = [rng.choice([1, 3, 8, 16]) for _ in range(rng.randrange(3))]
        dtype = rng.choice([torch.float32, torch.bfloat16, torch.int64])
        weights[str(i)] = (100 * torch.randn(shape)).to(dtype).t()  # a matrix is not contiguous
    packed = list(buckets.pack_buckets(weights.items()))
    assert max(len(bucket.contents["names"]) for bucket in packed) > 2
    for bucket in packed:
        assert len(bucket.joined()) <= 512 or len(bucket.contents["names"]) == 1
        assert all(len(part) % 16 == 0 for part in bucket.parts[:-1])
    found = {name: tensor for bucket in packed for name, tensor in bucket.unpack()}
    assert list(found) == list(weights)
    torch.testing.assert_close(found, weights, rtol=0, atol=0)


def test_a_stream_is_read_only_one_tensor_beyond_a_bucket(monkeypatch):
    monkeypatch.setattr(buckets, "BUCKET_BYTES", 64)
    stream = ((str(i), torch.ones(8)) for i in range(9))
    assert next(buckets.pack_buckets(stream)).contents["names"] == ["0", "1"]
    assert next(stream)[0] == "3"
