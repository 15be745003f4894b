"""A group of configurations that ran on the same task with the same budget, and its ranking."""

import math
from collections import Counter, defaultdict
from functools import cached_property

import numpy as np

from rlwire.agents.registry import EXPLORING_AGENTS
from rlwire.analysis.aggregation.accumulator import Curves
from rlwire.analysis.measure_names import (
    LOOP_METRICS,
    LOWER_IS_BETTER,
    STEP_WEIGHTED_COLUMNS,
    STEP_WEIGHTED_RETURN,
    Axis,
    Window,
    get_default_title,
    get_window_length,
    is_evaluation,
    is_metric,
)
from rlwire.analysis.options import ReportOptions
from rlwire.analysis.ranking.config_scores import (
    Cohort,
    ConfigScore,
    RankKey,
    format_swept_options,
)
from rlwire.experiment.config.budgets import get_effective_budget
from rlwire.glue.errors import format_count


class TaskGroup:
    """Cohorts that can be ranked against each other.

    Attributes:
        cohorts: The cohorts that are ranked, in the study's order.
        unmeasured_cohorts: The cohorts that are not ranked, because they did not record `measure`.
        config: The first configuration, which describes the shared environment and budget.
        measures: Every measure that some cohort has.
        measure: The measure that ranks.
        window: The window over which `measure` is averaged.
        sign: 1 if a higher `measure` is better, and -1 if a lower one is.
        name: A short name for plots and table headers.
        qualifiers: What distinguishes this group from others on the same environment, such as
            "version 0.2.0". They are part of `title`.
    """

    def __init__(self, cohorts: list[Cohort], options: ReportOptions) -> None:
        first = cohorts[0]
        self.options = options
        self.config = first.config
        self.settings = first.settings
        self.budget = get_effective_budget(self.config)
        self.is_partial = first.is_partial
        self.is_trained = not self.settings.evaluate_only
        self.is_pretrained = self.is_trained and bool(self.settings.load)
        self.is_continuing = bool(self.config.task and self.config.task.continuing)

        names = dict.fromkeys(name for cohort in cohorts for name in cohort.aggregates.accumulators)
        self.measures = [
            name for name in names if any(cohort.has_measure(name) for cohort in cohorts)
        ]
        self.measure = self._choose_ranking_measure(cohorts)
        self.cohorts: list[Cohort] = []
        self.unmeasured_cohorts: list[Cohort] = []
        for cohort in cohorts:
            if self._is_unmeasured(cohort, self.measure):
                self.unmeasured_cohorts.append(cohort)
            else:
                self.cohorts.append(cohort)
        self.sign = self.get_sign(self.measure)
        is_late = is_evaluation(self.measure) or (options.late and not self.is_partial)
        self.window = Window.LATE if is_late else Window.WHOLE

        swept_options = format_swept_options(self.config, "environment", options)
        self.name = " ".join([options.get_label(self.environment_name), *swept_options])
        self.qualifiers: list[str] = []
        self._worst_values: dict[str, float] = {}

    @property
    def environment_name(self) -> str:
        """The environment's label, or its own name if the label is only an address or a path."""
        environment = self.config.environment
        if environment.name and environment.label == environment.spec:
            return environment.name
        return environment.label

    @property
    def title(self) -> str:
        """The heading: the environment with its options, the qualifiers and the budget."""
        options = [f"{name}={text}" for name, text in self.config.environment.given.items()]
        phrases = [" ".join([self.options.get_label(self.environment_name), *options])]
        if self.config.task and self.config.task.players == {}:
            phrases.append("first player of each episode")
        phrases += self.qualifiers
        if self.is_trained:
            phrases.append(format_count(self.budget.size, self.budget.unit))
        else:
            phrases.append("evaluation only")
        if max_steps := self.config.budget.max_steps:
            phrases.append(f"episodes truncated at {format_count(max_steps, 'step')}")
        if self.is_pretrained:
            phrases.append("pre-trained")
        if self.is_partial:
            phrases.append("partial")
        return ", ".join(phrases)

    @property
    def score_name(self) -> str:
        """The ranking measure and its window, such as "return, whole run"."""
        window_name = self.describe_window(self.measure, self.window)
        return f"{self.get_measure_title(self.measure)}, {window_name}"

    @property
    def main_measures(self) -> list[str]:
        """The ranking measure, and the other measures that the summary shows."""
        names = ["return"] if self.measure == STEP_WEIGHTED_RETURN else []
        names.append(self.measure)
        names += [name for name in (*LOOP_METRICS, "evaluation") if name in self.measures]
        return list(dict.fromkeys(names))

    @cached_property
    def ranking(self) -> list[ConfigScore]:
        """The score of each cohort, best first."""
        scores = [self.score_cohort(cohort, self.measure, self.window) for cohort in self.cohorts]
        return sorted(scores, key=lambda score: score.compute_rank_key(self.sign))

    @cached_property
    def ranks(self) -> dict[ConfigScore, int]:
        """The rank of each score, from 1. Tied configurations share a rank."""
        rank_by_key: dict[RankKey, int] = {}
        return {
            score: rank_by_key.setdefault(score.compute_rank_key(self.sign), rank)
            for rank, score in enumerate(self.ranking, 1)
        }

    @cached_property
    def scores_by_agent(self) -> dict[str, list[ConfigScore]]:
        """Each agent's scores in the study's order, which does not depend on held-out runs."""
        score_by_cohort = {score.cohort: score for score in self.ranking}
        scores = defaultdict(list)
        for cohort in self.cohorts:
            scores[cohort.agent_label].append(score_by_cohort[cohort])
        return dict(scores)

    def select_top_scores(self, max_count: int) -> list[ConfigScore]:
        """Return the top of the ranking, with each agent's best before any agent's second best."""
        agent_counts: Counter[str] = Counter()
        ranks_within_agent = []
        for score in self.ranking:
            ranks_within_agent.append(agent_counts[score.cohort.agent_label])
            agent_counts[score.cohort.agent_label] += 1
        selected_indices = np.argsort(ranks_within_agent, kind="stable")[:max_count]
        return [self.ranking[index] for index in sorted(selected_indices)]

    def get_sign(self, measure: str) -> int:
        """Return 1 if a higher `measure` is better, and -1 if a lower one is."""
        if self.options.better and measure == (self.options.by or self.measure):
            return 1 if self.options.better == "higher" else -1
        return -1 if measure in LOWER_IS_BETTER else 1

    def find_worst_value(self, measure: str) -> float:
        """Return the worst finite value in any run, such as the lowest episode return, or NaN."""
        if measure not in self._worst_values:
            sign = self.get_sign(measure)
            minimum = math.inf
            for cohort in self.cohorts:
                if cohort.has_measure(measure):
                    accumulator = cohort.aggregates.accumulators[measure]
                    value = accumulator.get_min_signed_value(cohort.run_indices, sign)
                    minimum = min(minimum, value)
            self._worst_values[measure] = sign * minimum if math.isfinite(minimum) else math.nan
        return self._worst_values[measure]

    def score_cohort(self, cohort: Cohort, measure: str, window: Window) -> ConfigScore:
        """Score each run. A run with no finite score takes the group's worst value."""
        values = np.full(cohort.run_count, np.nan)
        if cohort.has_measure(measure):
            accumulator = cohort.aggregates.accumulators[measure]
            values = accumulator.compute_means(cohort.run_indices, window)
        is_imputed = ~np.isfinite(values)
        values = np.where(is_imputed, self.find_worst_value(measure), values)
        return ConfigScore(cohort, values, is_imputed)

    def get_axis(self, measure: str) -> Axis:
        """Return the x axis of the curves of `measure`."""
        if is_metric(measure) or measure in STEP_WEIGHTED_COLUMNS:
            return "step"
        if self.options.axis:
            return self.options.axis
        if measure == "evaluation" and any(
            cohort.settings.evaluate_steps for cohort in self.cohorts
        ):
            return "step"
        return self.budget.unit

    def compute_curves(self, cohort: Cohort, measure: str) -> Curves:
        """Return each run's curve. After a run diverges or fails, it has the group's worst value.

        A partial run ends in NaN instead. So does an aborted run's logged metric, unless that
        metric ranks, because it is not known which of its values are bad.
        """
        accumulator = cohort.aggregates.get_curve_accumulator(
            measure, self.get_axis(measure), self.budget.unit
        )
        curves = accumulator.compute_curves(cohort.run_indices)
        has_direction = measure in (self.measure, *LOOP_METRICS) or not is_metric(measure)
        is_imputed = has_direction and not self.is_partial
        fill_value = self.find_worst_value(measure) if is_imputed else np.nan
        curves.values[~np.isfinite(curves.values)] = fill_value
        return curves

    def get_measure_title(self, measure: str) -> str:
        """Return the user-specified label of `measure`, or its default title."""
        return self.options.labels.get(measure, get_default_title(measure))

    def describe_window(self, measure: str, window: Window) -> str:
        """Return text such as "last 200 steps" or "first evaluation"."""
        if not self.is_trained:
            if any(cohort.dataset for cohort in self.cohorts):
                return "no online steps"
            is_loaded = all(cohort.load for cohort in self.cohorts)
            return "as loaded" if is_loaded else "no training"
        if measure == "total_reward" or window == Window.WHOLE:
            return "so far" if self.is_partial else "whole run"
        ordinal = "last" if window == Window.LATE else "first"
        if is_evaluation(measure):
            return f"{ordinal} evaluation"
        if is_metric(measure) and self.budget.unit != "step":
            return f"{ordinal} fifth"
        length = int(get_window_length(self.budget.size))
        if length == 1:
            return f"{ordinal} {self.budget.unit}"
        return f"{ordinal} {format_count(length, self.budget.unit)}"

    def _is_unmeasured(self, cohort: Cohort, measure: str) -> bool:
        """Return whether `cohort` did not record an optional measure that another cohort did."""
        is_optional = measure in self.measures and (is_metric(measure) or measure == "evaluation")
        return is_optional and not (cohort.has_measure(measure) or cohort.is_aborted.all())

    def _choose_ranking_measure(self, cohorts: list[Cohort]) -> str:
        if self.options.by and self.options.by in self.measures:
            return self.options.by
        if not self.is_trained:
            return "evaluation"
        metrics = ["value_error"]
        if len(cohorts) > 1 and any(
            cohort.config.agent.name in EXPLORING_AGENTS for cohort in cohorts
        ):
            metrics.append("evaluation")
        if self.is_continuing:
            metrics.append("reward")
        for name in metrics:
            is_missing = any(self._is_unmeasured(cohort, name) for cohort in cohorts)
            if name in self.measures and not is_missing:
                return name
        if self.is_continuing:
            return "total_reward"
        # Under a step budget, a mean over episodes would be dominated by the short episodes.
        return STEP_WEIGHTED_RETURN if self.budget.unit == "step" else "return"
