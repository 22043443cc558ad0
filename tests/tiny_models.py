"""Tiny random models whose weights are large enough that missing history changes the output."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from memspan.probes.filler.chat import ChatFiller

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
VOCABULARY_SIZE = 600


def generate_small_talk(sentence_count, seed="tests"):
    filler_sentences = ChatFiller().sentences(seed)
    return [next(filler_sentences).text for _ in range(sentence_count)]


def make_tiny_tokenizer(template=CHATML):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*generate_small_talk(500), "\n\n\n  \n"] * 2, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=template)


def save_llama(directory, window=4096, template=CHATML, seed=0):
    torch.manual_seed(seed)
    config = LlamaConfig(
        vocab_size=VOCABULARY_SIZE,
        hidden_size=64,
        intermediate_size=512,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=window,
        initializer_range=0.2,
        bos_token_id=None,
        eos_token_id=2,
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    make_tiny_tokenizer(template).save_pretrained(directory)
    return directory


def make_rwkv7_weights(layers=2, width=64, head_size=16, vocabulary=256, ranks=(8, 12, 16, 20), seed=0):
    """Return a state dict in the official layout. Decay is slow, so that early tokens still affect the last output."""
    generator = torch.Generator().manual_seed(seed)

    def sample_normal(*shape, mean=0.0, std=None):
        return mean + torch.randn(*shape, generator=generator) * (std or shape[-1] ** -0.5)

    def make_norm_weights(name):
        return {f"{name}.weight": sample_normal(width, mean=1, std=0.1), f"{name}.bias": sample_normal(width, std=0.1)}

    weights = {"emb.weight": sample_normal(vocabulary, width), "head.weight": sample_normal(vocabulary, width)}
    weights |= make_norm_weights("blocks.0.ln0") | make_norm_weights("ln_out")
    for layer_index in range(layers):
        block_weights = make_norm_weights("ln1") | make_norm_weights("ln2") | make_norm_weights("att.ln_x")
        for name in (*(f"att.x_{symbol}" for symbol in "rwkvag"), "ffn.x_k", "att.k_k", "att.k_a"):
            block_weights[name] = torch.rand(1, 1, width, generator=generator)
        for symbol, rank in zip("wavg", ranks, strict=True):
            if (symbol, layer_index) != ("v", 0):
                block_weights[f"att.{symbol}1"] = sample_normal(width, rank, std=width**-0.5)
                block_weights[f"att.{symbol}2"] = sample_normal(rank, width, std=rank**-0.5)
                if symbol != "g":
                    block_weights[f"att.{symbol}0"] = sample_normal(
                        1, 1, width, mean={"w": -4, "a": -2, "v": 0}[symbol], std=2
                    )
        block_weights["att.r_k"] = sample_normal(width // head_size, head_size)
        for name in ("receptance", "key", "value", "output"):
            block_weights[f"att.{name}.weight"] = sample_normal(width, width)
        block_weights["ffn.key.weight"], block_weights["ffn.value.weight"] = (
            sample_normal(4 * width, width),
            sample_normal(width, 4 * width),
        )
        weights |= {f"blocks.{layer_index}.{name}": tensor for name, tensor in block_weights.items()}
    return weights
