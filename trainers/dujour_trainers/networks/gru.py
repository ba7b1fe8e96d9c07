"""The GRU4Rec network (Hidasi et al. 2016), with embeddings instead of one-hot inputs."""

from keras import ops

from dujour_trainers.models.config import GruSettings
from dujour_trainers.networks.base import DropoutFn, SequenceNetwork
from dujour_trainers.networks.layers import Linear, Tensor, create_rms_norm, identity


class RecurrentNetwork(SequenceNetwork):
    """A GRU over rows of packed sessions. Keras's GRU cannot reset within a row, and its cell is 13% slower."""

    def __init__(self, settings: GruSettings) -> None:
        super().__init__()
        embedding_dim = settings.width
        hidden_dim = settings.hidden
        self._hidden_dim = hidden_dim
        self.input_norm = create_rms_norm(embedding_dim)
        self.output_norm = create_rms_norm(embedding_dim)
        self.input_projection = Linear(embedding_dim, 3 * hidden_dim, use_bias=True)
        self.state_projection = Linear(hidden_dim, 3 * hidden_dim, init_scale=0.5)
        self.output_projection = Linear(hidden_dim, embedding_dim)

    def _update_state(self, state: Tensor, projected_input: Tensor) -> Tensor:
        projected_state = self.state_projection(state)
        input_candidate, input_reset, input_update = ops.split(projected_input, 3, 1)
        state_candidate, state_reset, state_update = ops.split(projected_state, 3, 1)
        reset_gate = ops.sigmoid(input_reset + state_reset)
        candidate_state = ops.tanh(input_candidate + reset_gate * state_candidate)
        update_gate = ops.sigmoid(input_update + state_update)
        return candidate_state + update_gate * (state - candidate_state)

    def _project_queries(self, inputs: Tensor, states: Tensor, dropout_fn: DropoutFn) -> Tensor:
        return self.output_norm(inputs / 2 + dropout_fn(self.output_projection(states)))

    def compute_queries(
        self, inputs: Tensor, attention_mask: Tensor, positions: Tensor, dropout_fn: DropoutFn
    ) -> Tensor:
        """Run the GRU, resetting a row's state wherever `attention_mask` masks the previous position."""
        row_count = ops.shape(inputs)[0]
        length = inputs.shape[1]
        can_attend = ops.cast(attention_mask[:, 0] == 0, "float32")
        carry_mask = ops.sum(can_attend * ops.eye(length, k=-1), 2, keepdims=True)
        # `ops.scan` iterates over the first axis, so the tensors below are time-major.
        inputs = dropout_fn(self.input_norm(ops.swapaxes(inputs, 0, 1)))
        carry_mask = ops.swapaxes(carry_mask, 0, 1)

        def run_cell(state: Tensor, step_inputs: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
            projected_input, step_carry_mask = step_inputs
            state = self._update_state(state * step_carry_mask, projected_input)
            return state, state

        initial_state = ops.zeros((row_count, self._hidden_dim))
        _, states = ops.scan(run_cell, initial_state, (self.input_projection(inputs), carry_mask))
        time_major_positions = positions % length * row_count + positions // length
        inputs = ops.take(ops.reshape(inputs, (-1, inputs.shape[-1])), time_major_positions, axis=0)
        states = ops.take(ops.reshape(states, (-1, states.shape[-1])), time_major_positions, axis=0)
        return self._project_queries(inputs, states, dropout_fn)

    def encode(self, inputs: Tensor, history_mask: Tensor) -> tuple[Tensor, Tensor]:
        inputs = self.input_norm(inputs[:, :-1])
        projected_inputs = self.input_projection(inputs)
        keep_mask = ops.cast(history_mask, "float32")[:, :, None]
        final_state = ops.fori_loop(
            0,
            ops.shape(inputs)[1],
            lambda index, state: self._update_state(state, projected_inputs[:, index]) * keep_mask[:, index],
            ops.zeros((ops.shape(inputs)[0], self._hidden_dim)),
        )
        query = self._project_queries(inputs[:, -1], final_state, identity)
        return query, query
