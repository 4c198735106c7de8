"""The sections of the settings. Each component is given only the section that it needs.

The string below a field is its help text, in `agentrl train --help` and in docs/reference/settings.md.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from agentrl.errors import InputError

CHECKERS = ("auto", "math", "choice", "text", "exact")
LOSSES = ("cispo", "grpo", "gspo", "ppo", "sft", "dpo")
ADVANTAGES = ("group", "gae", "best")
AUTO = "auto"
GROUP_GROWTH = 4  # in each round. Every round waits for its slowest episode, so there are few.
DEFAULT_WARM_STEPS = 8
AGENT_TERM = "agent"  # the name of the reward that an agent returns
SECONDS_PER_DAY = 86400

# A field's metadata can mark it as one of these.
REPEATABLE = {"repeatable": True}  # a list whose flag adds one item each time that it is given
SWITCH = {"switch": True}  # a boolean whose flag needs no value: `--debug` means `--debug true`


@dataclass(frozen=True)
class ValueRange:
    """The range of a numeric setting. `least` and `most` are inclusive, and `above` is exclusive."""

    least: float | None = None
    above: float | None = None
    most: float = math.inf

    def check(self, name: str, value: float | str) -> None:
        """Raises InputError unless the value is finite and in range. A word, such as auto, has no range."""
        if isinstance(value, str):
            return
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{name} must be a finite number, not {value}")
        if self.least is not None and value < self.least:
            raise InputError(f"{name} must be at least {self.least}, not {value}")
        if self.above is not None and value <= self.above:
            raise InputError(f"{name} must be above {self.above}, not {value}")
        if value > self.most:
            raise InputError(f"{name} must be at most {self.most}, not {value}")


def bounded(default: Any, *, least: float | None = None, above: float | None = None, most: float = math.inf) -> Any:
    """A numeric field, whose range `check_values` checks."""
    return field(default=default, metadata={"bounds": ValueRange(least, above, most)})


@dataclass(frozen=True)
class Source:
    """One environment of a run, with its tasks."""

    env: str
    """The environment, named as for --env."""
    data: str = "train"
    """Its training tasks: a file, or the name of one of the environment's own splits."""
    eval: str = "heldout"
    """Its held-out tasks, given in the same way."""
    weight: float = bounded(1.0, above=0)
    """Its share of each batch is this weight divided by the sum of all entries' weights."""
    env_args: dict = field(default_factory=dict)
    """Its own settings, as for --env_args."""
    terms: list[str] | None = None
    """Built-in reward terms to use in place of its own. If unset, those of reward.terms."""


@dataclass(frozen=True)
class ColumnSettings:
    """The columns of your task files, where agentrl's own guess is wrong. `agentrl data FILE` shows that guess."""

    prompt: str | None = None
    """The column that holds the question, or the list of messages."""
    answer: str | None = None
    """The column that holds the right answer, or a path into one, such as extra_info.answer."""
    aliases: str | None = None
    """The column that lists the right answer's forms, of which a reply may state any one."""
    reply: str | None = None
    """The column that holds the reply for SFT to learn."""


NO_SCORE = "none"


@dataclass(frozen=True)
class LogSettings:
    """Which runs in an agent's logs are taught. `agentrl data LOGS` shows what is left out."""

    score: str | None = None
    """The name of the score that tells good runs from failed ones, or none to teach them all. If unset, every score
    counts whose name says that more is better, such as reward or user_feedback."""
    min_score: float | None = bounded(None)
    """The lowest score of a run that is taught. If neither limit is set, 0.7 of the top of its scale, which is the
    first of 1, 5, 10 and 100 that no score in the log exceeds."""
    max_score: float | None = bounded(None)
    """The highest score of a run that is taught, for a score of which less is better."""


@dataclass(frozen=True)
class AgentSettings:
    """An agent of your own, which plays the episodes in place of the environment. It calls the model through OpenAI's
    or Anthropic's API."""

    run: str | None = None
    """A function, as FILE.py:NAME or MODULE:NAME. It gets the task and an Endpoint, and returns the reward."""
    command: str | None = None
    """A program that is run for each episode. It gets the task on stdin, and the endpoint in environment variables.
    With --env workspace it runs inside the workspace, and the task's tests give the reward."""
    mounts: list[str] = field(default_factory=list, metadata=REPEATABLE)
    """Files and folders that an agent.command sees in a workspace, read-only and under their own paths. Its program,
    that one's Python environment and the files that the command names need no entry."""
    python: str | None = None
    """The Python interpreter for agent.run, if the agent has a virtual environment of its own. It needs no agentrl."""

    @property
    def is_set(self) -> bool:
        return bool(self.run or self.command)


@dataclass(frozen=True)
class RolloutSettings:
    """How episodes are sampled. An episode, or rollout, is one attempt at a task, in one or more turns."""

    turns: int = bounded(10, least=1)
    """Maximum number of model replies in an episode."""
    temperature: float = bounded(1.0, above=0)
    """Sampling temperature during training. The loss takes its log-probabilities at the same temperature."""
    max_new_tokens: int = bounded(512, least=1)
    """Maximum length of one model reply, in tokens. Raise it for a model that reasons before it answers."""
    max_tokens: int = bounded(8192, least=2)
    """Maximum length of a whole episode, in tokens: the prompt, the replies and the tool results together. A model
    with a shorter context has that as its limit."""
    skip_long: float = bounded(0.4, least=0, most=1)
    """Training leaves out tasks whose prompt exceeds rollout.max_tokens, unless they are more than this fraction."""
    observation_chars: int = bounded(2048, least=1)
    """Maximum length of a tool result, in characters. A longer one is truncated, and marked as truncated."""
    thinking: float = bounded(0.1, least=0, most=1)
    """Fraction of tasks that are sampled in thinking mode, if the chat template has a switch for it."""
    staleness: int = bounded(0, least=0)
    """Asynchronous RL: later batches are sampled while the trainer updates, with weights that are at most this many
    steps old. 0 is synchronous training."""
    concurrency: int | None = bounded(None, least=1)
    """Maximum number of environments that are open at once, over all ranks. If unset, a whole batch is."""
    timeout: float = bounded(600.0, above=0, most=SECONDS_PER_DAY)
    """Time limit, in seconds, of one call of an environment's method or of a reward function, and of an agent's
    silence. After it, the episode is dropped."""
    partial: float = bounded(0.0, least=0, most=0.9)
    """Partial rollouts: a step goes on without up to this fraction of its groups, the slowest. They join a later step,
    at most rollout.staleness steps on, which must be above 0. It can't go with curriculum.refill. 0 waits for all."""


@dataclass(frozen=True)
class CurriculumSettings:
    """Which tasks are trained on. A group whose rollouts all get the same reward has no learning signal."""

    refill: int = bounded(0, least=0)
    """Dynamic sampling, as in DAPO: groups of equal rewards are replaced by groups of new tasks, in up to this many
    extra rounds of sampling per step. 0 turns it off."""
    drop_equal: bool = False
    """Leave groups of equal rewards out of the mean loss and out of the batch's standard deviation. A
    curriculum.refill above 0 implies it."""
    retire: float | None = bounded(None, above=0, most=1)
    """Stop sampling a task for good once this fraction of a group's rollouts has solved it. ScaleRL uses 0.9. If
    unset, no task is retired."""
    solved_reward: float | None = bounded(None)
    """The lowest reward at which an episode has solved its task, for these settings and for the advantage best. If
    unset, the environment's succeeded decides. Without that, the episode must state the task's answers or, if it has
    none, make its calls."""
    max_group: int | None = bounded(None, least=1)
    """While no rollout of a group has solved its task, sample more, up to this many in all. If unset, 4 times group for
    the advantage best, and otherwise no group grows."""
    search: int = bounded(24, least=0)
    """For the advantage best: a group that still has no success, and no hint, gets this many rollouts that try the
    policy's less likely tokens, if half of its rollouts made the same calls. At most a quarter of a batch's groups do.
    0 turns the search off."""
    hint: str | None = None
    """Help for the tasks whose row has no hint of its own. The policy sees it only when a group has no success without
    it, and it is never part of a trained or evaluated prompt."""
    row_hints: bool = True
    """Use the text in a row's hint column in that way."""


@dataclass(frozen=True)
class ToolSettings:
    """How tool calls are run. Each runs in a worker process."""

    builtin: bool = True
    """Offer the model the six built-in tools, in addition to those of --tools."""
    timeout: float = bounded(10.0, above=0, most=SECONDS_PER_DAY)
    """Time limit of one tool call, in seconds. After it, the call's process is killed."""
    workers: int = bounded(4, least=1)
    """Maximum number of tool calls that run at the same time."""
    mcp_shared: bool = False
    """All episodes share each MCP server, and so its state. Otherwise each has a session of its own, unless all of the
    server's tools declare themselves read-only. A server's entry can decide for itself, with the key "shared"."""
    mcp_instructions: bool = True
    """Add an MCP server's instructions to the system prompt of the episodes that are offered its tools."""
    try_all: bool = False
    """In --dry_run, really run each tool with made-up arguments, to see whether the reward pays for calling them all.
    Set it only if no tool can do harm. Otherwise those calls get a stand-in for their result."""


@dataclass(frozen=True)
class SandboxSettings:
    """The sandbox that runs code written by the model, such as a call of the python tool."""

    backend: Literal["bubblewrap", "unsafe"] = "bubblewrap"
    """bubblewrap cuts the code off from your files and the network. unsafe runs it unconfined, with all your rights."""
    timeout: float = bounded(5.0, above=0, most=SECONDS_PER_DAY)
    """Time limit of one sandboxed program, in seconds: a call of the python tool, or a script over all the
    simulations that score it."""
    memory_mb: int = bounded(512, least=64, most=2**20)
    """Memory limit (address space) of each sandboxed process, in MiB."""
    processes: int = bounded(1, least=1, most=1024)
    """Maximum number of processes and threads of a sandboxed program. At 1, it can start no others."""


@dataclass(frozen=True)
class RewardSettings:
    """How an episode is scored. Its reward is a weighted sum of named reward terms."""

    functions: list[str] = field(default_factory=list, metadata=REPEATABLE)
    """Reward terms to add to the environment's own: FILE.py:NAME, MODULE:NAME, or the name of a built-in term."""
    terms: list[str] | None = None
    """Built-in reward terms to use in place of the environment's own, as a list. If unset, the environment's."""
    weights: dict[str, float] = field(default_factory=dict)
    """The weight of each reward term, by the term's name. A term that is not listed has weight 1."""
    checker: Literal["auto", "math", "choice", "text", "exact"] = "auto"
    """How a reply is compared with a task's answers, unless its row names a checker. auto goes by an answer's form."""
    clip: float | None = bounded(None, above=0)
    """Clip an episode's total reward to the range from minus this value to plus this value. If unset, no reward is
    clipped."""
    model: str | None = None
    """A reward model that scores replies to open-ended tasks: a Hugging Face name or a local folder."""
    trust_remote_code: bool = False
    """Allow the Python code in the reward model's repository to run. Some need it, but InternLM2's do not."""
    skip_unfinished: bool = False
    """Do not apply the reward model to an episode that was cut off by a limit. Otherwise it scores an empty reply."""
    batch: int = bounded(8, least=1)
    """Number of replies that the reward model scores in one forward pass."""


@dataclass(frozen=True)
class LossSettings:
    """The training objective. The importance ratio is a token's probability under the policy being trained, divided by
    its probability when it was sampled."""

    name: str = "cispo"
    """The loss. For RL: cispo, grpo, gspo, ppo, or your own function as FILE.py:NAME. sft and dpo train on replies
    that are recorded in the data."""
    advantage: str | None = None
    """The advantage estimator: best (imitate each group's best rollout), group (the reward minus its group's mean),
    gae (with a critic), or your own function as FILE.py:NAME. If unset, best for cispo, gae for ppo, and group for the
    other losses. It is group for cispo too with a teacher, a judge who ranks, or a setting that only group-relative
    advantages have: loss.scale, loss.credit, curriculum.refill or curriculum.drop_equal."""
    ratio_min: float = bounded(0.0, least=0, most=1)
    """For CISPO, the lower clip of the importance ratio. It is the bound itself, not a distance from 1."""
    ratio_max: float = bounded(5.0, least=1)
    """For CISPO, the upper clip of the importance ratio. It is the bound itself, not a distance from 1."""
    epsilon_low: float = bounded(0.2, least=0, most=1)
    """For GRPO, GSPO and PPO, the importance ratio is clipped from below at 1 minus this value."""
    epsilon_high: float = bounded(0.2, least=0)
    """For GRPO, GSPO and PPO, the importance ratio is clipped from above at 1 plus this value."""
    ratio: Literal["auto", "sampler", "trainer"] = "auto"
    """Whose log-probabilities the importance ratio is taken against: the sampler's, or the trainer's own before the
    step's first update, with truncated importance sampling (TIS) to correct for the sampler. auto takes the trainer's
    for a built-in loss in half precision, where the sampler rounds differently."""
    correction_max: float = bounded(2.0, least=1)
    """With the ratio against the trainer, the cap on each token's correction for the sampler."""
    beta: float = bounded(0.0, least=0)
    """Coefficient of the KL penalty against the reference model, which is the policy at the start of RL. At 0, the
    reference model is never run. For DPO, this is its beta."""
    kl: Literal["loss", "reward"] = "loss"
    """Where the KL penalty is applied: as a term of the loss, or in each token's reward, which needs a critic."""
    entropy: float = bounded(0.0, least=0)
    """Coefficient of the entropy bonus, which encourages exploration."""
    scale: Literal["group", "batch", "none"] = "group"
    """Divide the advantages by the standard deviation of the group's rewards, by that of the batch's, or by nothing."""
    credit: Literal["episode", "turn"] = "episode"
    """Credit assignment. With episode, all replies of an episode share one advantage. With turn, a reply gets no
    credit for the rewards of earlier turns."""
    average: Literal["tokens", "episodes", "groups"] = "tokens"
    """Loss aggregation: whether each token, each episode or each group has the same weight in the mean loss."""
    moe_aux: float | None = bounded(None, least=0)
    """Coefficient of the load-balancing loss of a mixture-of-experts model. If unset, the model's own."""
    max_surprise: float | None = bounded(None, above=0)
    """For the advantage best: a success is taken for luck if its log-probability is this far below that of its group's
    likeliest rollout. It is not imitated, and does not stop a group from growing. If unset, every success counts."""
    respell: bool = True
    """Where an episode with a positive advantage has a call that inference servers would not parse, such as one whose
    arguments are a JSON string, train on that call as the chat template writes it. Not with a critic or a teacher."""

    @property
    def offline(self) -> bool:
        """Whether the loss trains on recorded replies, and not on sampled ones."""
        return self.name in ("sft", "dpo")

    @property
    def has_critic(self) -> bool:
        """Whether the advantages come from a value function."""
        if self.advantage is None:
            return self.name == "ppo"
        return self.advantage == "gae"

    @property
    def is_custom(self) -> bool:
        """Whether the loss is a function of the user's."""
        return self.name not in LOSSES


@dataclass(frozen=True)
class CriticSettings:
    """The critic (value function) and generalized advantage estimation (GAE), for PPO or --loss.advantage gae."""

    model: str | None = None
    """A separate critic network: the word policy for a copy of the policy, or a model that has the same tokenizer. If
    unset, the critic is a value head on the policy itself."""
    lr: float = bounded(0.01, least=0)
    """Learning rate of the value head. The default suits rewards of about 1. The other layers of a separate critic
    take the policy's peak rate."""
    weight: float = bounded(0.1, least=0)
    """With a value head on the policy, the coefficient of the value loss in the gradient of the shared layers."""
    warmup: int = bounded(0, least=0)
    """Number of steps at the start of RL that train only the critic, and leave the policy as it is."""
    clip: float = bounded(0.5, above=0)
    """PPO's value clipping: the loss gains nothing from moving a value further than this within one step."""
    gamma: float = bounded(1.0, least=0, most=1)
    """Discount factor, from one sampled token to the next."""
    lam: float = bounded(0.95, least=0, most=1)
    """GAE's lambda. At 1, advantages come from whole returns. Lower values rely more on the critic."""
    whiten: bool = True
    """Normalize the advantages of a batch's tokens to mean 0 and standard deviation 1."""
    bootstrap: bool = True
    """When an episode is cut off by a limit, add the critic's value of its last state to its return."""


@dataclass(frozen=True)
class OptimSettings:
    """The AdamW optimizer, and the size of its steps, which falls along a cosine."""

    lr: float | Literal["auto"] = bounded(AUTO, least=0)
    """Learning rate, after the warm start. auto sizes each step by how far it moves the policy, and cuts back one that
    oversteps. A number is the peak of a fixed schedule."""
    target_kl: float | None = bounded(1.0, above=0)
    """With a learning rate of auto, how far a step moves the policy before the decay: the KL divergence in nats, per
    episode or per 100 tokens of a longer one. With a fixed rate, null saves measuring update_kl."""
    warmup: int = bounded(2, least=0)
    """Number of steps over which a fixed learning rate rises to its peak."""
    final_lr_ratio: float = bounded(0.5, least=0, most=1)
    """The learning rate at the end of the decay, as a fraction of the peak. With auto, the steps' length. 1 means
    no decay."""
    beta1: float = bounded(0.9, least=0, most=0.9999)
    """Adam's beta1: the decay rate of its running mean of the gradient."""
    beta2: float = bounded(0.95, least=0, most=0.9999)
    """Adam's beta2: the decay rate of its running mean of the squared gradient."""
    weight_decay: float = bounded(0.0, least=0)
    """AdamW's decoupled weight decay."""
    max_grad_norm: float = bounded(1.0, above=0)
    """Gradient clipping: a gradient with a larger norm is scaled down to this norm."""
    epochs: int = bounded(1, least=1)
    """Number of training passes over each batch (PPO epochs)."""
    minibatch: int = bounded(4, least=0)
    """Maximum number of tasks, each with all its rollouts, in one optimizer update. 0 takes the whole batch."""


@dataclass(frozen=True)
class LoraSettings:
    """LoRA: training low-rank adapters on the linear layers, in place of the model's own weights."""

    rank: int = bounded(16, least=0)
    """Rank of the adapters. 0 turns LoRA off and fine-tunes all weights."""
    alpha: float = bounded(32.0, above=0)
    """LoRA's alpha. The adapters' output is multiplied by alpha / rank."""
    experts: bool = False
    """Also give adapters to each expert of a mixture-of-experts model. Otherwise only attention and the dense layers
    get them."""
    quantize: Literal["nf4"] | None = None
    """QLoRA: keep the frozen linear layers in 4 bits, to save GPU memory. It needs the qlora extra (bitsandbytes)."""


@dataclass(frozen=True)
class ComputeSettings:
    """The device, the precision and the memory use of the model."""

    device: str = "auto"
    """The device to run on: cpu, cuda, cuda:N or mps. auto takes CUDA if there is a GPU, and the CPU otherwise."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """Floating-point precision. auto is half precision on CUDA, and fp32 elsewhere. On a CPU with bf16 instructions, it
    multiplies frozen weights in bf16. fp16 uses loss scaling."""
    micro_batch_tokens: int = bounded(1024, least=1)
    """Token budget of one forward pass in training, where a shared prefix counts once. Lower it to save memory.
    Gradients are accumulated, so the result stays the same."""
    activation_checkpointing: bool = False
    """Save memory by recomputing each layer in the backward pass (gradient checkpointing). A pass that exceeds
    compute.micro_batch_tokens always does so, in as many layers as it must."""
    offload: list[Literal["parameters", "optimizer", "reference", "reward_model"]] = field(
        default_factory=list, metadata=REPEATABLE
    )
    """What to keep in CPU memory between uses, to save GPU memory. parameters are the weights and gradients, whose
    optimizer then runs on the CPU, and they need --parallel.mode fsdp."""
    flex_attention: bool = True
    """On CUDA, train with PyTorch's FlexAttention if it passes a self-test. Otherwise attention is computed block by
    block."""
    compile: bool = False
    """Apply torch.compile to the model's feed-forward blocks."""


@dataclass(frozen=True)
class ParallelSettings:
    """Distributed training in several processes (ranks), as torchrun or Ray starts them."""

    mode: Literal["ddp", "fsdp"] = "ddp"
    """With ddp, each rank holds the whole model. fsdp shards the weights, gradients, optimizer state and reference
    model across the ranks."""
    timeout: float = bounded(120.0, above=0, most=SECONDS_PER_DAY)
    """Seconds after which a rank that does not respond ends the run. A rank that was killed is noticed at once."""
    launcher: Literal["torchrun", "ray"] = "torchrun"
    """What starts the ranks. With torchrun, this command is one rank, alone unless torchrun started it. With ray, it
    has Ray Train start them. A run stores neither this nor the next three settings."""
    workers: int | None = bounded(None, least=1)
    """Number of ranks that Ray starts. Each takes one CPU, and on CUDA one GPU."""
    address: str | None = None
    """The running Ray cluster to use: HOST:PORT of its head, or auto. If unset, Ray is started on this machine."""
    restarts: int = bounded(3, least=0)
    """Number of times that a run on Ray goes on from its last checkpoint after losing a worker."""

    def without_launcher(self) -> "ParallelSettings":
        """The settings of a rank that has been started."""
        return replace(self, launcher="torchrun", workers=None, address=None, restarts=ParallelSettings.restarts)


@dataclass(frozen=True)
class WarmStartSettings:
    """Supervised fine-tuning on demonstrations before RL, for a model that can't call tools yet."""

    steps: int | None = bounded(None, least=0)
    """Number of supervised steps before RL. If unset, 8 with warm_start.data, and otherwise none."""
    data: str | None = None
    """The demonstrations: recorded conversations, or tasks that the environment can solve itself. If unset, those
    among the training tasks."""
    batch: int = bounded(7, least=1)
    """Number of demonstrations in each supervised step."""
    lr: float | Literal["auto"] = bounded(AUTO, least=0)
    """Learning rate of the warm start, as for optim.lr."""
    final_lr_ratio: float = bounded(0.5, least=0, most=1)
    """The learning rate at the end of the warm start's cosine decay, as a fraction of the peak."""

    @property
    def num_steps(self) -> int:
        if self.steps is None:
            return DEFAULT_WARM_STEPS if self.data else 0
        return self.steps


@dataclass(frozen=True)
class EvalSettings:
    """Evaluation on held-out tasks, with greedy decoding."""

    data: str = "heldout"
    """The held-out tasks to evaluate on: a file, or the name of one of the environment's own splits."""
    split: float = bounded(0.0, least=0, most=0.9)
    """Hold out about this fraction of the prompts, if you give your own --data and no --eval.data. A task's side
    follows from its prompt alone, so it stays there when other rows come or go."""
    every: int = bounded(24, least=0)
    """Evaluate every so many steps, and also before and after RL. 0 turns all evaluation off."""
    limit: int | None = bounded(None, least=1)
    """Evaluate on only the first so many held-out tasks. If unset, on all."""
    patience: int | None = bounded(None, least=1)
    """Stop after so many evaluations in a row that don't beat the best one. If unset, all steps are taken."""


@dataclass(frozen=True)
class CheckpointSettings:
    """Checkpoints, from which --resume continues a run."""

    every: int = bounded(5, least=0)
    """Save a checkpoint every so many steps, and also at the end and at the best evaluation. At 0, one is saved only
    when the run is stopped early."""
    keep: int = bounded(3, least=0)
    """Number of recent checkpoints to keep, in addition to the best one. 0 keeps all."""


@dataclass(frozen=True)
class TrackingSettings:
    """The experiment trackers that --track names. API keys come from environment variables or the tracker's login."""

    online: bool = False
    """Upload to SwanLab or Weights & Biases. Otherwise the trackers write only to the run folder."""
    project: str = "agentrl"
    """The tracker's project, under which the run is listed."""
    sample_every: int = bounded(10, least=0)
    """Send the tracker a sample episode every so many steps, and one from each evaluation. 0 sends none."""


@dataclass(frozen=True)
class LocalSettings:
    """The local inference engine, which samples inside the training process (--engine local)."""

    concurrency: int = bounded(256, least=1)
    """Maximum number of replies that are sampled at the same time."""
    draft_tokens: int = bounded(12, least=0)
    """Speculative decoding: the maximum number of tokens that are drafted ahead and verified in one forward pass. It
    changes the speed, not what is sampled. 0 turns it off."""
    repeatable: bool | None = None
    """Whether sampling waits for the episodes that are at their tools, so that a run is reproducible bit for bit. If
    unset, it does so on a CPU until the tools prove slow, and then warns that it has stopped."""
    cache_tokens: int | None = bounded(None, least=1)
    """Size of the KV cache, in tokens. Replies wait until it has room for them. If unset, as many as fit in 1 GiB or
    in half the size of the weights, whichever is more. On CUDA, as fit in 40% of the free memory."""
    cuda_graphs: bool = True
    """On CUDA, replay decode passes as CUDA graphs, if a probe at the start finds that they give the same result."""


@dataclass(frozen=True)
class ServerSettings:
    """The inference servers of that --engine. API keys come from SGLANG_API_KEY and SGLANG_ADMIN_API_KEY, or from
    VLLM_API_KEY."""

    url: str | list[str] | None = None
    """The URLs of running servers, separated by commas, or the URL of SGLang's router.
    If unset, agentrl starts its own servers."""
    servers: int | None = bounded(None, least=1)
    """Number of servers that agentrl starts, on loopback. If unset, one, or on CUDA one per rank of the first host.
    As Ray actors, one."""
    weights: Literal["disk", "adapter", "broadcast"] = "disk"
    """How new weights reach the servers. disk writes the merged model to a shared folder, and adapter only the LoRA
    adapter. broadcast sends them over the network, and needs no shared folder."""
    memory: float = bounded(0.4, above=0, most=0.95)
    """Fraction of each GPU's whole memory that a server that agentrl starts takes for its weights and KV cache. The
    rest is the trainer's."""
    take_turns: bool = False
    """Have the servers that agentrl starts release their GPU memory during each update, for a trainer that shares
    their GPUs (colocation)."""
    python: str | None = None
    """The Python interpreter of the servers that agentrl starts. If unset, one that has their package is looked for."""
    args: list[str] = field(default_factory=list)
    """Extra flags for servers that agentrl starts, as a list, numbers in quotes: '[--tensor-parallel-size, "2"]'."""
    weights_dir: str | None = None
    """The folder where weights are written for the servers, which must see it at the same path. If unset, the run
    folder."""
    concurrency: int = bounded(64, least=1)
    """Maximum number of requests in flight to each server."""
    timeout: float = bounded(600.0, above=0, most=SECONDS_PER_DAY)
    """Seconds to wait for a server's reply, or for a newly started server to be ready."""
    patience: float = bounded(300.0, least=0, most=SECONDS_PER_DAY)
    """Seconds to wait for a server to come back when all were lost in mid-run. agentrl restarts those it started."""
    retries: int = bounded(3, least=0)
    """Number of times that a failed request is retried before its episode is dropped."""

    @property
    def can_be_actors(self) -> bool:
        """Whether Ray would place the servers. Those that take turns with the trainer stay on its GPUs."""
        return not self.url and not self.take_turns
