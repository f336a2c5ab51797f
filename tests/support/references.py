"""Optimizers that torch lacks, in float64 NumPy, written from their papers."""

import numpy as np
import torch


class _Reference(torch.optim.Optimizer):
    def __init__(self, params, **options):
        super().__init__(params, {"maximize": False, **self.DEFAULTS, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is None:
                    continue
                state = {key: x.double().numpy() for key, x in self.state[param].items()}
                grad = param.grad.double().numpy() * (-1 if group["maximize"] else 1)
                param.copy_(torch.tensor(self.update(param.double().numpy(), grad, state, group)))
                for key, value in state.items():
                    dtype = torch.float32 if key == "step" else param.dtype
                    self.state[param][key] = torch.tensor(value, dtype=dtype)


class Lion(_Reference):
    DEFAULTS = {"lr": 1e-4, "betas": (0.9, 0.99), "weight_decay": 0.0}  # noqa: RUF012

    def update(self, theta, g, state, group):
        (beta1, beta2), m = group["betas"], state.get("exp_avg", 0.0)
        state["exp_avg"] = beta2 * m + (1 - beta2) * g
        c = beta1 * m + (1 - beta1) * g
        return theta - float(group["lr"]) * (np.sign(c) + group["weight_decay"] * theta)


class LAMB(_Reference):
    DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 1e-2}  # noqa: RUF012

    def update(self, x, g, state, group):
        beta1, beta2 = group["betas"]
        t = state["step"] = state.get("step", 0.0) + 1
        m = state["exp_avg"] = beta1 * state.get("exp_avg", 0.0) + (1 - beta1) * g
        v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0.0) + (1 - beta2) * g**2
        r = (m / (1 - beta1**t)) / (np.sqrt(v / (1 - beta2**t)) + group["eps"])
        u = r + group["weight_decay"] * x
        x_norm, u_norm = np.sqrt(np.sum(x**2)), np.sqrt(np.sum(u**2))
        return x - float(group["lr"]) * (x_norm / u_norm if x_norm and u_norm else 1.0) * u


class Muon(_Reference):
    """Stands in where torch is older than 2.9. The iteration is in bfloat16, as Muon's is."""

    DEFAULTS = {  # noqa: RUF012
        "lr": 1e-3,
        "weight_decay": 0.1,
        "momentum": 0.95,
        "nesterov": True,
        "ns_steps": 5,
        "adjust_lr_fn": None,
    }

    def update(self, w, g, state, group):
        def narrow(x):
            return torch.tensor(x).bfloat16().double().numpy()

        mu, lr = group["momentum"], float(group["lr"])
        m = state["momentum_buffer"] = mu * state.get("momentum_buffer", 0.0) + (1 - mu) * g
        x, tall = narrow(mu * m + (1 - mu) * g if group["nesterov"] else m), w.shape[0] > w.shape[1]
        x = narrow((x.T if tall else x) / narrow(max(np.linalg.norm(x), 1e-7)))
        for _ in range(group["ns_steps"]):
            a = narrow(x @ x.T)
            x = narrow(3.4445 * x + narrow(-4.775 * a + 2.0315 * a @ a) @ x)
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * max(w.shape) ** 0.5
        else:
            scale = max(1, w.shape[0] / w.shape[1]) ** 0.5
        return w * (1 - lr * group["weight_decay"]) - lr * scale * (x.T if tall else x)
