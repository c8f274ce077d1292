"""What any release stored still opens. Format 1 was written by commit bb42319."""

import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import faltung
import faltung.torch
from faltung.ops.stored import FORMAT

FOLDERS = [Path(__file__).with_name(f"format-{number}") for number in range(1, FORMAT + 1)]
PICKLES = [file for folder in FOLDERS for file in sorted(folder.glob("*.pickle"))]


def test_every_format_has_its_files():
    assert all(len(list(folder.glob("*.pickle"))) >= 8 for folder in FOLDERS)


@pytest.mark.parametrize("file", PICKLES, ids=lambda file: f"{file.parent.name}-{file.stem}")
@torch.no_grad()
def test_a_stored_object_gives_its_result_and_is_stored_again_under_public_names(file):
    stored, x, expected = pickle.loads(file.read_bytes())
    again = pickle.dumps(stored, protocol=2)
    for each in (stored, pickle.loads(again)):
        result = each.run(None, x) if isinstance(x, dict) else getattr(each, "push", each)(x)
        torch.testing.assert_close(result, expected, rtol=1e-5, atol=1e-5)
    names = {name for op, name, _ in pickletools.genops(again) if op.name == "GLOBAL" and name.startswith("faltung")}
    assert names == {"faltung.torch Conv2d" if file.stem == "module" else "faltung unpickle"}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_an_exported_program_gives_its_result(folder):
    program, (x, expected) = (
        torch.export.load(folder / "exported.pt2"),
        pickle.loads((folder / "exported.expected").read_bytes()),
    )
    assert "faltung.convolution" in str(program.graph)
    torch.testing.assert_close(program.module()(x), expected)


def test_a_later_format_is_refused_by_name():
    with pytest.raises(faltung.UnsupportedError, match=f"format {FORMAT + 1}"):
        faltung.unpickle(FORMAT + 1, "Conv", {})


class Named(faltung.Conv):
    pass


def test_a_subclass_of_a_layer_keeps_its_class():
    assert type(pickle.loads(pickle.dumps(Named([[[1.0]]])))) is Named
