"""A later turn feeds only what is new, and predicts what a fresh start would."""

import shutil
from functools import partial

import pytest

import thor_trt
from tests.support import qwen_models
from thor_trt.chat.text import ChatText

pytestmark = qwen_models.on_each_backend

# As in Qwen's thinking models: the prompt opens a thought, and history keeps only what follows it.
THINKING = """\
{% for message in messages %}
<|im_start|>{{ message.role }}
{{ message.content.split('</think>')[-1] }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}
<|im_start|>assistant
<think>{% endif %}"""
FIRST = [{"role": "user", "content": "Tell me a long story about a red fox."}]
OPENING = len("<assistant\n")  # In tokens: a marker, and one for each letter.


class Watched:
    """A model, with the tokens that reach its graph and the logits that begin each answer."""

    def __init__(self, backend, template_folder=None):
        self.model = thor_trt.LanguageModel(qwen_models.bundle("dense", *qwen_models.BF16), backend)
        if template_folder:
            self.model._text = ChatText(template_folder)
        self.fed, self.interrupt_at = 0, None
        graph = self.model._decoder._graph
        prepare = graph._prepare
        graph._prepare = lambda inputs, *rest: partial(
            self._counted, prepare(inputs, *rest), inputs
        )

    def _counted(self, run, inputs):
        self._outputs = run()
        self.fed += inputs["input_ids"].shape[1]
        if self.fed == self.interrupt_at:
            raise KeyboardInterrupt
        return self._outputs

    def ask(self, messages):
        self.fed = 0
        answer = self.model.chat(messages, max_new_tokens=1)
        list(answer)
        assert self.fed == answer.prompt_tokens - answer.reused_tokens
        logits = self._outputs["logits"].numpy().astype("float32")
        return answer, logits

    def assert_is_fresh(self, messages, logits):
        fresh = self.model.logits(self.model._text.prompt(messages).tokens)[-1]
        assert qwen_models.row_errors(logits, fresh) < 0.03


def later(messages, answer, question="Why?"):
    return [
        *messages,
        {"role": "assistant", "content": answer},
        {"role": "user", "content": question},
    ]


@pytest.fixture
def thinking(tmp_path):
    shutil.copy(qwen_models.checkpoint("dense") / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(THINKING)
    return tmp_path


def test_an_answer_that_is_kept_is_not_fed_again(backend, monkeypatch):
    watched = Watched(backend)
    letters = iter(watched.model._text._tokenizer.encode("Once.<|im_end|>").ids)
    with monkeypatch.context() as patch:
        patch.setattr("thor_trt.chat.sampling.Sampler.__call__", lambda *_: next(letters))
        messages = later(FIRST, "".join(watched.model.chat(FIRST)))
    _, logits = watched.ask(messages)
    assert watched.fed == len(">\n<user\nWhy?>\n") + OPENING
    watched.assert_is_fresh(messages, logits)


def test_an_answer_that_is_rendered_anew_costs_only_its_own_turn(backend, thinking):
    watched, messages = Watched(backend, thinking), FIRST
    list(watched.model.chat(messages, max_new_tokens=6))
    for _ in range(3):
        messages = later(messages, "Hmm, hmm.</think>Once.")
        _, logits = watched.ask(messages)
        assert watched.fed == 2 * OPENING + len("Once.>\n<user\nWhy?>\n<think>")
    watched.assert_is_fresh(messages, logits)


def test_asking_again_feeds_only_the_opening_and_gives_the_same_logits(backend):
    watched = Watched(backend)
    (_, first), (_, second) = watched.ask(FIRST), watched.ask(FIRST)
    assert watched.fed == OPENING
    assert (first == second).all()


def test_another_history_or_a_call_of_logits_starts_afresh(backend):
    watched, edited = Watched(backend), later([{"role": "user", "content": "Tell me."}], "No.")
    watched.ask(FIRST)
    answer, logits = watched.ask(edited)
    assert answer.reused_tokens == 0
    watched.assert_is_fresh(edited, logits)
    assert watched.ask(edited)[0].reused_tokens == 0


def test_ctrl_c_after_the_state_has_moved_loses_only_what_followed_the_snapshot(backend):
    watched, messages = Watched(backend), later(FIRST, "Once.")
    first, _ = watched.ask(FIRST)
    watched.interrupt_at = len("Once.>\n<user\nWhy?>\n")
    with pytest.raises(KeyboardInterrupt):
        watched.ask(messages)
    answer, logits = watched.ask(messages)
    assert answer.reused_tokens == first.prompt_tokens - OPENING
    watched.assert_is_fresh(messages, logits)
