"""`muon_with_adamw`."""

import copy

import pytest
import torch
from torch import nn

import xla_optim

from support import cases
from support.training import params_of, train


def split_of(optimizer):
    """The names that Muon has, each with its `as_matrices`."""
    groups = [group for group in optimizer.param_groups if "ns_steps" in group]
    return {name: x.get("as_matrices") for x in groups for name in x["param_names"]}


def plain():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Embedding(9, 4), nn.Linear(4, 6), nn.LayerNorm(6), nn.Conv1d(6, 4, 3), nn.Linear(4, 9)
    )


def llama():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=32, num_hidden_layers=2, **sizes)
    )


def test_it_steps_as_muon_and_adamw_do():
    model, options = plain(), {"lr": 0.01, "weight_decay": 0.01}
    twin = dict(copy.deepcopy(model).named_parameters())
    ours = xla_optim.muon_with_adamw(model, 0.01, overrides={"3.*": " AdamW"})
    names = {param: name for name, param in model.named_parameters()}
    hidden, *others = (twin[names[x]] for x in params_of(ours))
    assert hidden is twin["1.weight"]
    references = [
        cases.Case("Muon", options).reference([hidden], adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, **options),
    ]
    for _ in range(3):
        for name, param in model.named_parameters():
            param.grad = twin[name].grad = torch.randn_like(param)
        for optimizer in (ours, *references):
            optimizer.step()
    torch.testing.assert_close(dict(model.named_parameters()), twin, rtol=1e-4, atol=2e-4)


def test_plain_modules(device):
    ours = train(xla_optim.muon_with_adamw(plain().to(device), kind=xla_optim.NorMuon), 1)
    assert split_of(ours) == {"1.weight": None, "3.weight": "flatten"}
    assert len(params_of(ours)) == 9
    muon, adamw = repr(ours).split("AdamW", 1)
    assert "1.weight" in muon and "4.weight" in adamw and "4.weight" not in muon


def test_transformers():
    hidden = split_of(xla_optim.muon_with_adamw(llama()))
    assert len(hidden) == 14 and all(name.endswith("_proj.weight") for name in hidden)
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=32, n_embd=8, n_layer=1, n_head=2)
    hidden = split_of(xla_optim.muon_with_adamw(transformers.GPT2LMHeadModel(config)))
    assert [name.split(".")[-2] for name in hidden] == ["c_attn", "c_proj", "c_fc", "c_proj"]


def test_peft():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=["lm_head"])
    ours = xla_optim.muon_with_adamw(peft.get_peft_model(llama(), config))
    assert len(split_of(ours)) == 4 and all("lora_" in name for name in split_of(ours))
    assert len(params_of(ours)) == 5


def test_timm():
    timm = pytest.importorskip("timm")
    hidden = split_of(xla_optim.muon_with_adamw(timm.create_model("test_vit")))
    assert len(hidden) == 24 and all(name.startswith("blocks.") for name in hidden)
    hidden = split_of(xla_optim.muon_with_adamw(timm.create_model("test_resnet")))
    assert set(hidden.values()) == {"flatten"} and "fc.weight" not in hidden


def test_heads_and_routers_under_other_names():
    def block(inputs, outputs):
        return nn.Sequential(nn.Linear(inputs, outputs), nn.Tanh())

    for model, hidden in [
        (nn.Sequential(block(4, 4), block(4, 4), block(4, 3)), ["0.0.weight", "1.0.weight"]),
        (nn.ModuleDict({"out": nn.Linear(4, 3), "body": block(4, 4)}), ["body.0.weight"]),
        (nn.ModuleDict({"body": block(4, 4), "heads": block(4, 3)}), ["body.0.weight"]),
        (
            nn.ModuleDict({"router": block(4, 3), "a": block(4, 4), "b": block(4, 2)}),
            ["a.0.weight"],
        ),
    ]:
        assert list(split_of(xla_optim.muon_with_adamw(model))) == hidden
    with_own_head = nn.ModuleDict({"body": llama().model, "last": nn.Linear(16, 3)})
    assert len(split_of(xla_optim.muon_with_adamw(with_own_head))) == 14
    assert len(split_of(xla_optim.muon_with_adamw(with_own_head.body))) == 14


def test_overrides():
    ours = xla_optim.muon_with_adamw(plain(), overrides={"*": "adamw", "4.*": "muon"})
    assert split_of(ours) == {"4.weight": None}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"haed.*": "muon"}, "matches 'haed"),
        ({"1.*": "adam"}, "must be"),
        ({"2.*": "muon"}, "no matrix"),
        ({"*": "adamw"}, "no hidden matrix"),
    ],
)
def test_bad_overrides_are_refused(overrides, message):
    with pytest.raises(ValueError, match=message):
        xla_optim.muon_with_adamw(plain(), overrides=overrides)
