from transformers import PretrainedConfig


class HabitsConfig(PretrainedConfig):
    model_type = "habits"

    def __init__(self, width=32, depth=6, vocab_size=264, rope_scaling=None, **kwargs):
        self.width, self.depth, self.vocab_size, self.rope_scaling = width, depth, vocab_size, rope_scaling
        self.max_position_embeddings = 256
        super().__init__(**kwargs)
