"""Host time of scripts that were written for GPUs, under `run --capture`.

They use torch's gradient checkpointing and bitsandbytes' 8-bit AdamW, so plain torch_xla cannot run
them. The baseline is the nearest script that it can: no checkpointing, and torch's AdamW.
"""

import argparse
from pathlib import Path

from trainer import CONTENDERS, WARM_UP_TURNS, compare

JOB = Path(__file__).with_name("gpu_script_job.py")
SCRIPTS = ("sft", "diffusion")

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scripts", nargs="+", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--layers", type=int, default=12, help="of each transformer")
    parser.add_argument("--turns", type=int, default=3, help="timed turns of each job")
    args = parser.parse_args()
    script = [str(JOB), *args.scripts, f"--layers={args.layers}", "--steps=4"]
    script.append(f"--turns={WARM_UP_TURNS + args.turns}")
    captured = CONTENDERS["xla-optim run --capture"]
    commands = {
        "the nearest script": [*script, "--nearest"],
        "the nearest script, captured": [*captured, *script, "--nearest"],
        "the GPU script, captured": [*captured, *script],
    }
    compare(commands, args.scripts, args.turns)
