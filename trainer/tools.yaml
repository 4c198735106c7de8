# SmolLM2 learns the built-in tools from their demonstrations, parallel and chained calls too. RL adds little to that.
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: tools
data: extended  # the tasks of `train`, and others with parallel or chained calls
steps: 4
batch: 24
group: 8
warm_start: {steps: 64, batch: 8, lr: 2.0e-3, final_lr_ratio: 0.1}
rollout: {turns: 3, temperature: 0.8, max_new_tokens: 128}
reward:
  terms: [format, repetition, unfinished, calls, match, arguments, answer, length, thinking]
  clip: 3.0
loss: {advantage: group}
optim: {lr: 1.5e-4, final_lr_ratio: 0.2, minibatch: 6}
