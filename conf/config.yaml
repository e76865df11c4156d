defaults:
  - _self_
  - precision: amp
  - logger: tensorboard
  - data: null  # the task chooses its default
  - task: optic_flow
  - experiment: null
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

mode: train       # train, evaluate, predict, diagnose or export
seed: 0
device: auto      # CUDA if there is one, else the CPU; or a name, like cuda:1
output_dir: null  # the run folder, or a sweep's root; by default a new one under outputs/
resume: null      # a run folder to go on with, in place
checkpoint: null  # a run folder or file to evaluate, predict with, diagnose, export or start a new run from
input: null       # a video, image or folder to predict on
trust_code: false # let the config stored in a run or checkpoint name code to import

precision:
  backend: auto           # auto (emulated on a CPU, else native), native or emulated
  keep_fp32: []           # module names or globs to keep in fp32, besides the task's own
  repair: false           # diagnose the first batch and any stall, and extend the fp32 set
  small_map_kernels: true # on a CPU, run small convolutions and RoIAlign's gradient as matmuls; off if backend=native
  initial_scale: 65536.0  # the loss scale that fp16 starts from
  growth_interval: 2000   # applied steps in a row before the scale doubles

trainer:
  steps: 1000            # attempts to update, skipped ones included, over all stages
  epochs: null           # passes over the training data; if set, it replaces steps
  batch_size: 8          # samples in a micro-batch, on each rank
  accumulate: 1          # micro-batches in a step
  clip_norm: null        # the largest gradient norm, for each optimiser
  patience: null         # end the run after this many evaluations in a row without a better score
  ema: null              # the decay of a moving average of the weights, which is scored and exported; like 0.999
  freeze: []             # names or globs of modules whose weights and BatchNorm statistics stay as they are
  activation_checkpointing: []  # names or globs of modules to recompute in backward, which saves memory
  workers: 0             # processes that load data; null is the spare cores for a GPU, else 0; they change no result
  checkpoint_every: 100  # steps; 0 saves only at the end
  eval_every: 250        # steps; 0 evaluates only at the start and after each stage; null is about ten times a run
  log_every: 10          # steps between points in TensorBoard, metrics.jsonl and the logger
  shadow_every: 0        # steps between repeats of a batch in fp32, to measure AMP's error; 0 is never
  deterministic: false   # on a GPU, use deterministic kernels and name the ops that have none
  compile: false         # torch.compile networks and losses; a warning says so where that cannot be done
  cuda_graphs: false     # compile, and replay the kernels as CUDA graphs; for tasks of static shapes
  skip_broken_files: false  # leave out and count the files that cannot be read, and go on

logger:
  project: amp_zoo  # the project in Weights & Biases, or the experiment in MLflow

predict:
  per_frame: null   # also write each video frame's own files; null is true for flow alone
  frame_rate: null  # frames a second, in place of a video's own times; it makes a folder of images a clip

export:
  format: state_dict  # what mode=export writes: state_dict, onnx or pt2
  size: null          # onnx and pt2: the one [height, width] that it takes; null is any
  precision: fp32     # onnx: fp32, or amp for fp16 with the task's fp32 set kept

hydra:  # amp_zoo writes the config and the log itself
  output_subdir: null
  job:
    name: amp_zoo
  run:
    dir: ""     # the run folder, like output_dir
  sweep:
    dir: ""     # a sweep's root, like output_dir
    subdir: ""  # each job's folder in it; by default named after its task, precision and swept keys
