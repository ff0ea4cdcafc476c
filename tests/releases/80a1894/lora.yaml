model: {name: base, freeze: [vision], lora: {rank: 2}, family: "mine.py:Mine"}
data: {train: train.jsonl, eval: test.jsonl, max_prompt_tokens: 256}
rewards: ["mine.py:letters", {use: "mine.py:Pictured", args: {scale: 0.5}}]
rollout: {group_size: 4, max_new_tokens: 12}
learner: {lr: 1.0e-3, max_tokens_per_pass: 128, gradient_checkpointing: true}
algorithm: {advantage: "mine.py:centred", loss: "mine.py:weighted", kl: 0.01}
train: {steps: 2, prompts_per_step: 3, keep_checkpoints: 1}
output: lora
