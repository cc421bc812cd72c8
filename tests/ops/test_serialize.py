import numpy
import pytest
import torch
from support.ops import assert_compiles

from layerzoo.ops import serialize
from layerzoo.reference import serialize as reference


@pytest.mark.parametrize(("depth", "codes"), [(3, [332, 202, 431, 143]), (4, [332, 202, 271, 441])])
def test_a_cell_has_the_authors_place_in_a_full_cube(device, depth, codes):
    cube = torch.cartesian_prod(*[torch.arange(2**depth, device=device)] * 3)
    order = serialize(cube, depth=torch.tensor([depth], device=device)).order
    assert [cube[rows[code]].tolist() for rows, code in zip(order, codes, strict=True)] == [
        [5, 0, 6]
    ] * 4
    assert (cube[order[2:]].diff(dim=1).abs().sum(2) == 1).all()  # Hilbert curves never jump


def test_the_orders_are_those_of_the_authors_codes(device, real_data):
    golden = numpy.load(real_data / "scene_goldens" / "ptv3.npz")
    coords = torch.from_numpy(golden["grid_coord"]).to(device)
    offsets = torch.tensor([0, *golden["offset"]], device=device)
    assert serialize(coords, offsets=offsets).depth.tolist() == [11, 6]
    order = serialize(coords, offsets=offsets, depth=torch.full((2,), 11, device=device)).order
    assert order.tolist() == golden["codes"].argsort().tolist()


@pytest.mark.parametrize("extent", [1, 4, 1023, 1024, 2**16, 2**22, 2**31 - 1])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_packed_clouds_match_the_reference(device, extent, dtype):
    coords = torch.randint(extent, (700, 3), dtype=dtype)
    coords[0], coords[400:] = extent - 1, coords[400:] // 8
    offsets = torch.tensor([0, 0, 399, 400, 400, 700, 700], dtype=dtype)
    curves = ["hilbert-trans", "z", "hilbert"]
    found = serialize(coords.to(device), curves, offsets=offsets.to(device))
    expected = reference.serialize(coords, offsets, None, [3, 0, 2])
    assert found.depth[1] == extent.bit_length()
    torch.testing.assert_close(tuple(found), expected, check_device=False)


def test_a_coarser_level_follows_the_finer_curve(device):
    coords = torch.randint(64, (500, 3), device=device)
    fine = serialize(coords)
    coarse = serialize(coords // 2, depth=fine.depth - 1)
    assert torch.equal(coords[fine.order] // 2, coords[coarse.order] // 2)


def test_no_rows(device):
    found = serialize(torch.zeros(0, 3, dtype=torch.int32, device=device))
    assert (found.order.shape, found.depth.tolist()) == ((4, 0), [0])


def test_bad_input_is_named():
    coords = torch.tensor([[1, 2, 9]])
    with pytest.raises(IndexError, match="coords must be between 0 and"):
        serialize(-coords)
    with pytest.raises(IndexError, match="coords must be between 0 and 7, got 9"):
        serialize(coords, depth=torch.tensor([3]))
    with pytest.raises(ValueError, match="offsets must"):
        serialize(coords, offsets=torch.tensor([0, 2]))
    with pytest.raises(ValueError, match="each of curves must be one of"):
        serialize(coords, ["morton"])
    with pytest.raises(TypeError, match="coords must be a tensor of int32 or int64"):
        serialize(coords.float())


@pytest.mark.cuda
def test_it_compiles():
    assert_compiles(lambda coords: serialize(coords).order, torch.randint(99, (50, 3)).cuda())
