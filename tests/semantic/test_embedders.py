import shutil

import numpy as np
import pytest

from rehit.core.errors import ConfigError, InputError
from rehit.semantic.embedders.base import EmbedderError
from rehit.semantic.embedders.factory import open_embedder, open_models
from rehit.semantic.embedders.models import DEFAULT_MODEL, _download
from rehit.semantic.embedders.projection import Projection
from rehit.semantic.options import SemanticOptions
from tests.semantic.support import word_vectors

TEXTS = ["Where is my parcel?", "How do volcanoes form?"]


@pytest.fixture(scope="module")
def default():
    return open_embedder()


def test_a_folder_is_the_same_embedder_as_its_hub_model(default, tmp_path):
    shutil.copytree(_download(DEFAULT_MODEL), tmp_path / "copy", ignore=shutil.ignore_patterns("model.onnx"))
    assert open_embedder(str(tmp_path / "copy")).made(default.space)


def test_a_model_without_onnx_weights_runs_on_torch_and_is_another_embedder(default):
    other = open_embedder("sentence-transformers/all-MiniLM-L6-v2")
    assert np.einsum("ij,ij->i", other.embed(TEXTS), default.embed(TEXTS)).min() > 0.97
    assert not other.made(default.space)


def test_it_knows_what_it_cannot_read(default):
    assert default.reads_whole("word " * 250)
    assert not default.reads_whole("word " * 260) and not default.reads_whole("😀 🚀 🎈")


def test_a_plugin_is_found_by_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "wide_plugin.py").write_text(
        "def make(width):\n    return lambda texts: [[1.0] * int(width)] * len(texts)\n"
    )
    (info := tmp_path / "wide-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: wide\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[rehit.embedders]\nwide = wide_plugin:make\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert open_embedder("wide:4").embed(TEXTS).tolist() == [[0.5] * 4] * 2
    with pytest.raises(EmbedderError, match="wide cannot be loaded"):
        open_embedder("wide")


def test_a_projection_belongs_to_one_embedder_and_is_never_unpickled(default, tmp_path):
    path = tmp_path / "fitted"
    Projection(default.space, np.eye(384, 32, dtype=np.float32), 0.7).save(path)
    embedder, reader = open_models(SemanticOptions(projection=str(path)))
    assert embedder.embed(TEXTS).shape == (2, 32) and not embedder.made(reader.space)
    with pytest.raises(InputError, match="another embedder"):
        open_models(SemanticOptions(projection=str(path), embedder=word_vectors))
    path.write_bytes(b"\x80\x04N.")
    with pytest.raises(InputError, match="not a projection"):
        Projection.load(path)


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_error": 2},
        {"max_error": float("nan")},
        {"similarity": 80},
        {"audit_rate": 0},
        {"judge": "gpt"},
        {"embedder": "upstream:"},
    ],
)
def test_wrong_options_are_named(wrong):
    with pytest.raises(ConfigError, match=next(iter(wrong)).replace("_", "-")):
        SemanticOptions(**wrong)
