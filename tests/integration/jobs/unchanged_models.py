"""Training scripts that know nothing of xla_optim. Each saves its results in a file of its name."""

import os
import sys

import torch
import torch_xla
from torch import nn
from torch_xla.debug import metrics

BATCHES = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0))


def weights(model):
    return {name: param.detach().cpu().clone() for name, param in model.named_parameters()}


def nodes():
    return metrics.counter_value("CapturedNode") or 0


def seed():
    torch.manual_seed(0)
    torch_xla.manual_seed(0)


def record(job):
    seed()
    before = nodes()
    results = job()
    torch.save(results | {"nodes": nodes() - before}, f"{job.__name__}.pt")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Dropout(0.2), nn.Linear(4, 4))

    def forward(self, batch):
        return self.layers(batch).square().mean()


def network(name):
    """A class for each job, so that stderr tells them apart."""
    return type(name, (Network,), {})()


def trainer():
    import transformers
    from torch_xla.utils.checkpoint import checkpoint

    rows = torch.randint(1, 32, (16, 8))
    is_real = torch.arange(8) < torch.randint(4, 8, (16, 1))
    data = [
        {"input_ids": row, "attention_mask": real.long(), "labels": row.masked_fill(~real, -100)}
        for row, real in zip(rows, is_real, strict=True)
    ]
    tokens = {"vocab_size": 32, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": 0}
    config = transformers.GPT2Config(n_positions=8, n_embd=8, n_layer=1, n_head=2, **tokens)
    nodes_at = {}

    class Counting(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            self.before = nodes()

        def on_step_end(self, args, state, control, **_):
            nodes_at[args.output_dir, state.global_step] = nodes() - self.before

    def train(folder, resume=None):
        seed()
        model = transformers.GPT2LMHeadModel(config)
        start = weights(model)
        # torch's own checkpoint fails on XLA.
        model._set_gradient_checkpointing(gradient_checkpointing_func=checkpoint)
        arguments = transformers.TrainingArguments(
            folder,
            bf16=True,
            optim="adamw_torch",
            learning_rate=0.02,
            max_steps=4,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=2,
            disable_tqdm=True,
        )
        job = transformers.Trainer(
            model=model,
            args=arguments,
            train_dataset=data,
            eval_dataset=data[:8],
            callbacks=[Counting()],
        )
        job.train(resume_from_checkpoint=resume)
        return job, start

    job, start = train("unbroken")
    resumed, _ = train("resumed", "unbroken/checkpoint-2")
    model, dtypes, before = job.model.eval(), set(), nodes()
    model.lm_head.register_forward_hook(lambda _, __, output: dtypes.add(str(output.dtype)))
    job.evaluate()
    prompt = rows[:1, :3].to("xla")
    generated = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=2)
    return {
        "start": start,
        "weights": weights(model),
        "resumed": weights(resumed.model),
        "evaluations": [x["eval_loss"] for x in job.state.log_history if "eval_loss" in x],
        "generated": generated.cpu(),
        "dtypes": sorted(dtypes),
        "is checkpointing": model.is_gradient_checkpointing,
        "nodes of steps": list(nodes_at.values()),
        "nodes of inference": nodes() - before,
    }


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(gradient_accumulation_steps=2), network("Accelerated")
    start = weights(model)
    model, optimizer, loader = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters(), lr=0.02),
        torch.utils.data.DataLoader(BATCHES.flatten(0, 1), batch_size=3),
    )
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(batch))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()
    return {"start": start, "weights": weights(model)}


def lightning():
    import lightning as L
    from lightning.fabric.accelerators import XLAAccelerator

    XLAAccelerator.auto_device_count = staticmethod(lambda: 1)  # The real one looks for a TPU.

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = network("Lit")

        def training_step(self, batch):
            return self.model(batch)

        def validation_step(self, batch):
            return self.model(batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), lr=0.02)

    module, loader = Module(), torch.utils.data.DataLoader(BATCHES, batch_size=None)
    start = weights(module)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    job = L.Trainer(accelerator="tpu", devices=1, max_epochs=1, gradient_clip_val=0.1, **quiet)
    job.fit(module, loader, loader)
    return {"start": start, "weights": weights(module)}


def loop(model):
    start = weights(model)
    optimizer = torch.optim.AdamW(model.to("xla").parameters(), lr=0.02)
    for batch in BATCHES:
        model(batch.to("xla")).backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
    return {"start": start, "weights": weights(model)}


def plain():
    return loop(network("Plain"))


def compiled():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    return loop(torch.compile(network("Compiled"), backend=backend)) | {"graphs": len(graphs)}


def frameworks():
    # The Trainer is last, since its precision stays in accelerate's global state.
    for job in (plain, compiled, accelerate, lightning, trainer):
        record(job)


def worker():
    return loop(network("Launched")) | {"parent": os.getppid()}


def replica(index):
    record(worker)


def launch():
    os.environ["CPU_NUM_DEVICES"] = "1"
    torch_xla.launch(replica)
    print(os.getpid())


if __name__ == "__main__":
    globals()[sys.argv[1]]()
