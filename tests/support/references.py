"""Optimizers that torch lacks: the authors' packages, or float64 NumPy written from the papers."""

import importlib
import importlib.util

import numpy as np
import torch


def state_dtype(key, param):
    return torch.float32 if key == "step" else param.dtype


def clip(params, limit):
    """As `clip_grad_norm_`, but with the norm in float64, where it cannot overflow."""
    grads = [param.grad for param in params if param.grad is not None]
    norm = sum(grad.double().square().sum().item() for grad in grads) ** 0.5
    for grad in grads:
        grad.mul_(min(1.0, limit / (norm + 1e-6)))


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
                    self.state[param][key] = torch.tensor(value, dtype=state_dtype(key, param))


class _Published(_Reference):
    """Steps with the authors' class, and keeps the state under our names, as tensors.

    Each parameter has an optimizer of its own, which starts from the values in its group. Where the
    package is not installed, `update` stands in.
    """

    def step(self):
        module, name = self.SOURCE
        if importlib.util.find_spec(module.partition(".")[0]) is None:
            return super().step()
        kind = getattr(importlib.import_module(module), name)
        for group in self.param_groups:
            for param in group["params"]:
                if param.grad is not None:
                    self.step_one(kind, param, group)
        return None

    def step_one(self, kind, param, group):
        weight, state = param.detach(), self.state[param]
        weight.grad = param.grad * (-1 if group["maximize"] else 1)  # Theirs may overwrite it.
        theirs = kind([weight])
        (options,) = theirs.param_groups
        options.update({key: group[key] for key in self.given(group)})
        getattr(theirs, "train", lambda: None)()
        step = int(state.get("step", 0))
        theirs.state[weight].update(state | {"step": step} if state else {})
        theirs.step()
        state.update(theirs.state[weight], step=step + 1)
        for key, value in state.items():
            state[key] = torch.as_tensor(value, dtype=state_dtype(key, param))

    def given(self, group):
        """The other options keep the authors' defaults."""
        return [key for key, value in self.DEFAULTS.items() if group[key] != value]


class TransformersAdafactor(_Published):
    SOURCE = ("transformers.optimization", "Adafactor")
    DEFAULTS = {  # noqa: RUF012
        "lr": None,
        "eps": (1e-30, 1e-3),
        "clip_threshold": 1.0,
        "decay_rate": -0.8,
        "beta1": None,
        "weight_decay": 0.0,
        "scale_parameter": True,
        "relative_step": True,
        "warmup_init": False,
    }

    def update(self, x, g, state, group):
        def average(key, value, share):
            state[key] = (1 - share) * state.get(key, 0.0) + share * value
            return state[key]

        t = state["step"] = state.get("step", 0.0) + 1
        rms = state["RMS"] = np.sqrt(np.mean(x**2))
        squares, share, lr = g**2 + group["eps"][0], t ** group["decay_rate"], group["lr"]
        if x.ndim < 2:
            v = average("exp_avg_sq", squares, share)
        else:
            r = average("exp_avg_sq_row", squares.mean(-1), share)
            c = average("exp_avg_sq_col", squares.mean(-2), share)
            v = (r / r.mean(-1, keepdims=True))[..., None] * c[..., None, :]
        if group["relative_step"]:
            lr = min(1e-6 * t if group["warmup_init"] else 1e-2, t**-0.5)
        if group["scale_parameter"]:
            lr = lr * max(group["eps"][1], rms)
        u = g / np.sqrt(v)
        u = lr * u / max(1, np.sqrt(np.mean(u**2)) / group["clip_threshold"])
        if group["beta1"] is not None:
            u = average("exp_avg", u, 1 - group["beta1"])
        return x * (1 - lr * group["weight_decay"]) - u


class AdamWScheduleFree(_Published):
    SOURCE = ("schedulefree", "AdamWScheduleFree")
    DEFAULTS = {  # noqa: RUF012
        "k": 0,
        "weight_sum": 0.0,
        "lr_max": -1.0,
        "lr": 0.0025,
        "betas": (0.9, 0.999),
        "eps": 1e-8,
        "weight_decay": 0.0,
        "warmup_steps": 0,
        "r": 0.0,
        "weight_lr_power": 2.0,
    }

    def step(self):
        super().step()
        for group in self.param_groups:
            group["k"], _, group["lr_max"], _, group["weight_sum"] = self.counters(group)

    def counters(self, group):
        t = group["k"] + 1
        lr = float(group["lr"]) * min(1, t / max(1, group["warmup_steps"]))
        lr_max = max(lr, group["lr_max"])
        weight = t ** group["r"] * lr_max ** group["weight_lr_power"]
        return t, lr, lr_max, weight, group["weight_sum"] + weight

    def update(self, y, g, state, group):
        (beta1, beta2), z = group["betas"], state.get("z", y)
        t, lr, _, weight, total = self.counters(group)
        state["step"] = state.get("step", 0.0) + 1
        v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0.0) + (1 - beta2) * g**2
        u = g / (np.sqrt(v / (1 - beta2**t)) + group["eps"]) + group["weight_decay"] * y
        x = (y - (1 - beta1) * z) / beta1
        z = state["z"] = z - lr * u
        return (1 - beta1) * z + beta1 * (x + weight / total * (z - x))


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


class AdEMAMix(_Reference):
    DEFAULTS = {  # noqa: RUF012
        "lr": 1e-3,
        "betas": (0.9, 0.999, 0.9999),
        "alpha": 5.0,
        "beta3_warmup": None,
        "alpha_warmup": None,
        "eps": 1e-8,
        "weight_decay": 0.0,
    }

    def update(self, theta, g, state, group):
        (beta1, beta2, beta3), alpha = group["betas"], group["alpha"]
        t = state["step"] = state.get("step", 0.0) + 1
        if t < (length := group["beta3_warmup"] or 0):
            start, end = (np.log(0.5) / np.log(beta) for beta in (beta1, beta3))  # Half-lives.
            beta3 = 0.5 ** (1 / (start + (end - start) * t / length))
        alpha *= min(1, t / (group["alpha_warmup"] or 1))
        m1 = state["exp_avg"] = beta1 * state.get("exp_avg", 0.0) + (1 - beta1) * g
        m2 = state["exp_avg_slow"] = beta3 * state.get("exp_avg_slow", 0.0) + (1 - beta3) * g
        v = state["exp_avg_sq"] = beta2 * state.get("exp_avg_sq", 0.0) + (1 - beta2) * g**2
        u = (m1 / (1 - beta1**t) + alpha * m2) / (np.sqrt(v / (1 - beta2**t)) + group["eps"])
        return theta - float(group["lr"]) * (u + group["weight_decay"] * theta)


class Prodigy(_Reference):
    """The paper's Adam version. Unlike prodigyopt, it lets the groups have different rates."""

    DEFAULTS = {  # noqa: RUF012
        "lr": 1.0,
        "betas": (0.9, 0.999),
        "beta3": None,
        "eps": 1e-8,
        "weight_decay": 0.0,
        "use_bias_correction": False,
        "d0": 1e-6,
        "d_coef": 1.0,
    }

    @torch.no_grad()
    def step(self):
        first = self.param_groups[0]
        (beta1, beta2), d0 = first["betas"], first["d0"]
        beta3, k, d = first["beta3"] or beta2**0.5, first.get("k", 0) + 1, first.get("d", d0)
        scale = (1 - beta2**k) ** 0.5 / (1 - beta1**k) if first["use_bias_correction"] else 1
        r, size, found = beta3 * first.get("d_numerator", 0.0), 0.0, []
        for group in self.param_groups:
            for param in (param for param in group["params"] if param.grad is not None):
                x, g = param.double(), param.grad.double() * (-1 if group["maximize"] else 1)
                state = {key: value.double() for key, value in self.state[param].items()}
                rate, x0 = d * scale * float(group["lr"]), state.setdefault("p0", x.flatten())
                state["s"] = beta3 * state.get("s", 0) + d / d0 * rate * g.flatten()
                state["exp_avg"] = beta1 * state.get("exp_avg", 0) + (1 - beta1) * d * g
                state["exp_avg_sq"] = (
                    beta2 * state.get("exp_avg_sq", 0) + (1 - beta2) * (d * g) ** 2
                )
                state["step"] = state.get("step", torch.tensor(0.0)) + 1
                r += d / d0 * rate * float(g.flatten() @ (x0 - x.flatten()))
                size += float(state["s"].abs().sum())
                self.state[param] = {
                    n: x.to(state_dtype(n, param), copy=True) for n, x in state.items()
                }
                found.append((param, state, rate, group))
        d = max(d, first["d_coef"] * r / size) if size else d
        for param, state, rate, group in found:
            direction = state["exp_avg"] / (state["exp_avg_sq"].sqrt() + d * group["eps"])
            param.copy_(
                param.double() - rate * (direction + group["weight_decay"] * param.double())
            )
        for group in self.param_groups:
            group.update({"k": k, "d": d, "d_numerator": r} if size else {})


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

    def direction(self, w, g, state, group):
        def narrow(x):
            return torch.tensor(x).bfloat16().double().numpy()

        mu = group["momentum"]
        m = state["momentum_buffer"] = mu * state.get("momentum_buffer", 0.0) + (1 - mu) * g
        x, tall = narrow(mu * m + (1 - mu) * g if group["nesterov"] else m), w.shape[0] > w.shape[1]
        x = narrow((x.T if tall else x) / narrow(max(np.linalg.norm(x), 1e-7)))
        for _ in range(group["ns_steps"]):
            a = narrow(x @ x.T)
            x = narrow(3.4445 * x + narrow(-4.775 * a + 2.0315 * a @ a) @ x)
        return x.T if tall else x

    def update(self, w, g, state, group):
        x, lr = self.direction(w, g, state, group), float(group["lr"])
        if group["adjust_lr_fn"] == "match_rms_adamw":
            scale = 0.2 * max(w.shape) ** 0.5
        else:
            scale = max(1, w.shape[0] / w.shape[1]) ** 0.5
        return w * (1 - lr * group["weight_decay"]) - lr * scale * x


class NorMuon(Muon):
    """Algorithm 1 of Li et al., 2025."""

    DEFAULTS = Muon.DEFAULTS | {"beta2": 0.95}

    def update(self, w, g, state, group):
        x, lr, beta = self.direction(w, g, state, group), float(group["lr"]), group["beta2"]
        v = beta * state.get("second_momentum_buffer", 0.0) + (1 - beta) * (x**2).mean(1)[:, None]
        state["second_momentum_buffer"], x = v, x / (np.sqrt(v) + 1e-7)
        scale = 0.2 * x.size**0.5 / max(np.linalg.norm(x), 1e-7)
        return w * (1 - lr * group["weight_decay"]) - lr * scale * x
