"""The values that a block keeps for the backward pass, for each token, on one rank. Imports no torch."""

from dataclasses import dataclass

from ..layers.limits import DELTA_RULE_CHUNK
from ..settings import LanguageSettings


@dataclass(frozen=True)
class SavedValues:
    """Counts for a language model under sequence parallelism. A token is one of a context-parallel rank's own."""

    settings: LanguageSettings
    tp: int = 1
    cp: int = 1
    deterministic: bool = False
    """Whether torch is held to its deterministic algorithms."""

    def by_block(self) -> list[float]:
        settings = self.settings
        masks = 2 * settings.hidden_size / self.tp if settings.hidden_dropout and not settings.frozen else 0
        middles = settings.lora.rank * len(settings.adapted_layers) / settings.num_layers if settings.lora else 0
        return [
            (self._delta_net() if block.linear_attention else self._attention())
            + (self._experts() if block.experts else self._mlp(settings.ffn_size))
            + masks
            + middles
            for block in settings.blocks
        ]

    def _input(self, values: float) -> float:
        """Returns what a linear layer keeps of its input, which only a weight's or an adapter's gradient needs."""
        return 0 if self.settings.frozen else values

    def _attention(self) -> float:
        settings, family, width = self.settings, self.settings.family, self.settings.hidden_size
        queries, keys = settings.num_attention_heads * settings.head_size, settings.kv_heads * settings.head_size
        gates = queries * family.attention_output_gate
        grouped = queries + 2 * keys * self.cp  # Each rank gathers the whole row's keys and values.
        if family.qk_norm:  # The norms keep the whole projection.
            grouped += queries + gates + 2 * keys
        outputs = queries + gates + self._input(gates)
        if self.cp > 1:  # The outputs of the row's spans are joined in a copy.
            outputs += queries if gates else self._input(queries)
        # Ranks that share a key head each hold its whole group.
        return (width + self._input(width) + outputs) / self.tp + grouped / min(self.tp, settings.kv_heads)

    def _delta_net(self) -> float:
        """With fla's kernel. The plain form is recomputed, and so keeps a little less."""
        width, sizes = self.settings.hidden_size, self.settings.delta_net
        convolved = 2 * sizes.key_width + sizes.value_width
        rule = sizes.linear_num_value_heads * (2 * sizes.linear_key_head_dim + DELTA_RULE_CHUNK)
        exchanged = convolved if self.cp > 1 else 0  # The gates keep the projection that this is a copy of.
        return (2 * width + self._input(width) + 2 * convolved + exchanged + 3 * sizes.value_width + rule) / self.tp

    def _mlp(self, size: int) -> float:
        width = self.settings.hidden_size
        return (width + 2 * size + self._input(width + size)) / self.tp

    def _experts(self) -> float:
        settings = self.settings
        width, chosen = settings.hidden_size, settings.moe_router_topk
        trained = not (settings.frozen or settings.lora)
        # The router keeps its input, and for every expert a score in fp32 and a place in a sorted list in int64.
        split: float = 2 * width + 6 * (settings.num_experts or 0) + chosen * settings.expert_size * (2 + trained)
        if shared := settings.shared_expert_size:
            split += width + 2 * shared + self._input(shared)
        if self.deterministic:  # Adding up the experts' outputs then keeps them.
            split += chosen * width
        # Each tensor-parallel rank has a slice of every expert, and so gets a copy of every routed token.
        return split / self.tp + chosen * width * trained
