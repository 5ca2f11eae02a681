import torch

from rehit.kv.tensors import checksums, sums_on_device


def test_a_checksum_covers_every_element_its_place_the_shape_and_the_type():
    weights = torch.arange(1.0, 4097).view(64, 64)
    changed = weights.clone()
    changed[17, 3] += 1
    variants = [weights, changed, weights.T, -weights, weights.view(32, 128), weights.view(torch.int32)]
    assert len(set(checksums(variants))) == 6
    assert checksums([weights.T, weights.to_sparse()]) == checksums([weights.T.contiguous(), weights])
    on_device = [sums_on_device(each.contiguous().view(-1).view(torch.uint8)) for each in variants[:4]]
    assert len({each.item() for each in on_device}) == 4
