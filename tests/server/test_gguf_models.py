"""GGUF files under --models-dir and in a config file."""

import pytest
from pydantic import ValidationError

from spanwise import SpanwiseError
from spanwise.config import LoadOptions
from spanwise.engine.config import EngineConfig
from spanwise.server.launching.catalog import Catalog
from spanwise.server.launching.config_file import read_config
from spanwise.server.launching.damage import DamageRecord
from spanwise.server.launching.folders import find_models
from spanwise.server.launching.settings import LaunchSettings
from spanwise.server.names import names_of
from support.gguf_files import write_stub

FLAGS = EngineConfig("", LoadOptions())


def test_the_folders_of_lm_studio_and_llama_cpp(tmp_path):
    studio, cached = tmp_path / "acme" / "V-GGUF", tmp_path / "hub" / "models--acme--W-GGUF"
    write_stub(tmp_path / "Loose Model.GGUF")
    write_stub(tmp_path / "imatrix.gguf", "imatrix")
    files = write_stub(studio / "V-Q4_K_M.gguf") + write_stub(studio / "mmproj-F16.gguf", "mmproj")
    write_stub(studio / "Q8_0" / "V-Q8_0.gguf", parts=2)
    write_stub(studio / "downloading_V-Q6_K.gguf.part")
    (studio / "config.json").write_text('{"model_type": "llama"}')
    (cached / "snapshots" / "abc").mkdir(parents=True)
    (cached / "snapshots" / "abc" / "W-UD-Q4_K_XL.gguf").symlink_to(*write_stub(cached / "blobs" / "0"))
    write_stub(tmp_path / "old" / "acme_X_Y-GGUF_x-q4_0.gguf")
    write_stub(tmp_path / "old" / "acme_Z-GGUF_z-Q4_0.gguf")
    write_stub(tmp_path / "old" / "acme_Z-GGUF_mmproj-model-f16.gguf", "mmproj")
    for repository in ("X_Y-GGUF", "Z-GGUF"):
        (tmp_path / "old" / f"manifest=acme={repository}=latest.json").write_text("{}")
    found = find_models(tmp_path)
    assert {folder.name: folder.vision for folder in found.values()} == {
        "Loose Model": False,
        "acme/V-GGUF/V-Q4_K_M": True,
        "acme/V-GGUF/Q8_0/V-Q8_0": True,
        "acme/W-GGUF:UD-Q4_K_XL": False,
        "acme/X_Y-GGUF:Q4_0": False,
        "acme/Z-GGUF:Q4_0": True,
    }
    assert not any(folder.findings or DamageRecord().of(folder) for folder in found.values())
    listing = Catalog(FLAGS, tmp_path).listing("acme--V-GGUF--V-Q4_K_M")
    assert (listing.config.model, listing.folder.model_type) == (str(files[0]), "llama")
    assert listing.folder.size == sum(file.stat().st_size for file in files)
    assert {"V-Q4_K_M", "acme/V-GGUF:Q4_K_M"} <= {*listing.names}


def test_a_name_stays_when_files_are_added(tmp_path):
    write_stub(tmp_path / "toy" / "T-Q4_0.gguf")
    catalog = Catalog(FLAGS, tmp_path)
    assert "toy" in catalog.listing("toy--T-Q4_0").names
    assert catalog.renamed() == {"toy": "toy--T-Q4_0"}
    write_stub(tmp_path / "toy" / "T-Q8_0.gguf")
    (tmp_path / "toy" / "model.safetensors").write_text("1")
    assert [*catalog.listings()] == ["toy", "toy--T-Q4_0", "toy--T-Q8_0"]
    assert catalog.renamed() == {}


def test_damage_and_links_out_affect_only_their_own_entry(tmp_path):
    root = tmp_path / "models"
    write_stub(root / "good.gguf")
    write_stub(root / "seeing.gguf")
    write_stub(root / "parts.gguf", parts=2)[1].unlink()
    (root / "cut.gguf").write_bytes((root / "good.gguf").read_bytes()[:-40])
    (root / "pointer.gguf").write_text("version https://git-lfs.github.com/spec/v1\n")
    (root / "link.gguf").symlink_to(*write_stub(tmp_path / "outside.gguf"))
    (root / "mmproj-seeing.gguf").symlink_to(*write_stub(tmp_path / "mmproj.gguf", "mmproj"))
    said = {uid: f"{folder.findings or DamageRecord().of(folder)}" for uid, folder in find_models(root).items()}
    expected = {"good": "None", "parts": "lacks parts-00002", "cut": "truncated", "pointer": "LFS"}
    expected |= {"link": "leads out", "seeing": "leads out"}
    assert said.keys() == expected.keys()
    assert all(expected[uid] in text and str(tmp_path) not in text for uid, text in said.items()), said


def test_a_config_file(tmp_path):
    write_stub(tmp_path / "toy" / "T-Q4_0.gguf")
    write_stub(tmp_path / "toy" / "T-Q8_0.gguf")
    [projector] = write_stub(tmp_path / "eyes.gguf", "mmproj")

    def read(**models):
        (tmp_path / "models.yaml").write_text(f"models: {models}")
        return Catalog(FLAGS, None, read_config(tmp_path / "models.yaml", FLAGS)).listings()

    found = read(
        file={"model": "toy/T-Q4_0.gguf", "mmproj": "eyes.gguf", "speculate": "acme/small/S-Q8_0.gguf"},
        tag={"model": "toy:Q8_0", "mmproj": "none"},
        hub={"model": "acme/Toy-GGUF:Q4_K_M"},
    )
    options = found["file"].config.options
    assert (options.mmproj, options.speculate) == (str(projector), "acme/small/S-Q8_0.gguf")
    assert (found["file"].folder.vision, found["tag"].folder.path.name) == (True, "T-Q8_0.gguf")
    assert (found["hub"].config.model, found["hub"].folder) == ("acme/Toy-GGUF:Q4_K_M", None)
    with pytest.raises(SpanwiseError, match=r"Did you mean .*toy/T-Q4_0\.gguf"):
        read(typo={"model": "toy/T-Q4_O.gguf"})


def test_a_client_can_only_leave_the_projector_out():
    assert LaunchSettings(mmproj="none").chosen == {"mmproj": "none"}
    with pytest.raises(ValidationError, match="can only be"):
        LaunchSettings(mmproj="/some/file.gguf")


def test_a_served_file_goes_by_its_stem():
    assert names_of("/m/T-Q8_0-00001-of-00002.gguf", None)[:2] == ["T-Q8_0", "/m/T-Q8_0-00001-of-00002.gguf"]
    assert (names_of("a/b:Q4_0", None)[0], names_of("m.gguf", "mine")) == ("a/b:Q4_0", ["mine"])
