"""`--help`. Each choice is described by the first comment in its YAML file."""

from amp_zoo.cli.compose import GROUPS, group_options
from amp_zoo.cli.configs import CONFIG_DIR

_USAGE = """\
amp_zoo: real trainers on one mixed-precision engine. On a CPU, AMP is emulated.

Usage: python -m amp_zoo [-m] [--cfg job] [--config-dir DIR] key=value ...
"""

_KEYS_AND_EXAMPLES = """\
Common keys (--cfg job prints them all, with the values that a command would use):
  mode=train|evaluate|predict|diagnose|export   seed=0   device=auto   output_dir=   resume=
  checkpoint=   input=   data.root=   precision.keep_fp32=[module,glob]   trainer.steps=
  trainer.batch_size=   trainer.compile=true   trainer.skip_broken_files=true

Examples:
  python -m amp_zoo task=optic_flow precision=amp
  python -m amp_zoo data=video data.root=clip.mp4 output_dir=outputs/clip
  python -m amp_zoo mode=predict checkpoint=outputs/clip input=clip.mp4
  python -m amp_zoo resume=outputs/clip trainer.steps=5000
  python -m amp_zoo task=perceptual data=images data.root=photos data.noise=0.1
  python -m amp_zoo task=mask_rcnn data=coco data.root=images data.annotations=labels.json
  python -m amp_zoo experiment=motionnet precision=amp_naive mode=diagnose
  python -m amp_zoo experiment=motionnet precision=amp_naive precision.repair=true
  python -m amp_zoo -m task=optic_flow precision=fp32,amp,amp_bf16 seed=0,1,2
  python -m amp_zoo.compare outputs/sweep --out outputs/report --check"""


def help_text() -> str:
    sections = [
        f"{group}=\n" + "".join(f"  {x:<19}{_describe(group, x)}\n" for x in group_options(group))
        for group in GROUPS
    ]
    return "\n".join([_USAGE, *sections, _KEYS_AND_EXAMPLES])


def _describe(group: str, option: str) -> str:
    file = CONFIG_DIR / group / f"{option}.yaml"
    lines = file.read_text(encoding="utf-8").splitlines()
    return next(line[2:] for line in lines if line.startswith("# ") and "@package" not in line)
