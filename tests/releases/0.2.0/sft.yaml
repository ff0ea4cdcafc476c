model: {name: base, freeze: [vision]}
data: {train: train.jsonl, eval: test.jsonl, max_prompt_tokens: 256, columns: {reply: answer}}
learner: {lr: 1.0e-3}
algorithm: {name: sft}
train: {steps: 2, prompts_per_step: 3, keep_checkpoints: 1}
output: sft
