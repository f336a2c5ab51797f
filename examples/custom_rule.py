"""A new optimizer, AdaBelief (Zhuang et al., 2020), with every back end and option."""

import torch

import xla_optim
from xla_optim import ops


class AdaBeliefRule(xla_optim.Rule):
    def init(self, param, hyper):
        return {"step": 0, "mean": ops.zeros_like(param), "variance": ops.zeros_like(param)}

    def update(self, param, grad, state, hyper):
        (beta1, beta2), step = hyper.betas, state["step"] + 1
        mean = ops.lerp(state["mean"], grad, 1 - beta1)
        variance = ops.lerp(state["variance"], (grad - mean) ** 2, 1 - beta2) + hyper.eps
        spread = ops.sqrt(variance / ops.bias_correction(beta2, step)) + hyper.eps
        param = param - hyper.lr / ops.bias_correction(beta1, step) * mean / spread
        return param, {"step": step, "mean": mean, "variance": variance}


class AdaBelief(xla_optim.Optimizer):
    rule = AdaBeliefRule()

    def __init__(self, params, lr=1e-3, betas=(0.9, 0.999), eps=1e-16, **options):
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps}, **options)


if __name__ == "__main__":
    weight = torch.ones(8, requires_grad=True)
    optimizer = AdaBelief([weight], lr=0.05, max_grad_norm=1.0)
    for step in range(60):
        optimizer.zero_grad()
        loss = weight.square().sum()
        loss.backward()
        optimizer.step()
        if step in (0, 59):
            print(f"step {step}: loss {loss.item():.4f}")
    print(optimizer.backends()[0])
