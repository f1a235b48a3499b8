"""Trains a tiny Qwen3.5 hybrid together with its MTP head, on the source of Python's standard library.

The head follows vLLM's `qwen3_5_mtp.py`, and shares no code with Spanwise's. So if the engine's acceptance rate is the
one that this head predicts, the engine has wired it as vLLM does.
"""

import ctypes
import sysconfig
from copy import deepcopy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from transformers import DynamicCache, PreTrainedTokenizerFast, Qwen3_5ForCausalLM, Qwen3_5TextConfig
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5DecoderLayer, Qwen3_5RMSNorm

VOCABULARY, CONTEXT = 1024, 256
STEPS, BATCH = 1200, 4
TRAINED_DEPTH, HEAD_WEIGHT = 2, 0.3  # the weight of the head's loss is DeepSeek V3's
_END = "<|endoftext|>"
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of mallopt


class Head(nn.Module):
    def __init__(self, config):
        super().__init__()
        config = deepcopy(config)
        config.layer_types = ["full_attention"]
        self.pre_fc_norm_embedding, self.pre_fc_norm_hidden, self.norm = (
            Qwen3_5RMSNorm(config.hidden_size, config.rms_norm_eps) for _ in range(3)
        )
        self.fc = nn.Linear(2 * config.hidden_size, config.hidden_size, bias=False)
        self.layers = nn.ModuleList([Qwen3_5DecoderLayer(config, 0)])

    def forward(self, embeddings, hidden, rotation, mask, cache):
        joined = torch.cat([self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)], dim=-1)
        return self.norm(self.layers[0](self.fc(joined), rotation, mask, None, cache))


class Hybrid(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.target = Qwen3_5ForCausalLM(config)
        self.mtp = Head(self.target.config)

    def forward(self, tokens, depth) -> list[Tensor]:
        """Logits by teacher forcing. At place `t`, the `d`th tensor is for token `t + d + 1`; the first is the model's.

        As in decoding, a later pass of the head attends to the first pass up to `t`, and to its own draft's passes.
        """
        model, length = self.target.model, tokens.shape[1] - depth
        states = [model(tokens[:, :length], use_cache=False).last_hidden_state]
        cache, mask = DynamicCache(), torch.ones(length, length, dtype=torch.bool).tril()
        for ahead in range(depth):
            embeddings = model.embed_tokens(tokens[:, ahead + 1 : ahead + 1 + length])
            rotation = model.rotary_emb(embeddings, torch.arange(ahead, ahead + length)[None, None])
            states.append(self.mtp(embeddings, states[-1], rotation, mask[None, None], cache))
            mask = torch.cat([mask, torch.eye(length, dtype=torch.bool)], dim=1)
        return [self.target.lm_head(each) for each in states]

    def save(self, folder: Path) -> None:
        """As the makers do: the head's weights are beside the model's, under `mtp.`."""
        self.target.save_pretrained(folder)
        file = folder / "model.safetensors"
        weights = {name: weight.clone() for name, weight in load_file(file).items()}
        save_file(weights | self.mtp.state_dict(prefix="mtp."), file, {"format": "pt"})

    @classmethod
    def load(cls, folder: Path) -> "Hybrid":
        hybrid = cls(Qwen3_5TextConfig.from_pretrained(folder))
        weights = load_file(folder / "model.safetensors")
        hybrid.load_state_dict(
            {name if name.startswith("mtp.") else f"target.{name}": weights[name] for name in weights}
        )
        return hybrid.eval()


def read_texts() -> tuple[list[str], list[str]]:
    """The library's top-level modules: those to train on, and every tenth, which is held out."""
    texts = [file.read_text("utf-8") for file in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))]
    return [text for index, text in enumerate(texts) if index % 10], texts[::10]


def train(folder: Path) -> None:
    for setting, size in (_M_TRIM_THRESHOLD, 2**30), (_M_MMAP_THRESHOLD, 2**25):  # or page faults take half the time
        ctypes.CDLL(None).mallopt(setting, size)
    torch.set_flush_denormal(True)
    texts, _ = read_texts()
    tokenizer = _train_tokenizer(texts)
    corpus = torch.tensor([token for ids in tokenizer(texts).input_ids for token in [*ids, tokenizer.eos_token_id]])
    windows = corpus.unfold(0, CONTEXT + TRAINED_DEPTH + 1, 1)
    torch.manual_seed(0)
    hybrid = _untrained(tokenizer.eos_token_id)
    optimizers = _optimizers(hybrid)
    schedules = [torch.optim.lr_scheduler.LambdaLR(each, _learning_rate) for each in optimizers]
    for step in range(1, STEPS + 1):
        tokens = windows[torch.randint(len(windows), (BATCH,))]
        with torch.autocast("cpu", enabled=torch.cpu._is_avx512_bf16_supported()):
            by_depth = hybrid(tokens[:, :-1], TRAINED_DEPTH)
        own, *drafted = (
            cross_entropy(logits.float().flatten(0, 1), tokens[:, ahead : ahead + CONTEXT].flatten())
            for ahead, logits in enumerate(by_depth, 1)
        )
        (own + HEAD_WEIGHT * sum(drafted) / TRAINED_DEPTH).backward()
        for each in (*optimizers, *schedules):
            each.step()
        hybrid.zero_grad()
        if step % 100 == 0:
            print(f"step {step} of {STEPS}: loss {own.item():.2f}, the head's {drafted[0].item():.2f}", flush=True)
    tokenizer.save_pretrained(folder)
    hybrid.save(folder)


def _train_tokenizer(texts):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=[_END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=_END)


def _untrained(end_token):
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    hybrid = Hybrid(
        Qwen3_5TextConfig(
            vocab_size=VOCABULARY,
            hidden_size=128,
            intermediate_size=256,
            num_hidden_layers=4,
            num_attention_heads=4,
            num_key_value_heads=2,
            head_dim=32,
            linear_num_key_heads=1,
            linear_num_value_heads=2,
            linear_key_head_dim=64,
            linear_value_head_dim=64,
            rope_parameters=rope,
            max_position_embeddings=CONTEXT,
            eos_token_id=end_token,
            mtp_num_hidden_layers=1,
        )
    )
    for name, weight in hybrid.named_parameters():
        if name.endswith("dt_bias"):  # with transformers' first value, a state is forgotten after one token
            nn.init.uniform_(weight, -6, -3)
    return hybrid


def _optimizers(hybrid):
    """Muon for the layers' matrices, since it learns the most in so few steps, and AdamW for the rest."""
    matrices, others = [], []
    for name, weight in hybrid.named_parameters():
        is_matrix = weight.ndim == 2 and min(weight.shape) > 2 and "embed" not in name and "lm_head" not in name
        (matrices if is_matrix else others).append(weight)
    return [
        torch.optim.Muon(matrices, lr=5e-3, weight_decay=0.01, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(others, lr=8e-3, betas=(0.9, 0.95), weight_decay=0, fused=True),
    ]


def _learning_rate(step):
    """As a share of the highest: a short warm-up, and a linear decay over the second half."""
    return min((step + 1) / 20, 1, 2 * (1 - step / STEPS))
