"""A classifier as one file, which runs without this package."""

from __future__ import annotations

import contextlib
import copy
import importlib.util
import io
import json
import logging
import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

import dcn_kernels as dk
from dcn_meta.prediction.classifier import Classifier

_KEY = "classifier.json"
_OUTPUTS = ["probabilities", "known"]
_ONNX_BYTES = 2**31


class _FromPictures(nn.Module):
    """Takes pictures as NumPy stacks Pillow's: uint8 `[N, H, W, 3]`, or `[N, H, W]` if they are grey."""

    def __init__(self, classifier: Classifier) -> None:
        super().__init__()
        self.inputs, self.classifier = classifier.preprocess.module(), copy.deepcopy(classifier).cpu()

    def forward(self, pictures: Tensor) -> tuple[Tensor, Tensor]:
        return self.classifier(self.inputs(pictures[:, None] if pictures.dim() == 3 else pictures.permute(0, 3, 1, 2)))


def check_export(path: Path) -> None:
    """Raise if `export` could not write this file."""
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise ValueError(f"the file's name must end in .pt2 or .onnx, not {path.name!r}")
    if path.is_dir():
        raise ValueError(f"{path} is a folder")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"the folder {path.parent} does not exist")
    if path.suffix.lower() == ".onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("an .onnx file needs onnx and onnxscript: install dcn-kernels with its `onnx` extra")


def export(classifier: Classifier, path: Path) -> None:
    """Write a `.pt2` or an `.onnx` file, for a CPU and any number of pictures at once.

    Its extra file, or its metadata entry, `classifier.json` has the class names and how to prepare a picture.
    """
    check_export(path)
    picture = classifier.preprocess.describe()
    about = json.dumps({"classes": classifier.names, "picture": picture, "outputs": _OUTPUTS})
    example = torch.zeros(2, *picture["size"][::-1], *((3,) if picture["mode"] == "RGB" else ()), dtype=torch.uint8)
    try:
        with dk.use_backend("reference"), _quiet():
            module = _FromPictures(classifier).eval()
            program = torch.export.export(module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
            for node in program.graph.nodes:
                node.meta.pop("stack_trace", None)  # it has the paths of this machine
            content = _onnx(program, about) if path.suffix.lower() == ".onnx" else _pt2(program, about)
    except RuntimeError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ValueError(f"torch cannot export this model as {path.suffix}: {cause}") from error
    partial = path.with_name(f"{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from error
    finally:
        partial.unlink(missing_ok=True)


def _pt2(program: ExportedProgram, about: str) -> bytes:
    torch.export.save(program, stream := io.BytesIO(), extra_files={_KEY: about})
    return stream.getvalue()


def _onnx(program: ExportedProgram, about: str) -> bytes:
    if sum(x.nbytes for x in program.state_dict.values()) >= _ONNX_BYTES:
        raise ValueError("one .onnx file holds at most 2 GB; export a .pt2 file, or use a smaller backbone")
    converted = torch.onnx.export(program, input_names=["pictures"], output_names=_OUTPUTS, dynamo=True, verbose=False)
    assert converted is not None
    converted.model.metadata_props[_KEY] = about
    return converted.model_proto.SerializeToString()


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The exporters warn of their own internals."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(before)
