"""Fine-tune ESM-2 on globins, then hide parts of held-out ones and fill them in again.

python examples/globins.py /usr/share/doc/hmmer/examples/tutorial/globins45.fa runs/globins    # from hmmer-examples
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForMaskedLM, AutoTokenizer

from hf_plm import TrainConfig, train
from hf_plm.decoding import masked_decode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path)
    parser.add_argument("output_dir", type=Path)
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()

    records = [f">{record}" for record in options.fasta.read_text().split(">")[1:]]
    held_out = records[::5]
    options.output_dir.mkdir(parents=True, exist_ok=True)
    (options.output_dir / "train.fa").write_text("".join(record for record in records if record not in held_out))
    (options.output_dir / "test.fa").write_text("".join(held_out))

    base, tuned = "facebook/esm2_t6_8M_UR50D", options.output_dir / "model"
    train(
        TrainConfig(
            task="masked-lm",
            model=base,
            data=options.output_dir / "train.fa",
            eval_data=options.output_dir / "test.fa",
            output_dir=str(tuned),
            overwrite=True,
            max_tokens=1024,
            training_steps=options.steps,
            warmup_steps=options.steps // 10,
            learning_rate=5e-4,
            eval_every=max(options.steps // 5, 1),
            log_every=20,
            save_every=0,
        )
    )

    tokenizer = AutoTokenizer.from_pretrained(base)
    proteins = ["".join(record.splitlines()[1:]).upper() for record in held_out]
    ids = tokenizer(proteins, padding=True, return_tensors="pt")["input_ids"]
    hidden = torch.rand(ids.shape, generator=torch.Generator().manual_seed(0)) < 0.5
    hidden &= ~torch.isin(ids, torch.tensor(tokenizer.all_special_ids))

    print(f"\nResidues recovered, of {int(hidden.sum())} hidden in {len(ids)} held-out proteins; 1 step is one-shot")
    for name, source in (("pretrained", base), ("fine-tuned", tuned)):
        model = AutoModelForMaskedLM.from_pretrained(source)
        shares = {}
        for steps in (1, 4, 16):
            filled = masked_decode(
                model, ids.masked_fill(hidden, tokenizer.mask_token_id), tokenizer, num_steps=steps, temperature=0
            )
            shares[steps] = (filled == ids)[hidden].float().mean()
        print(f"{name}: " + ", ".join(f"{share:.1%} in {steps}" for steps, share in shares.items()))


if __name__ == "__main__":  # On macOS and Windows, each loader worker imports this file.
    main()
