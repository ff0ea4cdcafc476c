# Trains SmolVLM-256M to count circles. Hardware: two CPU cores and 12 GB of memory.
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  freeze: [vision, projector]
  processor: {do_image_splitting: false}
data:
  train: {path: builtin:count, limit: 30}  # three epochs; the frozen tower encodes each scene once
  eval: builtin:count  # its test split: 48 scenes that are not in the training set
  shuffle: false  # the scenes cycle through 2 to 7 circles, so each step holds every count
  max_prompt_tokens: 256
rewards:
  - use: number_match  # 1 or 0, so the held-out reward is the accuracy
rollout:
  group_size: 16
  max_new_tokens: 3
  temperature: 2.0  # high, so that the model keeps trying other counts
  top_k: 8  # but no unlikely tokens
algorithm: {minibatches: 2}  # two updates in each step
learner: {lr: 2.0e-5, warmup_steps: 3, schedule: linear}
train: {steps: 15, prompts_per_step: 6}  # add eval_every: 5 for a held-out curve
output: runs/quickstart
