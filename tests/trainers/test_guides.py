"""The examples that the two guides describe."""

import json
import re
import runpy
from collections import Counter
from itertools import islice

import pytest
import torch

import stoker
from tests.ranks.test_real_ranks import torchrun
from tests.support import ROOT

GUIDES = {"fine-tuning.md": "finetune_chat.py", "pretraining.md": "pretrain_mix.py"}


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))


@pytest.mark.parametrize("page", GUIDES)
def test_a_guides_code_is_its_examples(page):
    lines = {line.strip() for line in (ROOT / "examples" / GUIDES[page]).read_text().splitlines()}
    blocks = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert blocks and {line.strip() for block in blocks for line in block.splitlines()} <= lines


def test_fine_tuning_learns_only_the_answers_and_resumes_exactly(tmp_path, request):
    from accelerate.state import AcceleratorState

    request.addfinalizer(lambda: AcceleratorState._reset_state(True))
    names = example("finetune_chat.py")
    whole = names["main"](tmp_path, 40)
    (tmp_path / "checkpoint-40").rename(tmp_path / "unused")
    resumed = names["main"](tmp_path, 40)
    assert torch.equal(resumed.model.lm_head.weight, whole.model.lm_head.weight)

    # Each chat alone, with its answers found by their words.
    tokenizer, sounds, total, count = whole.processing_class, {*names["SOUNDS"].values()}, 0.0, 0
    chats = [json.loads(line)["messages"] for line in (tmp_path / "chats.jsonl").read_text().splitlines()]
    held_out = stoker.from_arrays({"at": range(600)}).split([0.9, 0.1])[1][:]["at"]
    for at in held_out:
        words = tokenizer.apply_chat_template(chats[at], tokenize=False).split()
        if len(words) <= names["LENGTH"]:
            ids = torch.tensor([tokenizer.convert_tokens_to_ids(words)])
            answers = torch.tensor([[bool(sounds & {*pair}) for pair in zip(["", *words], words, strict=False)]])
            total += whole.model(ids, labels=ids.where(answers, -100)).loss.item() * int(answers.sum())
            count += int(answers.sum())
    assert whole.evaluate()["eval_loss"] == pytest.approx(total / count, rel=1e-4)
    assert total / count < 0.2


def test_pretraining_resumes_exactly_and_takes_another_mix(tmp_path, capsys, caplog):
    names, first, second = example("pretrain_mix.py"), {"web": 7, "code": 3}, {"web": 1, "math": 1}

    def losses(folder, *legs):
        for last_step, weights in legs:
            names["main"](tmp_path / folder, last_step, weights)
        return list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))

    whole = losses("whole", (20, first))
    assert len(whole) == 20 and whole[-1] < whole[0] / 2
    assert losses("broken", (9, first), (20, first)) == whole
    assert len(losses("broken", (22, second))) == 2 and "the mix has changed" in caplog.text
    with names["loader_for"](tmp_path / "broken", second) as loader:
        loader.load_state_dict(torch.load(tmp_path / "broken" / "checkpoint.pt")["data"])
        tokens = Counter(token for batch in islice(loader, 200) for token in batch["input_ids"].flatten().tolist())
    # A line of the web has one full stop in 23 bytes, and one of mathematics a plus in 6.
    assert tokens[ord(".")] * 23 == pytest.approx(tokens[ord("+")] * 6, rel=0.05) and not tokens[ord("X")]


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", GUIDES.values())
def test_an_example_goes_on_from_two_ranks_on_three(name, tmp_path):
    for ranks, steps in ((2, 20), (3, 40)):
        done = torchrun(ranks, ROOT / "examples" / name, tmp_path, steps)
        assert done.returncode == 0, done.stderr
    assert "step 1 " not in done.stdout
    assert float(re.findall(r"loss (?:on the answers )?(\d\S+)", done.stdout)[-1][:8]) < 1
