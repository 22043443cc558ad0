from collections.abc import Mapping

from memspan.backbones.base import Backbone
from memspan.events import EvidenceLoss, Excerpt, Footprint, Question, Session
from memspan.memory_strategies import templates
from memspan.memory_strategies.summaries.extractive import ExtractiveSummary, ExtractiveWriter
from memspan.memory_strategies.summaries.generated import GeneratedSummary, fits_writer_window
from memspan.memory_strategies.summaries.limits import DEFAULT_SUMMARY_TOKENS
from memspan.memory_strategies.text_memory import TextMemory
from memspan.specs import Size, option


class Summarise(TextMemory):
    """A bounded running summary, and the recent text verbatim, as in AutoGPT."""

    budget: Size | None = option(
        None, f"reference tokens for the summary; by default {DEFAULT_SUMMARY_TOKENS}, or a third of --memory-budget"
    )
    recent: Size | None = option(None, "reference tokens kept verbatim; by default twice the budget")
    writer: Backbone | None = option(
        None, "extractive, which needs no model, or the model that summarises; by default the reader", names="model"
    )

    @property
    def unbudgeted_defaults(self) -> Mapping[str, int]:
        return {"budget": DEFAULT_SUMMARY_TOKENS}

    @property
    def miss_cause(self) -> EvidenceLoss:
        return EvidenceLoss.LOST_FROM_SUMMARY

    def render_templates(self) -> dict[str, str]:
        summary_templates = {} if isinstance(self.writer, ExtractiveWriter) else templates.render_summary_templates()
        return super().render_templates() | summary_templates

    def unsuited(self, backbone: Backbone) -> str | None:
        writer, budget = self.writer or backbone, self.budget or DEFAULT_SUMMARY_TOKENS
        if isinstance(self.writer, ExtractiveWriter):
            return None
        if not backbone.can_read:
            return (
                "evidence cannot be looked for in a model's summary, so its answers are scored only with a reader "
                "model; writer=extractive needs none"
            )
        if not writer.can_write:
            return "the model cannot generate summaries; set writer= to extractive, or to a model that can"
        if not fits_writer_window(writer, budget):
            return (
                f"the writer's window ({writer.max_window:,} tokens) is too small for two summaries of "
                f"{budget:,} tokens; lower budget="
            )
        return None

    def start(self) -> None:
        self._summary = (
            ExtractiveSummary(self.reader, self.budget, self.recent)
            if isinstance(self.writer, ExtractiveWriter)
            else GeneratedSummary(self.reader, self.writer or self.reader.backbone, self.budget, self.recent)
        )

    def write(self, session: Session) -> None:
        self._summary.write(session)

    def recall(self, question: Question) -> list[Excerpt]:
        return self._summary.recall(question)

    def footprint(self) -> Footprint:
        return self._summary.footprint()
