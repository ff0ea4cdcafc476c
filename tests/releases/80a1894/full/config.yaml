# The resolved config of this run. Foveate rewrites it at each start.
model:
  name: /tmp/foveate-release/base
  dtype: auto
  freeze: []
  processor: {}
  template_args: {}
  family: null
  trust_remote_code: false
  lora: null
data:
  train:
  - path: /tmp/foveate-release/train.jsonl
    name: null
    config: null
    split: null
    streaming: false
    weight: 1.0
    limit: null
    columns: null
    system_prompt: null
    prompt_template: null
  eval:
  - path: /tmp/foveate-release/test.jsonl
    name: null
    config: null
    split: null
    streaming: false
    weight: 1.0
    limit: null
    columns: null
    system_prompt: null
    prompt_template: null
  columns:
    prompt: null
    images: null
    answer: null
  system_prompt: null
  prompt_template: null
  shuffle: true
  max_prompt_tokens: 256
  max_images: 16
  max_skipped_share: 0.2
  max_row_mb: 64.0
  max_image_mb: 32.0
  max_image_pixels: 64000000
  url_timeout_s: 20.0
  preparers: 1
  cache_mb: 1024.0
rewards:
- use: cer
  name: null
  style: foveate
  weight: 1.0
  args: {}
  sources: []
  replicas: 1
  cpus: null
  gpus: 0.0
  timeout_s: 300.0
  max_failed_share: 0.25
- use: exact_match
  name: null
  style: foveate
  weight: 0.5
  args: {}
  sources: []
  replicas: 1
  cpus: null
  gpus: 0.0
  timeout_s: 300.0
  max_failed_share: 0.25
environment: null
rollout:
  engine: auto
  replicas: auto
  group_size: 4
  max_new_tokens: 24
  temperature: 1.0
  top_k: null
  top_p: 1.0
  ignore_eos: false
  tensor_parallel: 1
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
  offload: none
  lr: 0.001
  part_lr: {}
  schedule: constant
  warmup_steps: 0
  weight_decay: 0.0
  max_grad_norm: 1.0
  max_tokens_per_pass: 8192
  gradient_checkpointing: false
algorithm:
  name: grpo
  kl: 0.0
  clip_low: null
  clip_high: null
  aggregation: null
  epochs: 1
  minibatches: 1
  importance_cap: null
  dynamic_sampling: null
  max_sampling_rounds: 8
  overlong_tokens: null
  mask_truncated: false
  advantage: null
  loss: null
train:
  steps: 2
  prompts_per_step: 3
  max_staleness: 0
  seed: 0
  eval_every: null
  checkpoint_every: 50
  keep_checkpoints: 1
  checkpoint_folder: null
parity:
  warn: null
  stop: null
  patience: 3
cluster:
  device: auto
  colocate: auto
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
output: /tmp/foveate-release/full
