"""LoRA on two pretrained models, which are downloaded on first use. Imports no contender."""

import peft
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.contender import Work, repeating

RECORDS, TOKENS = 64, 32
ROUND_CLIENTS, ROUND_RECORDS = 4, 20
_SMALL = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 512}
MODELS = {
    "small": (None, "SequenceClassification", ["query", "value"]),
    "all-MiniLM-L6-v2": ("sentence-transformers/all-MiniLM-L6-v2", "SequenceClassification", ["query", "value"]),
    "distilgpt2": ("distilbert/distilgpt2", "CausalLM", ["c_attn"]),
}


def lora_task(name: str, has_dropout: bool) -> tuple[nn.Module, dict[str, Tensor], Tensor]:
    path, head, targets = MODELS[name]
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    kind, is_causal = getattr(transformers, f"AutoModelFor{head}"), head == "CausalLM"
    base = kind.from_pretrained(path) if path else kind.from_config(transformers.BertConfig(**_SMALL))
    records = RECORDS if path else ROUND_CLIENTS * ROUND_RECORDS
    base.config.use_cache = False
    adapters = peft.LoraConfig(
        r=8, target_modules=targets, fan_in_fan_out=is_causal, init_lora_weights=False, lora_dropout=0.1 * has_dropout
    )
    model = peft.get_peft_model(base, adapters).train()
    for module in model.modules():
        if not is_causal and module is base.classifier:
            module.requires_grad_()
        if isinstance(module, nn.Dropout) and not has_dropout:
            module.p = 0.0
    tokens = torch.randint(1000, 20_000, (records, TOKENS + 1))
    mask = torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS + 1, (records, 1))
    labels = tokens[:, 1:].masked_fill(~mask, -100) if is_causal else torch.randint(2, (records,))
    return model, {"input_ids": tokens[:, :-1] * mask, "attention_mask": mask.long()}, labels


def record_losses(logits: Tensor, labels: Tensor) -> Tensor:
    losses = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return losses.view(len(labels), -1).sum(1) / (labels != -100).view(len(labels), -1).sum(1)


def compared(work: Work, has_dropout: bool) -> Work:
    """Contenders draw different masks, so they can be seen to agree only without dropout."""
    return work._replace(answer=None) if has_dropout else work


def plain_backward(name: str, has_dropout: bool) -> Work:
    model, x, y = lora_task(name, has_dropout)

    def step() -> None:
        model.zero_grad()
        record_losses(model(**x).logits, y).sum().backward()

    return repeating(step)
