"""first_release.pt2 was exported with the first release. It calls each layer and loss of that one,
and holds an input and the results that they gave then."""

import json
from pathlib import Path

import pytest
import torch

import layerzoo.ops  # noqa: F401 (defines the ops that the program calls)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch reads no later torch's programs")
def test_it_gives_what_it_gave():
    stored = {"case.json": ""}
    program = torch.export.load(Path(__file__).with_name("first_release.pt2"), extra_files=stored)
    case = json.loads(stored["case.json"])
    found = program.module()(torch.tensor(case["points"]))
    torch.testing.assert_close(found, [torch.tensor(result) for result in case["results"]])
