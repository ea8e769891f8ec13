"""What the gates find: failures, passes, and notes that decide nothing."""

from __future__ import annotations

from dataclasses import dataclass, field

from autolayout.report import wording
from autolayout.report.schema import Record


@dataclass(frozen=True)
class Failure:
    """One reason why the check failed, with the layer and the source line where they are known."""

    message: str
    layer: str = ""
    source: Record | None = None
    suggestion: str = ""


@dataclass(frozen=True)
class GateResult:
    """Every failure, a sentence for each gate that passed, and the notes.

    Attributes:
        allow_skipped: Whether a comparison that cannot be made is a note, and not a failure.
    """

    failures: list[Failure] = field(default_factory=list)
    passes: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    allow_skipped: bool = False

    @property
    def headline(self) -> str:
        """The result in a few words."""
        if self.failures:
            return f"Check failed: {wording.plural(len(self.failures), 'failure')}"
        if not self.passes:
            return "Nothing was checked"
        if self.skipped:
            return f"Check passed, with {wording.plural(len(self.skipped), 'comparison')} skipped"
        return "Check passed"

    def judge(self, passed: bool, message: str) -> None:
        """Add a sentence to the passes or to the failures."""
        if passed:
            self.passes.append(message)
        else:
            self.fail(Failure(message))

    def fail(self, *failures: Failure) -> None:
        """Add the failures that are not listed yet."""
        for failure in failures:
            if failure not in self.failures:
                self.failures.append(failure)

    def skip(self, message: str) -> None:
        """Record that a comparison could not be made. That is a failure, unless `allow_skipped` is set."""
        self.skipped.append(message)
        if self.allow_skipped:
            self.notes.append(message)
        else:
            advice = "Record the baseline under the same conditions, or add `--allow-skipped` to go on without this."
            self.fail(Failure(message, suggestion=advice))
