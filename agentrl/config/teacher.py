"""The settings of on-policy distillation. See settings.py for the form."""

from dataclasses import dataclass

from agentrl.config.llms import ServedModelSettings, check_api_settings
from agentrl.config.settings import CurriculumSettings, LossSettings, bounded
from agentrl.errors import InputError


@dataclass(frozen=True)
class TeacherSettings(ServedModelSettings):
    """On-policy distillation: the policy learns from a teacher's log-probabilities of the tokens that it sampled
    itself (reverse KL). The teacher's are always at temperature 1."""

    url: str | None = None
    """The URL of a running SGLang or vLLM server that holds the teacher. If unset, the teacher is loaded locally."""
    concurrency: int = bounded(16, least=1)
    """Maximum number of requests in flight to the teacher's server."""
    model: str | None = None
    """The teacher, which must have the policy's tokenizer: its name at teacher.url, or else a Hugging Face name or a
    local folder. If unset, there is no distillation."""
    kl_weight: float = bounded(1.0, above=0)
    """Each sampled token's advantage gains this weight times the teacher's log-probability minus the policy's."""
    reward_weight: float | None = bounded(None, least=0)
    """The weight of the reward's advantage beside that. At 0, only the teacher is learned from. If unset, 1."""

    @property
    def is_wanted(self) -> bool:
        """Whether any of these is set. A recipe may ask for distillation, and leave the teacher to the user."""
        return self != TeacherSettings()


def check_teacher_settings(teacher: TeacherSettings, loss: LossSettings, curriculum: CurriculumSettings) -> None:
    """Raises InputError for settings that don't go with distillation."""
    check_api_settings("teacher", teacher)
    if not teacher.model:
        return

    if loss.offline:
        raise InputError(
            f"teacher.model: a teacher scores what the policy samples, but {loss.name} trains on recorded replies. "
            "Use an RL loss, as --config distill does."
        )
    if curriculum.refill or curriculum.drop_equal:
        raise InputError(
            "curriculum.refill and curriculum.drop_equal leave out groups of equal rewards, but a teacher has as much "
            "to teach in those. Pass --curriculum.refill 0 --curriculum.drop_equal false."
        )
    if teacher.reward_weight == 0 and (loss.has_critic or loss.advantage not in (None, "group")):
        raise InputError(
            "teacher.reward_weight is 0, so the advantages of a critic or of loss.advantage would not be used. "
            "Raise it, or pass --loss.advantage group."
        )
