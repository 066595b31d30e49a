"""Fine-tunes a tiny Llama on chats in JSON Lines, packed, with the loss on the answers only.

`python finetune_chat.py FOLDER [STEPS]` trains to that step, and goes on from the latest checkpoint in the folder if
there is one. It also runs under `torchrun`. Needs the extras `arrow` and `torch`, and transformers with accelerate.
"""

import json
import random
import sys
from pathlib import Path

import tokenizers
import transformers

import stoker
from stoker.trainers.transformers import Trainer

LENGTH = 48
SOUNDS = {"cat": "meow", "dog": "woof", "cow": "moo", "duck": "quack", "owl": "hoot"}
# What lies in a generation block is what the model learns to say.
TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}> "
    "{% if message.role == 'assistant' %}{% generation %}{{ message.content }} <end>{% endgeneration %} "
    "{% else %}{{ message.content }} <end> {% endif %}{% endfor %}"
)


def write_chats(path):
    """Write made-up chats of one to six questions."""
    generator = random.Random(0)
    with path.open("w") as file:
        for _ in range(600):
            messages = []
            for animal in generator.choices(list(SOUNDS), k=generator.randint(1, 6)):
                messages.append({"role": "user", "content": f"what says the {animal}"})
                messages.append({"role": "assistant", "content": SOUNDS[animal]})
            print(json.dumps({"messages": messages}), file=file)


def tiny_model_and_tokenizer():
    """Stands for `AutoModelForCausalLM.from_pretrained` and `AutoTokenizer.from_pretrained`."""
    words = ["<pad>", "<user>", "<assistant>", "<end>", "what", "says", "the", *SOUNDS, *SOUNDS.values()]
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", chat_template=TEMPLATE)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 4}
    transformers.set_seed(0)
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(words), **sizes)), tokenizer


def prepared(chats, tokenizer):
    def tokenize(batch):
        encoded = tokenizer.apply_chat_template(batch["messages"], return_dict=True, return_assistant_tokens_mask=True)
        return {"input_ids": encoded["input_ids"], "assistant_masks": encoded["assistant_masks"]}

    return chats.map(tokenize).filter(lambda batch: batch["input_ids"].lengths <= LENGTH)


def main(folder, steps):
    model, tokenizer = tiny_model_and_tokenizer()
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=steps,
        save_steps=20,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        report_to=[],
        use_cpu=True,
    )
    with arguments.main_process_first():
        if not (folder / "chats.jsonl").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write_chats(folder / "chats.jsonl")

    train, test = stoker.open(folder / "chats.jsonl").split([0.9, 0.1])
    packed = stoker.Packed("input_ids", LENGTH, 4, hugging_face=True)
    trainer = Trainer(
        model,
        arguments,
        train_dataset=stoker.Loader(prepared(train, tokenizer), packed, shuffle=True),
        eval_dataset=stoker.Loader(prepared(test, tokenizer), packed),
        processing_class=tokenizer,
    )
    trainer.train(resume_from_checkpoint=transformers.trainer_utils.get_last_checkpoint(folder))
    print(f"loss on the answers {trainer.evaluate()['eval_loss']:.6f}")
    return trainer


if __name__ == "__main__":
    main(Path(sys.argv[1] if sys.argv[1:] else "finetune_chat"), int(sys.argv[2]) if sys.argv[2:] else 80)
