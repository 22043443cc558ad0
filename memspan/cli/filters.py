"""The options that select rows, which several commands share."""

from typing import Annotated

from typer import Option

TaskFilter = Annotated[list[str] | None, Option(help="Only this task: its spec, kind or label. Repeatable.")]
StrategyFilter = Annotated[list[str] | None, Option(help="Only this strategy. Repeatable.")]
ModelFilter = Annotated[list[str] | None, Option(help="Only this model. Repeatable.")]
LengthFilter = Annotated[list[str] | None, Option(help="Only these lengths, such as 1k,4k; 0 is an unchanged history.")]
BudgetFilter = Annotated[list[str] | None, Option(help="Only these budgets; 0 is no budget.")]
JudgeChoice = Annotated[str | None, Option(help="Whose verdicts to use. [default: the judge used last]")]
