"""What the driver remembers of one running sequence's drafts."""

from dataclasses import dataclass, field

_PRIOR_TRIALS = 2.0


@dataclass(slots=True)
class Acceptance:
    """The chance that a draft token is accepted, if those before it are.

    Evidence fades with each step, so an estimate that has stopped the drafts returns to its prior, and they are tried
    again. The cheaper a draft is, the lower that estimate was, so these trials cost at most `_PRIOR_TRIALS * (1 -
    fading)` of the time, whatever the model and the load.
    """

    memory: float  # the share of its weight that evidence keeps when more comes
    fading: float = 0.99
    hits: float = 0.0
    trials: float = 0.0
    step: int = 0

    def rate(self, prior: float, step: int) -> float:
        weight = self.fading ** (step - self.step)
        return (self.hits * weight + prior * _PRIOR_TRIALS) / (self.trials * weight + _PRIOR_TRIALS)

    def observe(self, accepted: int, verified: int, step: int) -> None:
        weight = self.memory * self.fading ** (step - self.step)
        self.hits = self.hits * weight + accepted
        self.trials = self.trials * weight + min(accepted + 1, verified)
        self.step = step


@dataclass(slots=True)
class Drafting:
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(memory=0.9))
    proposed: int = 0  # the drafts that its last scheduled step makes
    tokens: tuple[int, ...] = ()  # those that its last committed step made, if it has a grammar
    computed: int = -1  # a draft model has computed at least this many of its tokens; -1 until that is looked up
    continues: bool = False  # its last step but one drafted, which leaves a draft model two tokens behind at most
    stopped: bool = False  # its grammar cannot be rolled back
