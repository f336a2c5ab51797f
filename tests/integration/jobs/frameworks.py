"""Each framework keeps global state, so each gets a process."""

import sys

import torch

import xla_optim

from support.training import sync, xla_counts


def weights(model):
    return [param.detach().cpu() for param in model.parameters()]


def compare(run, rows_read=0):
    """torch's goes first, so it pays for compiling whatever the two have in common."""
    run(torch.optim.SGD)
    with xla_counts() as theirs:
        expected = run(torch.optim.AdamW)
    with xla_counts() as ours:
        actual = run(xla_optim.AdamW)
    print(ours, theirs)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    cuts = ours.aliased.count(0) if rows_read else 0
    assert cuts <= rows_read
    assert 0 < ours.compiles - cuts <= theirs.compiles
    assert ours.host_reads <= theirs.host_reads
    return actual


def trainer():
    import transformers

    rows = torch.randint(32, (48, 8), generator=torch.Generator().manual_seed(0))
    config = transformers.GPT2Config(
        vocab_size=32,
        n_positions=8,
        n_embd=8,
        n_layer=1,
        n_head=2,
        resid_pdrop=0,
        embd_pdrop=0,
        attn_pdrop=0,
    )

    def run(kind, resume=None):
        torch.manual_seed(0)
        arguments = transformers.TrainingArguments(
            kind.__module__,
            max_steps=6,
            per_device_train_batch_size=4,
            gradient_accumulation_steps=2,
            warmup_steps=2,
            save_steps=3,
            disable_tqdm=True,
        )
        _, options = transformers.Trainer.get_optimizer_cls_and_kwargs(arguments)
        options = (
            {"lr": 1e-3}
            if kind is torch.optim.SGD
            else {**options, "lr": 1e-3, "eps": 1e-5, "fused": kind is xla_optim.AdamW}
        )
        job = transformers.Trainer(
            model=transformers.GPT2LMHeadModel(config),
            args=arguments,
            train_dataset=[{"input_ids": row, "labels": row} for row in rows],
            optimizer_cls_and_kwargs=(kind, options),
        )
        job.train(resume_from_checkpoint=resume)
        assert next(job.model.parameters()).is_xla
        return weights(job.model)

    unbroken = compare(run)
    resumed = run(xla_optim.AdamW, f"{xla_optim.AdamW.__module__}/checkpoint-3")
    torch.testing.assert_close(resumed, unbroken, rtol=0, atol=0)


def new_model():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 4))


BATCHES = torch.randn(6, 3, 4, generator=torch.Generator().manual_seed(0))


def accelerate():
    from accelerate import Accelerator

    def run(kind):
        accelerator, model = Accelerator(), new_model()
        model, optimizer = accelerator.prepare(model, kind(model.parameters(), lr=0.01))
        assert next(model.parameters()).is_xla
        for step, batch in enumerate(BATCHES):
            optimizer.zero_grad()
            accelerator.backward(model(batch.to(accelerator.device)).square().mean())
            optimizer.step()
            sync()
            if step == 2:
                accelerator.save_state("saved", safe_serialization=False)
                accelerator.load_state("saved")
        return weights(model)

    compare(run)
    tied_head()


def tied_head():
    """The recipe in docs/run.md, and the mistake that it avoids."""
    import pytest
    import transformers
    from accelerate import Accelerator

    accelerator = Accelerator()
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    tokens = torch.arange(4).view(1, 4).to(accelerator.device)

    def one_step(model):
        model, optimizer = accelerator.prepare(model, xla_optim.AdamW(model.parameters()))
        xla_optim.watch(optimizer.optimizer)
        before = model.lm_head.weight.detach().cpu()
        accelerator.backward(model(tokens, labels=tokens).loss)
        optimizer.step()
        sync()
        return not torch.equal(model.lm_head.weight.cpu(), before)

    model = transformers.GPT2LMHeadModel(config).to(accelerator.device)
    model.tie_weights()
    assert one_step(model)
    with pytest.warns(RuntimeWarning, match=r"GPT2LMHeadModel\.lm_head\.weight got gradients"):
        assert not one_step(transformers.GPT2LMHeadModel(config))


def lightning():
    import lightning as L
    from lightning.fabric.accelerators import XLAAccelerator

    XLAAccelerator.auto_device_count = staticmethod(lambda: 1)  # The real one looks for a TPU.

    class Module(L.LightningModule):
        def __init__(self, kind):
            super().__init__()
            self.model, self.kind = new_model(), kind

        def training_step(self, batch):
            assert batch.is_xla
            return self.model(batch).square().mean()

        def configure_optimizers(self):
            optimizer = self.kind(self.parameters(), lr=0.01)
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def run(kind):
        data = torch.utils.data.DataLoader(BATCHES, batch_size=None)
        for epochs, resume in ((1, None), (2, "saved.ckpt")):
            module = Module(kind)
            job = L.Trainer(
                accelerator="tpu",
                devices=1,
                max_epochs=epochs,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
            )
            job.fit(module, data, ckpt_path=resume)
            job.save_checkpoint("saved.ckpt")
        return weights(module)

    # After fit it reads the state entry by entry, which compiles a slice for each packed row.
    compare(run, rows_read=len(list(new_model().parameters())))


globals()[sys.argv[1]]()
print("passed")
