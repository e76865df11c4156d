"""`--help`. Each choice is described by the first comment in its YAML file."""

from amp_zoo.cli.configs import ConfigFiles
from amp_zoo.cli.plugins import GROUPS
from amp_zoo.cli.yaml_files import read_yaml

_USAGE = """\
amp_zoo: five reference trainers in fp32 and mixed precision. On a CPU, AMP is emulated.

Usage:
  python -m amp_zoo [-m] key=value ...           train, sweep, evaluate, predict or export
  python -m amp_zoo.compare FOLDER               judge finished runs against fp32
  python -m amp_zoo.check train.py               find the AMP faults in your own script
  python -m amp_zoo.check --port fp16 train.py   add AMP to your fp32 script, and compare the two

+key=value adds a key, and ~key removes one. --hydra-help lists the flags, such as --config-dir.
"""

_KEYS_AND_EXAMPLES = """\
Common keys (--cfg job prints them all, with the values that a command would use):
  mode=train|evaluate|predict|diagnose|export   seed=0   device=auto   output_dir=   resume=
  checkpoint=   input=   data.root=   precision.keep_fp32=[module,glob]   trainer.steps=
  trainer.batch_size=   trainer.compile=true   trainer.skip_broken_files=true
  export.format=state_dict|onnx|pt2   export.precision=fp32|amp

Examples:
  python -m amp_zoo task=optic_flow precision=amp
  python -m amp_zoo task=optic_flow mode=predict input=clip.mp4
  python -m amp_zoo task=keypoint_rcnn data=deeplabcut data.root=project output_dir=outputs/pose
  python -m amp_zoo resume=outputs/pose trainer.steps=5000
  python -m amp_zoo mode=predict checkpoint=outputs/pose input=clip.mp4
  python -m amp_zoo mode=export checkpoint=outputs/pose export.format=onnx
  python -m amp_zoo task=perceptual data=images data.root=photos data.noise=0.1
  python -m amp_zoo task=mask_rcnn data=coco data.root=images data.annotations=labels.json
  python -m amp_zoo experiment=motionnet precision=amp_naive mode=diagnose
  python -m amp_zoo -m task=optic_flow precision=fp32,amp,amp_bf16 seed=0,1,2"""


def help_text() -> str:
    files, sections = ConfigFiles(), []
    for group in GROUPS:
        options = files.options(group)
        lines = [f"  {x:<18} {_describe(files, f'{group}/{x}')}".rstrip() for x in options]
        sections.append("\n".join([f"{group}=", *lines, ""]))
    return "\n".join([_USAGE, *sections, _KEYS_AND_EXAMPLES])


def _describe(files: ConfigFiles, config_path: str) -> str:
    paths = files.find(config_path)  # none for a choice that is no YAML file
    lines = read_yaml(paths[0]).text.splitlines() if paths else []
    comments = [line[2:] for line in lines if line.startswith("# ") and "@package" not in line]
    return comments[0] if comments else ""
