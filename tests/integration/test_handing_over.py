"""The model card, the Hub, and stock transformers' processor and server on a finished run."""

import base64
import re
import time
from pathlib import Path

import httpx
import pytest
import torch
from colours import colour_rows
from helpers import read_jsonl, weights_in, write_video
from PIL import Image
from processes import Python, free_port
from transformers import AutoProcessor

from hf_plm import PLMCollator, PLMProcessor, UsageError, generate, load_model, train


@pytest.mark.parametrize("tiling", ["thumb+tile", "vanilla", "fit"])
def test_the_cards_snippet_prints_the_trained_models_answer(config, data_file, capsys, monkeypatch, tiling):
    folder = train(config(training_steps=1, eval_data=data_file, sample_answers=0, tiling=tiling)).output_dir
    card = (folder / "README.md").read_text()
    assert "**Data:** data.jsonl (12 rows)" in card and "| Held-out token accuracy |" in card
    capsys.readouterr()
    monkeypatch.chdir(folder)  # as the card says
    exec(re.search(r"```python\n(.*?)```", card, re.DOTALL)[1], names := {})
    row = {"image": names["image"], "question": "What is this?"}
    processor = PLMProcessor.from_pretrained(folder)
    assert names["inputs"]["input_ids"].equal(PLMCollator(processor, for_generation=True)([row])["input_ids"])
    assert capsys.readouterr().out == generate(load_model(folder), processor, [row])[0] + "\n"


def test_the_stock_processor_gives_trainings_ids_with_the_cards_call(plm_folder, processor, media, tmp_path):
    stock = AutoProcessor.from_pretrained(plm_folder)
    pictures = [{"type": "image", "image": Image.open(media / name)} for name in ("coffee.jpg", "chelsea.jpg")]
    frames, tokenizer = torch.zeros(40, 3, 48, 64, dtype=torch.uint8), processor.tokenizer
    cases = [
        (pictures, {"vision_input_type": "vanilla"}, {"images": [media / "coffee.jpg", media / "chelsea.jpg"]}),
        ([{"type": "video", "video": frames}], {}, {"video": write_video(tmp_path / "v.mp4", 40)}),
        (
            [{"type": "video", "video": frames[:3]}],
            {"do_sample_frames": False},
            {"video": write_video(tmp_path / "short.mp4", 3)},
        ),
    ]
    for content, settings, row in cases:
        messages = [{"role": "user", "content": [*content, {"type": "text", "text": "What?"}]}]
        ids = stock.apply_chat_template(messages, add_generation_prompt=True, tokenize=True, processor_kwargs=settings)
        ids = [
            tokenizer.image_token_id if one == tokenizer.video_token_id else one for one in ids[0]
        ]  # Both are replaced.
        assert (
            ids == PLMCollator(processor, for_generation=True)([row | {"question": "What?"}])["input_ids"][0].tolist()
        )


def test_a_run_is_uploaded_without_its_checkpoints_or_rows_and_loads_by_name(config, hub):
    (stale := hub.root / "owner/name/model-00001-of-00002.safetensors").parent.mkdir(parents=True)
    stale.touch()
    hub.private.add("owner/name")
    folder = train(config(training_steps=2, save_every=1, lora_rank=2, push_to_hub="owner/name")).output_dir
    names = {path.name for path in stale.parent.iterdir()}
    assert {"README.md", "adapter", "tokenizer.json", "loss.png"} <= names
    assert not names & {stale.name, "checkpoint-1", "metrics.jsonl", "last_step"}
    assert "private" in (hub.created[0].get("visibility"), hub.created[0].get("private") and "private")
    assert 'name = "owner/name"' in (stale.parent / "README.md").read_text()
    torch.testing.assert_close(load_model("owner/name").state_dict(), load_model(folder).state_dict(), rtol=0, atol=0)


def test_a_refusal_comes_before_step_0_and_a_failed_upload_is_made_up_by_resuming(config, hub, tmp_path):
    settings = {"training_steps": 1, "push_to_hub": "owner/name"}
    hub.refused = ["create"]
    with pytest.raises(UsageError, match="hf auth login"):
        train(config(**settings))
    assert not (tmp_path / "run/metrics.jsonl").exists()
    hub.refused = ["commit"]
    with pytest.raises(UsageError, match="--resume to upload"):
        train(config(**settings))
    hub.refused = []
    train(config(**settings, resume=True))
    torch.testing.assert_close(weights_in(hub.root / "owner/name"), weights_in(tmp_path / "run"))
    assert len(read_jsonl(tmp_path / "run/metrics.jsonl")) == 1


def test_a_processor_is_pushed_and_comes_back(plm_folder, hub):
    processor = PLMProcessor.from_pretrained(plm_folder, max_frames=3, tiling="fit")
    processor.push_to_hub("owner/processor")
    assert PLMProcessor.from_pretrained("owner/processor").fingerprint == processor.fingerprint


def test_transformers_serve_answers_an_openai_client(seeing, tmp_path):
    from openai import OpenAI

    port, rows = free_port(), colour_rows(tmp_path, "new", 3)
    flags = ["--host", "127.0.0.1", "--port", port, "--dtype", "float32", "--device", "cpu"]
    server = Python("-m", "transformers.cli.transformers", "serve", seeing, *flags, HF_HUB_OFFLINE=1)
    try:
        client = OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused")
        while not _is_up(port):
            assert server.is_running(), server.finish()
            time.sleep(0.05)
        for row in rows:
            picture = {"url": "data:image/png;base64," + base64.b64encode(Path(row["image"]).read_bytes()).decode()}
            content = [{"type": "image_url", "image_url": picture}, {"type": "text", "text": row["question"]}]
            messages = [{"role": "system", "content": row["system"]}, {"role": "user", "content": content}]
            reply = client.chat.completions.create(model=str(seeing), messages=messages, max_tokens=4, temperature=0)
            assert reply.choices[0].message.content == row["answer"]
            ids = PLMCollator(PLMProcessor.from_pretrained(seeing), for_generation=True)([row])["input_ids"]
            assert reply.usage.prompt_tokens == ids.numel()
    finally:
        server.kill()


def _is_up(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False
