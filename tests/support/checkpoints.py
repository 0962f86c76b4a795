"""Tiny checkpoints with random weights, as transformers itself saves them."""

import io
import json
import os
import sys
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers, processors

TEXT = (Path(__file__).parents[1] / "upstream" / "gettysburg.txt").read_text()
CORPUS = TEXT.split(". ") + ["In 1863, 2024 and 1863."] * 9
SIZES = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 4}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 1024}
SIZES |= {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def import_transformers():
    """With the checkout on sys.path, it would take our folder for the package called kernels."""
    sys.modules.setdefault("kernels", None)
    os.environ["USE_HUB_KERNELS"] = "NO"  # or it would then ask for that package
    return pytest.importorskip("transformers")


def write_checkpoint(folder, model_type, settings, edits):
    """edits: written into config.json afterwards, as in older or hand-edited checkpoints."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():  # transformers' own would hardly notice their context
        deviation = 0.3 if weight.ndim == 1 else weight.shape[-1] ** -0.5
        weight.data.normal_(0.5 * (weight.ndim == 1), deviation)
    model.generation_config.update(do_sample=True, temperature=0.6, top_k=20)
    model.save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | edits))


def _write_options(folder, tokenizer_class, **options):
    options |= {"tokenizer_class": tokenizer_class, "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))


def write_byte_level(folder, pre):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(ignore_merges=pre == "llama-bpe"))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pre == "gpt-2")]
    if pre != "gpt-2":
        pattern = _WORDS.replace("DIGITS", r"\p{N}" if pre == "qwen2" else r"\p{N}{1,3}")
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated"))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder, tokenizer.post_processor = decoders.ByteLevel(), processors.ByteLevel()
    if pre == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    if pre == "llama-bpe":
        opening = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
        tokenizer.post_processor = opening
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=480,
        special_tokens=["<|endoftext|>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens(["<|user|>", "<think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    _write_options(folder, "PreTrainedTokenizerFast")


def write_sentencepiece(folder, adds_space=True, **training):
    model = io.BytesIO()
    usual = {"model_type": "bpe", "vocab_size": 480, "byte_fallback": True, "minloglevel": 2}
    usual |= {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    usual |= {"add_dummy_prefix": adds_space, "split_digits": True, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, **usual | training
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    added = {480: {"content": "<|user|>", "special": True}}
    _write_options(
        folder,
        "LlamaTokenizer",
        add_bos_token=True,
        added_tokens_decoder=added,
        legacy=True,
        **{} if adds_space else {"add_prefix_space": False},
    )
