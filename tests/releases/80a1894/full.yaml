model: {name: base}
data: {train: train.jsonl, eval: test.jsonl, max_prompt_tokens: 256}
rewards: [cer, {use: exact_match, weight: 0.5}]
rollout: {group_size: 4, max_new_tokens: 24}
learner: {lr: 1.0e-3}
train: {steps: 2, prompts_per_step: 3, keep_checkpoints: 1}
output: full
