import shutil

import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

import tiny
from support.servers import running


@pytest.fixture(scope="session")
def smolvlm_with_one_tile(tmp_path_factory):
    """The tile has a quarter of the usual pixels, which is enough to tell colours, and takes a fifth of the time."""
    folder = tmp_path_factory.mktemp("models") / "SmolVLM-256M-Instruct"
    AutoModelForImageTextToText.from_pretrained(tiny.SMOLVLM, **tiny.OFFLINE).save_pretrained(folder)
    tile = {"do_image_splitting": False, "max_image_size": {"longest_edge": 256}, "image_seq_len": 16}
    AutoProcessor.from_pretrained(tiny.SMOLVLM, **tile).save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def offline_server(smolvlm_with_one_tile, llama_folder):
    """As a typical user has it: models copied into a folder, no Hub, and four GPUs with broken links."""
    models = smolvlm_with_one_tile.parent
    shutil.copytree(llama_folder, models / "tiny-llama")
    flags = ("--simulate", "4xRTX4090:1GiB", "--fault", "peer-zeros", "--dtype", "float32", "--enforce-eager")
    with running("--models-dir", models, *flags, key="secret", env={"HF_HUB_OFFLINE": "1"}) as server:
        server.models = models
        yield server
