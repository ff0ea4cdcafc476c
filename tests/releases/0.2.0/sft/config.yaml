# The resolved config of this run. Foveate rewrites it at each start.
model:
  name: /tmp/foveate-release/base
  revision: null
  dtype: auto
  freeze:
  - vision
  processor: {}
  template_args: {}
  family: null
  trust_remote_code: false
  lora: null
data:
  train:
  - path: /tmp/foveate-release/train.jsonl
    revision: null
    name: null
    config: null
    split: null
    streaming: false
    weight: 1.0
    limit: null
    encoding: null
    columns: null
    system_prompt: null
    prompt_template: null
  eval:
  - path: /tmp/foveate-release/test.jsonl
    revision: null
    name: null
    config: null
    split: null
    streaming: false
    weight: 1.0
    limit: null
    encoding: null
    columns: null
    system_prompt: null
    prompt_template: null
  encoding: null
  columns:
    prompt: null
    images: null
    videos: null
    answer: null
    reply: answer
    system: null
  system_prompt: null
  prompt_template: null
  shuffle: true
  max_prompt_tokens: 256
  max_reply_tokens: 4096
  max_images: 16
  video:
    fps: 2.0
    max_frames: 32
    max_pixels: 602112
    total_pixels: null
    max_clips: 4
    max_mb: 1024.0
    max_duration_s: 7200.0
    timeout_s: 60.0
  max_skipped_share: 0.2
  max_row_mb: 64.0
  max_image_mb: 32.0
  max_image_pixels: 64000000
  url_timeout_s: 20.0
  preparers: auto
  cache_mb: 1024.0
rewards: []
environment: null
rollout:
  engine: auto
  replicas: auto
  group_size: 8
  max_new_tokens: 256
  reply_prefix: ''
  temperature: 1.0
  top_k: null
  top_p: 1.0
  stop: []
  ignore_eos: false
  tensor_parallel: auto
  gpu_memory: null
  engine_args: {}
  max_batch_tokens: 65536
  servers: []
  api_key: null
  retries: 5
learner:
  backend: fsdp
  zero_stage: 3
  replicas: auto
  shard_size: null
  context_parallel: 1
  offload: none
  lr: 0.001
  part_lr: {}
  schedule: constant
  warmup_steps: 0
  betas:
  - 0.9
  - 0.999
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_tokens_per_pass: auto
  gradient_checkpointing: auto
  compile: false
algorithm:
  name: sft
  teacher: null
  teacher_weight: 1.0
  teacher_kl: reverse
  kl: 0.0
  kl_estimator: null
  entropy: 0.0
  clip_low: null
  clip_high: null
  dual_clip: null
  aggregation: null
  epochs: 1
  minibatches: 1
  importance_cap: null
  mask_token_ratio: null
  mask_episode_ratio: null
  routing_replay: false
  dynamic_sampling: null
  max_sampling_rounds: 8
  overlong_tokens: null
  length_limit: null
  turn_discount: null
  mask_truncated: false
  advantage: null
  loss: null
train:
  steps: 2
  epochs: null
  prompts_per_step: 3
  sample_by_difficulty: null
  max_staleness: 0
  seed: 0
  eval_every: null
  eval_samples: 1
  eval_temperature: null
  checkpoint_every: 50
  keep_checkpoints: 1
  checkpoint_folder: null
  checkpoint_in_background: auto
parity:
  warn: null
  stop: null
  patience: 3
cluster:
  device: auto
  colocate: auto
  always_offload: false
  autoscale_to: null
  timeout_s: 1800.0
  heartbeat_s: 120.0
  max_restarts: 10
trackers: []
tracking:
  rollouts_mb: 1024.0
  table_mb: 4.0
  report_every_s: 120.0
  wandb: {}
  mlflow:
    tracking_uri: null
    experiment_name: null
    run_name: null
    tags: {}
output: /tmp/foveate-release/sft
