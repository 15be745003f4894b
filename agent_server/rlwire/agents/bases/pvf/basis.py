"""The `pvf` basis, which builds a state graph from the task's model or from random walks."""

from collections.abc import Mapping
from typing import Any, override

import numpy as np

from rlwire.agents import defaults
from rlwire.agents.bases.basis import Features
from rlwire.agents.bases.inputs import Inputs, KernelBasis
from rlwire.agents.bases.pvf.embedding import (
    Embedding,
    EmbeddingSettings,
    StateGraph,
    get_cached_embedding,
)
from rlwire.agents.bases.pvf.options import MAX_NODES, PvfOptions
from rlwire.agents.bases.pvf.saved_embedding import get_embedding_arrays, restore_embedding
from rlwire.agents.bases.scaling import MAX_MAGNITUDE
from rlwire.glue import limits
from rlwire.glue.arrays import Array, Floats, Ints
from rlwire.glue.errors import OptionError, ProtocolError
from rlwire.glue.numerics.binding import (
    COMPLETED,
    BoundKernel,
    KernelSequence,
    create_python_stage,
    run_kernels,
    step_kernel,
)
from rlwire.glue.numerics.vectors import copy_entries
from rlwire.glue.task import TERMINATED, Model, Transitions, Walks

_MAX_COMPARISONS = 2e10  # Samples × nodes × axes. This many take several seconds.


class Pvf(KernelBasis[PvfOptions]):
    """The smoothest eigenvectors of the Laplacian of a graph over the task's states.

    The graph is the task's model, if it provides one. Otherwise it links the steps of random walks,
    if the states are discrete or recur often. Otherwise it links a farthest-point subsample of the
    walks by Gaussian weights, and a new state gets the weighted mean of its nearest nodes.

    Each eigenvector is divided by its entry of greatest magnitude. The components of a disconnected
    graph are joined by weak links. Features beyond the number of nodes are zero, and a discrete
    state that no walk visited gets the mean of all nodes.
    """

    options_model = PvfOptions

    @override
    def set_up(self) -> None:
        task = self.purpose.task
        inputs = self.inputs = Inputs(task.observations)
        self._embeddings: dict[int, Embedding] = {}  # By lane. A shared embedding is under lane 0.
        self._lane_stages: KernelSequence | None = None
        self.set_defaults(
            graph="model" if task.has_model else "samples", features=self._get_feature_count()
        )
        if isinstance(self.settings.metric, tuple):
            inputs.check_option_length("metric", len(self.settings.metric))
        self.width = self.settings.features or 0
        self.wants_model = self.settings.graph == "model"
        if self.wants_model and not task.has_model:
            raise OptionError(
                "graph=model needs a model, which this task does not provide. Use graph=samples."
            )
        is_finite = self.wants_model or inputs.is_discrete
        self.set_defaults(nodes=defaults.select_pvf_node_count(inputs.size, is_finite, self.width))
        if self.width > (self.settings.nodes or 0):
            raise OptionError(
                f"features={self.width} needs at least as many nodes, but "
                f"nodes={self.settings.nodes}. Raise nodes."
            )
        if not self.wants_model:
            self._request_walks()
        # Each feature peaks at 1 but is mostly far smaller, and interpolation shrinks it further.
        self.squared_norm = 1 + 0.25 * self.width if is_finite else 1 + self.width**0.5 / 2

    @override
    def prepare(self, lanes: Ints, model: Model | None, walks: Transitions | None) -> None:
        if self.wants_model and model is not None:
            graph = self._build_model_graph(model)
        elif self.wants_walks and walks is not None and len(walks.lanes):
            graph = self._build_walk_graph(walks)
        else:
            raise ProtocolError(
                f"the pvf basis requested {self.settings.graph}, but `prepare` received none."
            )
        self._set_embedding(
            lanes.tolist(), get_cached_embedding(self._get_embedding_settings(), graph)
        )

    @override
    def get_prepared_arrays(self, lane: int) -> dict[str, Array]:
        if not self._embeddings:
            return {}
        return get_embedding_arrays(self.get_embedding(lane), self.width)

    @override
    def load_prepared_arrays(self, lane: int, arrays: Mapping[str, Floats]) -> None:
        embedding = restore_embedding(arrays, self._get_embedding_settings(), self.inputs.size)
        self._set_embedding([lane], embedding)

    def _get_embedding_settings(self) -> EmbeddingSettings:
        return EmbeddingSettings(
            self.settings, self.padded_width, self.purpose.dtype, self.inputs.is_discrete
        )

    def _set_embedding(self, lanes: list[int], embedding: Embedding) -> None:
        self.refresh()
        self._lane_stages = None
        if not self.purpose.task.own_dynamics:
            self._embeddings[0] = embedding
            return
        lane_count = self.purpose.lanes
        limits.check_memory(
            lane_count * embedding.nbytes, f"the graphs of {lane_count:,} runs", "Use fewer lanes."
        )
        self._embeddings |= dict.fromkeys(lanes, embedding)

    def get_embedding(self, lane: int = 0) -> Embedding:
        """Return the embedding that `prepare` built for `lane`."""
        try:
            return self._embeddings[lane if self.purpose.task.own_dynamics else 0]
        except KeyError:
            raise ProtocolError(
                f"the pvf basis has no graph in lane {lane}: the {self.settings.graph} that it "
                "requested must be sent before the first step."
            ) from None

    @override
    def bind_fill(self, rows: Floats, features: Features) -> list[BoundKernel]:
        if not self.purpose.task.own_dynamics:
            return [self.get_embedding().bind_fill(rows, features.values)]
        if self._lane_stages is None:
            self._lane_stages = self._bind_lane_stages()
        table = self._lane_stages.table
        kernel = _fill_by_lane.bind(rows, table, self._row, self._row_features, features.values)
        return [kernel.with_handler(self._require_embeddings)]

    def _bind_lane_stages(self) -> KernelSequence:
        """Return each lane's kernel, which reads `_row` and writes `_row_features`."""
        self._row = np.zeros((1, self.inputs.size))
        self._row_features = self.new_features(1).values
        stages = [create_python_stage(self._require_embeddings)] * self.purpose.lanes
        for lane, embedding in self._embeddings.items():
            stages[lane] = embedding.bind_fill(self._row, self._row_features)
        return KernelSequence(stages)

    def _require_embeddings(self, lanes: Ints) -> None:
        for lane in lanes.tolist():
            self.get_embedding(lane)

    def _get_feature_count(self) -> int:
        inputs = self.inputs
        order = self.settings.order
        if order is None:
            return defaults.select_pvf_feature_count(inputs.value_counts, inputs.is_discrete)
        count: int = (order + 1) ** min(inputs.size, 64)
        if count > MAX_NODES:
            raise OptionError(
                f"order={order} means more than {MAX_NODES:,} eigenvectors on {inputs.size:,} "
                "axes. Set features instead."
            )
        if self.settings.features not in (None, count):
            raise OptionError(
                f"order={order} means {count:,} features on {inputs.size:,} axes, but "
                f"features={self.settings.features}."
            )
        return count

    def _request_walks(self) -> None:
        task = self.purpose.task
        if self.settings.exploring_starts and not task.exploring_starts:
            raise OptionError("exploring_starts=true, but this task does not support them.")
        self.set_defaults(**defaults.get_pvf_walk_defaults(dict(self.settings), task))
        settings = self.settings
        assert settings.walks and settings.walk_steps and settings.hold and settings.nodes
        comparison_count = settings.walks * settings.walk_steps * settings.nodes * self.inputs.size
        if comparison_count > _MAX_COMPARISONS:
            raise OptionError(
                f"walks × walk_steps × nodes × axes is {comparison_count:,}, but the limit is "
                f"{_MAX_COMPARISONS:,.0f}."
            )
        self.wants_walks = Walks(
            settings.walks, settings.walk_steps, bool(settings.exploring_starts), settings.hold
        )

    def _build_model_graph(self, model: Model) -> StateGraph:
        limits.check_memory(32 * model.states * self.inputs.size, "the states of this model")
        rows = np.arange(model.states * model.actions, dtype=np.int32)
        sources = np.repeat(rows // model.actions, np.diff(model.offsets))
        is_possible = (model.probabilities > 0) & (model.terminal[sources] == 0)
        states = self.inputs.to_rows(model.observations)
        return StateGraph(states, sources[is_possible], model.successors[is_possible])

    def _build_walk_graph(self, walks: Transitions) -> StateGraph:
        assert self.wants_walks is not None
        indices = np.arange(min(len(walks.lanes), self.wants_walks.count * self.wants_walks.steps))
        if self.settings.walk_filter == "terminated":
            terminated_walks = walks.lanes[walks.step_types == TERMINATED]
            indices = indices[np.isin(walks.lanes[indices], terminated_walks)]
            if not len(indices):
                raise OptionError(
                    "walk_filter=terminated, but no walk reached a terminal state. Raise walks or "
                    "walk_steps, or use walk_filter=all."
                )
        limits.check_memory(64 * len(indices) * self.inputs.size, "these walks", "Lower walks.")
        endpoints = [
            self.inputs.to_rows(observations)[indices]
            for observations in (walks.observations, walks.next_observations)
        ]
        states = np.nan_to_num(
            np.concatenate(endpoints), posinf=MAX_MAGNITUDE, neginf=-MAX_MAGNITUDE
        )
        sources = np.arange(len(indices), dtype=np.int32)
        return StateGraph(states, sources, sources + len(indices))


@step_kernel
def _fill_by_lane(
    lanes: Ints, rows: Floats, table: Any, row: Floats, row_features: Array, features: Array
) -> bool:
    """Run the kernel of each row's lane in `table`. Return True if a lane has none."""
    for i, lane in enumerate(lanes):
        copy_entries(rows[i], row[0])
        if run_kernels(table, lane, lane + 1, lanes[i : i + 1]) != COMPLETED:
            return True
        copy_entries(row_features[0, 0], features[i, 0])
    return False
