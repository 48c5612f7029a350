"""Shared fixtures, which `conftest.py` loads."""

import shutil
import threading

import datasets
import huggingface_hub
import pytest
import torch
import transformers
from colours import colour_model
from helpers import BYTE_VOCABULARY, LLAMA3_VOCABULARY, ROOT, SMOLLM2, Printed, photo, turns, write_jsonl, write_video
from hypothesis import HealthCheck, settings
from mock_hub import MockHub
from smolvlm import SMOLVLM, tiny_smolvlm

from hf_plm import PLMProcessor, PLMTokenizer, TrainConfig, load_model, prepare_dataset
from hf_plm.cli.main import main
from hf_plm.generation.decoder import Decoder
from hf_plm.generation.sampling import Completion
from hf_plm.testing import tiny_model

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def llama3():
    return PLMTokenizer(LLAMA3_VOCABULARY)


@pytest.fixture(scope="session")
def smollm2():
    return PLMTokenizer.from_pretrained(SMOLLM2)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture(scope="session")
def plm_folder(tmp_path_factory):
    """A tiny PLM with the real timm tower. Its weights are large enough for every input to move its logits."""
    folder = tmp_path_factory.mktemp("plm")
    model, processor = tiny_model()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter *= 4 if parameter.ndim == 2 else 1
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def smolvlm_folder(tmp_path_factory):
    return tiny_smolvlm(tmp_path_factory.mktemp("smolvlm"))


@pytest.fixture
def model(plm_folder):
    return load_model(plm_folder)


@pytest.fixture(scope="session")
def processor(plm_folder):
    return PLMProcessor.from_pretrained(plm_folder)


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """Three photographs that tile differently, and two videos."""
    folder = tmp_path_factory.mktemp("media")
    for name, size in (("astronaut", (100, 100)), ("coffee", (160, 50)), ("chelsea", (50, 100))):
        photo(name).resize(size).save(folder / f"{name}.jpg")
    write_video(folder / "a.mp4", 40)
    write_video(folder / "b.mp4", 20)
    return folder


@pytest.fixture(scope="session")
def data_file(media):
    """Twelve rows of every kind, with answers of very different lengths."""
    rows = [
        {"image": "astronaut.jpg", "conversations": turns("<image>\nWho?", "An astronaut.")},
        {"conversations": turns("Two and two?", "4")},
        {"image": "coffee.jpg", "conversations": turns("What?", "A cup of coffee on a wooden table.", "Hot?", "Yes.")},
        {"image": ["chelsea.jpg", "coffee.jpg"], "conversations": turns("<image> or <image>?", "The cat.")},
        {"video": "a.mp4", "conversations": turns("<video>\nWhat moves?", "Stripes.")},
        {"image": "astronaut.jpg", "conversations": turns("Colour?", "Orange.")},
        {"image": "chelsea.jpg", "conversations": turns("What?", "A tabby cat that looks straight ahead.")},
        {"conversations": turns("Say hello.", "Hello there, and a good day to you.")},
        {"image": "astronaut.jpg", "conversations": turns("Is there a flag?", "Yes, on the left.")},
        {"video": "b.mp4", "conversations": turns("How long?", "Two seconds.")},
        {"image": "coffee.jpg", "conversations": turns("Spoon?", "One.")},
        {"conversations": turns("Name a colour.", "Red.")},
    ]
    return write_jsonl(media / "data.jsonl", rows)


@pytest.fixture(scope="session")
def examples(data_file, processor):
    return prepare_dataset(data_file, processor)


@pytest.fixture
def cli(capsys):
    """Run `hf-plm` in this process, expect a status, and return all that it printed."""

    def run(*arguments, status=0):
        capsys.readouterr()
        result = main([str(argument) for argument in arguments])
        printed = capsys.readouterr()
        assert result == status, printed.err
        return Printed(printed.out, printed.err)

    return run


@pytest.fixture
def config(plm_folder, data_file, tmp_path):
    """Makes the config of a short run of the tiny PLM, in a folder of `tmp_path`."""

    def make(name="run", **settings):
        defaults = {
            "model": plm_folder,
            "data": data_file,
            "learning_rate": 1e-3,
            "num_workers": 0,
            "precision": "fp32",
            "score_trained_rows": True,  # Most tests evaluate on the few rows that they train on.
        }
        return TrainConfig(output_dir=tmp_path / name, **defaults | settings)

    return make


@pytest.fixture(scope="session")
def parts(tmp_path_factory):
    """A tiny Llama, a tiny ViT classifier and a tiny timm tower, each in its own folder."""
    from transformers import LlamaConfig, LlamaForCausalLM, ViTConfig, ViTForImageClassification

    folder = tmp_path_factory.mktemp("parts")
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    LlamaForCausalLM(LlamaConfig(vocab_size=512, max_position_embeddings=16384, **sizes)).save_pretrained(
        folder / "llama"
    )
    shutil.copy(BYTE_VOCABULARY, folder / "llama")
    ViTForImageClassification(ViTConfig(image_size=32, patch_size=8, num_labels=10, **sizes)).save_pretrained(
        folder / "vit"
    )
    tiny_model()[0].model.vision_tower.save_pretrained(folder / "timm")
    return folder


@pytest.fixture
def hub(tmp_path, monkeypatch):
    transformers.utils.hub.hf_api()  # It is made at its first use, and must not be left with the mock's address.
    with MockHub(tmp_path / "hub") as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        client = huggingface_hub.constants
        monkeypatch.setattr(client, "ENDPOINT", server.address)
        monkeypatch.setattr(
            client, "HUGGINGFACE_CO_URL_TEMPLATE", server.address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(client, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
        for api in (
            huggingface_hub.hf_api.api,
            transformers.utils.hub.hf_api(),
        ):  # Each keeps the address it was made with.
            monkeypatch.setattr(api, "endpoint", server.address)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", server.address)
        # These three would go to other hosts.
        monkeypatch.setattr(client, "HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr(datasets.config, "USE_PARQUET_EXPORT", False)
        monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
        huggingface_hub.HfFileSystem.clear_instance_cache()
        yield server
        huggingface_hub.HfFileSystem.clear_instance_cache()
        server.shutdown()


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    return colour_model(tmp_path_factory.mktemp("seeing"), looks=True)


@pytest.fixture(scope="session")
def guessing(tmp_path_factory):
    return colour_model(tmp_path_factory.mktemp("guessing"), looks=False)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    """Commands write files such as `predictions.jsonl` into the working folder."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def workspace(tmp_path, monkeypatch, plm_folder, smolvlm_folder, media):
    """A working folder with every file that the manual names."""
    shutil.copytree(plm_folder, tmp_path / "facebook/Perception-LM-1B")
    shutil.copytree(smolvlm_folder, tmp_path / SMOLVLM)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    shutil.copy(media / "coffee.jpg", tmp_path / "a.jpg")
    shutil.copy(media / "a.mp4", tmp_path / "v.mp4")
    write_jsonl(
        tmp_path / "train.jsonl",
        [{"image": "a.jpg", "question": "What?", "answer": "A mug."}, {"question": "Why?", "answer": "So."}],
    )
    shutil.copytree(plm_folder, tmp_path / "hf-plm-demo/model")
    (tmp_path / "hf-plm-demo/data").symlink_to(tmp_path)
    (tmp_path / "run.yaml").touch()
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def says(monkeypatch):
    """Makes a model of random weights reply with this text, whose later tokens are less likely."""

    def say(text, folder):
        ids = PLMProcessor.from_pretrained(folder).tokenizer.encoder.encode(text)
        completion = Completion(text, ids, [-index / 100 for index in range(len(ids))], "stop")
        monkeypatch.setattr(Decoder, "complete", lambda self, requests, *_: [completion] * len(requests))

    return say
