"""Trains tiny models of many families with and without `capture`, and compares the two runs.

It takes every causal language model of transformers, and families of timm. Each is compared in its
output, gradients and buffers over three steps, and its recordings are counted in the last forward
pass. A model that crashes its process fails alone.
"""

import argparse
import copy
import gc
import multiprocessing
import os
import queue
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

os.environ.setdefault("PJRT_DEVICE", "CPU")
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")
os.environ.setdefault("XLA_COMPILATION_CACHE_SIZE", "16")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

import timm
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import xla_optim

from support.isolation import Crashed, Isolated

TOKENS, ROWS, LENGTH, MOST_WEIGHTS = 64, 2, 8, 30_000_000
# Each size, under the names that the configurations give it.
SIZES = {
    2: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks
        num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads
        linear_num_value_heads num_decoder_layers num_encoder_layers index_n_heads""",
    32: """hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim
        intermediate_size n_inner ffn_dim d_inner dff decoder_ffn_dim encoder_ffn_dim dim_ff
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size
        ffn_hidden_size expert_ffn_hidden_size intermediate_size_mlp lru_width embedding_dim
        attention_hidden_size input_embedding_size output_embedding_size""",
    16: """head_dim d_head dim_head kv_channels v_head_dim kv_lora_rank q_lora_rank qk_head_dim
        linear_key_head_dim linear_value_head_dim global_head_dim index_head_dim""",
    8: """qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size ssm_state_size
        mamba_chunk_size chunk_size hidden_size_per_layer_input mamba_n_heads mamba_num_heads""",
    4: """sliding_window sliding_window_size attention_chunk_size num_experts num_local_experts
        n_routed_experts moe_num_experts""",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    0: "num_kv_shared_layers",
    TOKENS: "vocab_size vocab_size_per_layer_input",
}
SIZE_OF = {name: size for size, names in SIZES.items() for name in names.split()}
FILLED_IN = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts")
# Tried in turn, until plain torch_xla runs the model. It lacks an op of the default for experts.
VARIANTS = ({}, {"experts_implementation": "batched_mm"}, {"use_cache": False})
PICTURE = 64
TIMM_FAMILIES = {
    "test_resnet": {},
    "test_efficientnet": {},
    "test_convnext": {},
    "test_byobnet": {},
    "test_nfnet": {},
    "test_mambaout": {},
    "test_vit": {"img_size": PICTURE, "depth": 2},
    "deit_tiny_distilled_patch16_224": {"img_size": PICTURE, "depth": 2},
    "beit_base_patch16_224": {"img_size": PICTURE, "depth": 2},
    "eva02_tiny_patch14_224": {"img_size": PICTURE, "depth": 2, "patch_size": 16},
    "cait_xxs24_224": {"img_size": PICTURE, "depth": 2},
    "xcit_nano_12_p16_224": {"depth": 2},
    "mixer_s32_224": {"img_size": PICTURE},
    "swin_tiny_patch4_window7_224": {"img_size": PICTURE, "depths": (2, 1), "window_size": 4},
    "pit_ti_224": {"img_size": PICTURE, "depth": (1, 1, 1)},
    "pvt_v2_b0": {"depths": (1, 1, 1, 1)},
    "poolformer_s12": {},
    "edgenext_xx_small": {"depths": (1, 2, 2, 2)},
    "starnet_s050": {},
    "inception_next_atto": {"depths": (1, 1, 1, 1)},
    "densenet121": {"block_config": (2, 2)},
    "regnetx_002": {},
    "mobilenetv3_small_050": {},
    "resnest14d": {},
}


class Outcome(NamedTuple):
    verdict: str  # "equal", "different", "crashed", "failed" or "not run".
    recordings: int = 0
    products: int = 0  # Matrix products that are still traced on every call.
    remark: str = ""

    def is_fast(self):
        return 0 < self.recordings <= 2 and not self.products


def shrunk(config):
    """The options that make a configuration tiny, with those of the configurations inside it."""
    options = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            options[name] = shrunk(value) | {"model_type": value.model_type}
        elif name in SIZE_OF and (type(value) is int or (value is None and name in FILLED_IN)):
            options[name] = SIZE_OF[name]
        elif name.endswith("token_id") and type(value) is int:
            options[name] = min(value, TOKENS - 1)
        elif name.endswith(("layer_types", "layers_block_type")) and isinstance(value, list):
            options[name] = [value[0], next((x for x in value if x != value[0]), value[0])]
        elif name == "attention_types":
            options[name] = [[["global", "local"], 1]]
    if hasattr(config, "qk_rope_head_dim") and "head_dim" in options:
        options["head_dim"] = SIZE_OF["qk_rope_head_dim"]
    if hasattr(config, "languages"):
        options["default_language"] = config.languages[0]
    return options | ({"is_decoder": True} if hasattr(config, "is_decoder") else {})


def language_model(name, **options):
    kind = transformers.CONFIG_MAPPING[name]
    config = kind(**shrunk(kind()) | options)
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it keeps {weights} weights")

    def step(model):
        tokens = torch.randint(3, TOKENS - 1, (ROWS, LENGTH))
        mask = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [LENGTH - 2]])).long()
        batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}
        return model(**{key: x.to("xla") for key, x in batch.items()}).loss

    return transformers.AutoModelForCausalLM.from_config(config).float(), step


def image_model(name):
    def step(model):
        return model(torch.randn(ROWS, 3, PICTURE, PICTURE).to("xla")).square().mean()

    return timm.create_model(name, num_classes=4, drop_rate=0.1, **TIMM_FAMILIES[name]), step


def train(model, step):
    """The results of three steps, and the recordings and products of the last forward pass."""
    import torch_xla
    from torch_xla.debug import metrics

    torch_xla.sync()
    torch.manual_seed(0)
    torch_xla.manual_seed(0)
    results = []
    for _ in range(3):
        model.zero_grad()
        metrics.clear_counters()
        loss = step(model)
        counts = {name: metrics.counter_value(name) for name in metrics.counter_names()}
        loss.backward()
        torch_xla.sync()
        tensors = [loss, *model.buffers(), *(param.grad for param in model.parameters())]
        results.append([x if x is None else x.detach().cpu() for x in tensors])
    products = ("xla::mm", "xla::bmm", "xla::addmm", "xla::einsum", "xla::convolution_overrideable")
    return results, counts.get("CapturedNode", 0), sum(counts.get(x, 0) for x in products)


def uncaptured(name):
    build, options = image_model if name in TIMM_FAMILIES else language_model, {}
    for variant in VARIANTS:
        try:
            model, step = build(name, **(options := options | variant))
            return model, step, train(copy.deepcopy(model).to("xla").train(), step)[0]
        except Exception:
            if variant is VARIANTS[-1] or build is image_model:
                raise


def compare(name, reached_capture):
    transformers.logging.set_verbosity_error()
    torch.compiler.reset()
    gc.collect()
    gc.freeze()  # Each recording collects garbage, and these libraries have a million objects.
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            model, step, expected = uncaptured(name)
        except Exception as error:
            return Outcome("not run", remark=repr(error))
        reached_capture.set()
        try:
            actual, *counts = train(xla_optim.capture(model.to("xla").train()), step)
        except Exception as error:
            return Outcome("failed", remark=repr(error))
    ours = [str(x.message) for x in caught if str(x.message).startswith("xla_optim.capture")]
    try:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6, equal_nan=True)
    except AssertionError as error:
        return Outcome("different", *counts, " ".join(str(error).split()))
    return Outcome("equal", *counts, "".join(x.rpartition("-packages/")[2] for x in ours[:1]))


def work_through(names, outcomes, reached_capture):
    process = Isolated()
    for name in iter(names.get, None):
        reached_capture.clear()
        try:
            outcome = process.call(compare, name, reached_capture)
        except Crashed:
            verdict = "crashed" if reached_capture.is_set() else "not run"
            outcome = Outcome(verdict, remark="the process died")
        outcomes[name] = outcome
        print("|", name, *(f"| {x}"[:200] for x in outcome), "|", flush=True)
    process.close()


def main():
    everything = [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *TIMM_FAMILIES]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="model types of transformers, or models of timm")
    parser.add_argument("--processes", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.names) - set(everything):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    names, outcomes = queue.SimpleQueue(), {}
    for name in [*(args.names or everything), *[None] * args.processes]:
        names.put(name)
    print("| model | verdict | recordings | products still traced | first warning, or error |")
    with multiprocessing.Manager() as manager, ThreadPoolExecutor(args.processes) as threads:
        events = [manager.Event() for _ in range(args.processes)]
        list(threads.map(lambda event: work_through(names, outcomes, event), events))
    for library, is_timm in (("transformers", False), ("timm", True)):
        ours = [x for name, x in outcomes.items() if (name in TIMM_FAMILIES) == is_timm]
        ran = [x for x in ours if x.verdict != "not run"]
        equal, fast = sum(x.verdict == "equal" for x in ran), sum(map(Outcome.is_fast, ran))
        print(
            f"{library}: {len(ran)} of {len(ours)} run at this size on plain torch_xla. "
            f"{equal} are equal, and {fast} take at most two recordings that hold every product."
        )
    sys.exit(any(x.verdict not in ("equal", "not run") for x in outcomes.values()))


if __name__ == "__main__":
    main()
