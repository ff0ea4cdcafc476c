model: {name: base, freeze: [vision], lora: {rank: 2}}
data: {train: train.jsonl, eval: test.jsonl, max_prompt_tokens: 256}
rewards: ["mine.py:Counting"]
rollout: {group_size: 4, max_new_tokens: 12}
learner: {lr: 1.0e-3}
train: {steps: 2, prompts_per_step: 3, keep_checkpoints: 1, sample_by_difficulty: {patience: 1}}
output: stateful
