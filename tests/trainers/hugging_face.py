"""Small models, a tokenizer and arguments for Hugging Face's Trainer."""

import tokenizers
import torch
import transformers

from tests.trainers import support
from tests.trainers.support import EPOCHS


def language_model():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=20, **sizes))


def classifier():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=21, pad_token_id=20, initializer_range=0.5, **sizes)
    return transformers.BertForSequenceClassification(config).eval()


def tokenizer(**options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(word): word for word in range(20)}, "1"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="19", mask_token="18", **options)


def arguments(folder, **options):
    defaults = {"num_train_epochs": EPOCHS, "save_strategy": "no", "learning_rate": 0.05, "label_names": ["y"]}
    return transformers.TrainingArguments(
        folder, use_cpu=support.ON_CPU, report_to=[], disable_tqdm=True, logging_strategy="no", **defaults | options
    )
