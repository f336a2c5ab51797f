"""Fine-tunes distilgpt2 under `xla_optim.capture`, in an ordinary loop with padded batches."""

import argparse

import torch
import torch_xla
import transformers

import xla_optim

SENTENCES = [
    "The lighthouse keeper winds the clock at dusk.",
    "On foggy nights she sounds the horn twice a minute until the fog lifts.",
    "Her cat sleeps on the warm stairs.",
    "A boat brings flour, lamp oil and letters on the first day of each month.",
    "She writes the wind and the tide in a green notebook.",
    "Gulls nest on the north rail.",
    "After a storm she washes the salt from every pane of the lantern.",
    "At dawn the keeper puts out the lamp and makes tea.",
]
BATCH_SIZE, LENGTH = 4, 24

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
parser.add_argument("--steps", type=int, default=30)
parser.add_argument("--lr", type=float, default=1e-4)
args = parser.parse_args()

torch.manual_seed(0)
device = torch_xla.device()
tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
tokenizer.pad_token = tokenizer.eos_token
# Every batch is padded to one length, because XLA compiles a program for each shape.
data = tokenizer(
    SENTENCES, padding="max_length", max_length=LENGTH, truncation=True, return_tensors="pt"
)
data["labels"] = data["input_ids"].masked_fill(data["attention_mask"] == 0, -100)

# The Hub's kernels, which are on by default, refuse XLA devices.
model = transformers.AutoModelForCausalLM.from_pretrained(args.model, use_kernels=False)
model.to(device).train()
model.tie_weights()  # Moving to XLA gives the output layer its own copy of the embedding.
xla_optim.capture(model)  # The loop below is the same with or without this line.
optimizer = xla_optim.AdamW(model.parameters(), lr=args.lr, max_grad_norm=1.0)

for step in range(args.steps):
    rows = torch.randperm(len(SENTENCES))[:BATCH_SIZE]
    loss = model(**{name: values[rows].to(device) for name, values in data.items()}).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    torch_xla.sync()
    if step % 5 == 0 or step == args.steps - 1:
        print(f"step {step}: loss {loss.item():.4f}")
