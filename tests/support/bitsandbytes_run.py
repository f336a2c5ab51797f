"""Records a run of bitsandbytes' AdamW8bit on a GPU: `python -m support.bitsandbytes_run FILE`."""

import copy
import sys

import torch

from support.training import make_params, params_of, train

# Whole blocks, a last block that is short, and a tensor too small to be quantized.
SHAPES = [(64, 64), (100, 43), (10,)]
OPTIONS = {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}
STEPS = 10

if __name__ == "__main__":
    import bitsandbytes

    def weights():
        return [param.detach().cpu() for param in params_of(optimizer)]

    optimizer = train(bitsandbytes.optim.AdamW8bit(make_params(SHAPES, "cuda"), **OPTIONS), STEPS)
    record = {"weights": weights(), "optimizer": copy.deepcopy(optimizer.state_dict())}
    train(optimizer, STEPS, start=STEPS)
    record["later weights"] = weights()
    record["made by"] = f"bitsandbytes {bitsandbytes.__version__}, {torch.cuda.get_device_name()}"
    torch.save(record, sys.argv[1])
