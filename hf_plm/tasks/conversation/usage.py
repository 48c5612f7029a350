"""The part of a PLM's model card that says how to call it as it was trained."""

from hf_plm.processor import PLMProcessor

_SNIPPET = """```python
from PIL import Image
from transformers import AutoModelForImageTextToText{imports}

name = {name}
model, processor = AutoModelForImageTextToText.from_pretrained(name), {processor}.from_pretrained(name)
picture = Image.new("RGB", (640, 480))  # Open your own here.
content = [{{"type": "image", "image": picture}}, {{"type": "text", "text": "What is this?"}}]
messages = [{{"role": "user", "content": content}}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
).to(model.device, model.dtype)
output = model.generate(**inputs, max_new_tokens=32, do_sample=False)
print(processor.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
```"""


def usage_notes(processor: PLMProcessor, name: str) -> str:
    differences = []
    if processor.tiling == "fit":
        differences.append("**Any picture:** training cut the fewest tiles that hold it, which transformers cannot.")
    if processor.conversation_format == "warmup":
        differences.append("**Any prompt:** training had the picture alone, with no chat template around it.")
    needs_ours = bool(differences)
    if processor.tiling != "vanilla":
        differences.append(
            "**Several pictures in one conversation:** training gave each one tile. "
            'Pass `processor_kwargs={"vision_input_type": "vanilla"}`, or each is tiled.'
        )
    differences.append(
        f"**Video:** transformers takes {processor.max_frames} evenly spaced frames. Training took as many, but from "
        "those at whole seconds if there were enough. It refuses a video with fewer, of which training took all: "
        'pass `processor_kwargs={"do_sample_frames": False}`.'
    )
    if processor.overflow == "shrink":
        differences.append(f"**Over {processor.max_length:,} tokens:** training used fewer tiles or frames.")
    imports, own = ", AutoProcessor", "AutoProcessor"
    if needs_ours:
        imports, own = "\nfrom hf_plm import PLMProcessor", "PLMProcessor"
    snippet = _SNIPPET.format(imports=imports, processor=own, name=name)
    return (
        f"{snippet}\n\n`hf_plm.PLMProcessor` takes the same calls, and always gives the ids and pixels of training. "
        "transformers' `AutoProcessor` differs from it here:\n\n" + "\n".join(f"- {text}" for text in differences)
    )
