"""A prompt is fed only from where it is new, and predicts what a fresh start would."""

import pytest
from tokenizers import Tokenizer

import thor_trt
from export.qwen import miniature
from tests.chat.hashing_model import fresh_answer, ids, open_model
from tests.chat.test_prompts import REAL, VISIBLE, real
from tests.support import qwen_models
from thor_trt.chat.text import Prompt

SYSTEM = {"role": "system", "content": "You drive a robot in a warehouse. Be brief. " * 4}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}]
OPENING = len("<assistant\n")  # In tokens: a marker, and one for each letter.


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


@pytest.fixture(params=REAL)
def ask(request, tmp_path):
    """With a real template, and a token for each byte. Gives the tokens fed and those reused."""
    tokenizer = Tokenizer.from_buffer(miniature.text_files()["tokenizer.json"])
    tokenizer.add_tokens(VISIBLE)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "chat_template.jinja").write_text(real(request.param))
    model, graph = open_model(tmp_path, max_sequences=1)

    def ask(messages, check=True, **variables):
        graph.calls.clear()
        answer = model.chat(messages, max_new_tokens=1, template_variables=variables)
        list(answer)
        fed = sum(tokens for _, tokens in graph.calls)
        assert fed == answer.prompt_tokens - answer.reused_tokens
        assert not check or answer.tokens == fresh_answer(
            model.prompt(messages, variables).tokens, 1
        )
        return fed, answer.reused_tokens

    with model:
        yield ask


def test_a_tool_loop_with_thinking_reuses_nine_tenths(ask):
    messages, counts = [SYSTEM, user("Find the red box.")], []
    for step in range(30):
        counts.append(ask(messages, check=step == 29, tools=TOOLS))
        call = {"type": "function", "function": {"name": "look", "arguments": {"aisle": step}}}
        messages.append(said("") | {"reasoning_content": f"Try {step}.", "tool_calls": [call]})
        messages.append({"role": "tool", "content": f"Aisle {step} is empty."})
    fed, reused = map(sum, zip(*counts, strict=True))
    assert reused / (fed + reused) >= 0.9
    # The next question drops the loop's thinking, and still finds the first question.
    _, reused = ask([*messages, said("None."), user("Why?")], tools=TOOLS)
    assert reused > counts[0][0] - 2 * OPENING


def test_two_agents_share_a_system_prompt_and_keep_their_own_turns(ask):
    agents = [[SYSTEM, user("Fetch a box. " * 9)], [SYSTEM, user("Count the shelves. " * 9)]]
    ask(agents[0])
    assert ask(agents[1])[1] > len(SYSTEM["content"])
    for _ in range(3):
        for messages in agents:
            messages += [said("Done."), user("Again.")]
            assert ask(messages)[0] < len("Done.Again.") + 4 * OPENING


def test_asking_again_feeds_only_the_opening(ask):
    ask([user("Why?")])
    assert ask([user("Why?")])[0] < 2 * OPENING


def test_an_answer_that_is_kept_is_not_fed_again():
    model, _ = open_model(prefix_cache_gib=0)
    prompt = [1, 2, 3, *ids(model.submit([1, 2, 3])), 4]
    later = model.submit(prompt)
    assert (ids(later), later.reused_tokens) == (fresh_answer(prompt, 4), len(prompt) - 2)


def test_another_question_after_the_same_long_text_starts_at_its_last_piece(monkeypatch):
    monkeypatch.setattr("thor_trt.chat.sequence.PREFILL_TOKENS", 10)
    model, _ = open_model()
    first, second = (model.submit([1] * 33 + [question] * 4) for question in (2, 3))
    assert ids(first) and ids(second) == fresh_answer([1] * 33 + [3] * 4, 4)
    assert second.reused_tokens == 30


@qwen_models.on_each_backend
def test_a_real_state_that_is_copied_to_another_slot_gives_the_same_bits(backend):
    folder, shared = qwen_models.bundle("dense", *qwen_models.BF16), qwen_models.tokens(40)
    first, second = (Prompt(shared + qwen_models.tokens(9, seed), [40, 45]) for seed in (1, 2))

    def answers(*prompts):
        with thor_trt.LanguageModel(folder, backend, max_context=64) as model:
            for prompt in prompts:
                generation = model.submit(prompt, max_new_tokens=3, seed=0, logprobs=2)
                yield [(x.id, x.logprob, x.top) for x in generation], generation.reused_tokens

    ((fresh, _),) = answers(second)
    assert list(answers(first, second, second))[1:] == [(fresh, 40), (fresh, 45)]
