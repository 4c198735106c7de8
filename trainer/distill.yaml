# On-policy distillation. Pass a teacher with the student's tokenizer: --teacher.model runs/large/best
env: tools
model: HuggingFaceTB/SmolLM2-135M-Instruct
warm_start:
  steps: 8  # the student can't call tools without
group: 2  # the teacher scores every token, so a rollout needs no others to be compared with
teacher:
  reward_weight: 0.0  # above 0, the reward's advantage is added
