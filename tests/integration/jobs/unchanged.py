"""Training scripts that know nothing of xla_optim. Each run prints its class and its losses."""

import json
import os
import sys

import torch


def show(optimizer, losses):
    kinds = [f"{x.__module__}.{x.__name__}" for x in type(optimizer).__mro__]
    print("result", json.dumps([kinds, losses]), flush=True)


def trainer(optim):
    import transformers

    torch.manual_seed(0)
    rows = torch.randint(32, (24, 8))
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    config = transformers.GPT2Config(
        vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=2, **dropout
    )
    arguments = transformers.TrainingArguments(
        "out",
        optim=optim,
        learning_rate=0.02,
        adam_beta1=0.7,
        adam_beta2=0.8,
        adam_epsilon=1e-4,
        weight_decay=0.5,
        max_steps=5,
        per_device_train_batch_size=4,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
    )
    job = transformers.Trainer(
        model=transformers.GPT2LMHeadModel(config),
        args=arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in rows],
    )
    job.train()
    show(job.optimizer.optimizer, [x["loss"] for x in job.state.log_history if "loss" in x])


def lightning():
    import lightning as L
    from lightning.fabric.accelerators import XLAAccelerator

    XLAAccelerator.auto_device_count = staticmethod(lambda: 1)  # The real one looks for a TPU.
    torch.manual_seed(0)
    losses = []

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.Linear(4, 4)

        def training_step(self, batch):
            losses.append((loss := self.model(batch).square().mean()).detach())
            return loss

        def configure_optimizers(self):
            return torch.optim.RMSprop(self.parameters(), lr=0.02, alpha=0.7, momentum=0.3)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    job = L.Trainer(accelerator="tpu", devices=1, max_epochs=1, **quiet)
    job.fit(Module(), torch.utils.data.DataLoader(torch.randn(5, 3, 4), batch_size=None))
    show(job.optimizers[0], [loss.item() for loss in losses])


def frameworks():
    trainer("adamw_torch")
    trainer("adafactor")
    lightning()


def replica(index):
    import torch_xla

    param, losses = torch.arange(4.0).to("xla").requires_grad_(), []
    optimizer = torch.optim.NAdam([param], lr=0.3, betas=(0.6, 0.7))
    for _ in range(5):
        loss = param.square().sum()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        losses.append(loss.item())
    show(optimizer, losses)


def launch():
    os.environ["CPU_NUM_DEVICES"] = "1"
    import torch_xla

    torch_xla.launch(replica)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
