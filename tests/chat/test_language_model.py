"""`LanguageModel`'s checks and text handling, and the way that it calls the kernels."""

import gc
import itertools
import shutil
import signal
import threading
import weakref

import numpy as np
import pytest
import torch

import thor_trt
from tests.chat.hashing_model import fresh_answer, open_model, pieces
from tests.support import host_build, qwen_models
from thor_trt import Error
from thor_trt.bundle.onnx_files import read_model
from thor_trt.chat.decoder import Decoder
from thor_trt.chat.sampling import Sampling
from thor_trt.chat.text import ChatText
from thor_trt.errors import BadRequest, Closed
from thor_trt.kernels import abi, native
from thor_trt.runtime.backend import Graph
from thor_trt.runtime.eager.arrays import TorchArray
from thor_trt.runtime.eager.backend import TorchBackend, read_weights

HELLO = [{"role": "user", "content": "Hello"}]  # 24 tokens with its markers.


@pytest.fixture
def folder():
    return qwen_models.bundle("next", *qwen_models.BF16)


@pytest.fixture
def model(folder):
    return thor_trt.LanguageModel(folder, "reference", max_context=28)


def test_logits_take_arrays_and_start_afresh(model):
    first = model.logits([5, 6, 7])
    assert (first.shape, first.dtype) == ((3, 384), np.float32)
    for same in (np.array([5, 6, 7], np.uint16), torch.tensor([5, 6, 7]), range(5, 8)):
        assert np.array_equal(model.logits(same), first)


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        *((bad, "at least one integer") for bad in ([], [[1]], [1.0], "text", None, np.int64(3))),
        ([-1], "no token -1"),
        ([384], "no token 384"),
        ([0] * 29, "context is full"),
    ],
)
def test_bad_tokens_are_refused(model, ids, message):
    with pytest.raises(BadRequest, match=message):
        model.logits(ids)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"top_k": 2.5}, "top_k is 2.5"),
        ({"top_p": "high"}, "top_p is 'high'"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"template_variables": {"tools": []}}, "does not use tools"),
        ({"template_variables": {"add_generation_prompt": False}}, "sets the template's"),
        ({"temperature": float("inf")}, "temperature is inf"),
        ({"max_new_tokens": 0}, "positive integer"),
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": [{"role": "user"}]}, "must be a list"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "does not accept"),
        ({"messages": HELLO * 2}, "context is full"),
    ],
)
def test_a_bad_chat_is_refused_at_the_call(model, arguments, message):
    with pytest.raises(BadRequest, match=message):
        model.chat(**{"messages": HELLO, "temperature": 0} | arguments)


def test_a_filter_that_a_greedy_checkpoint_ignores_gives_a_warning(model, caplog):
    model.chat(HELLO, top_p=0.5)
    model._sampling = Sampling()
    for settings in ({}, {"temperature": 0, "top_p": 0.5}, {"temperature": 1, "top_p": 0.5}):
        model.chat(HELLO, **settings)
    assert not caplog.text
    model.chat(HELLO, top_p=0.5)
    assert "have no effect" in caplog.text


def test_an_answer_ends_at_a_stop_token_a_limit_or_a_full_context(model, monkeypatch):
    letter = model.text.tokenizer.token_to_id("a")
    script = itertools.chain([letter, 258], itertools.repeat(letter))
    monkeypatch.setattr("thor_trt.definitions.tokens._draw", lambda *_: next(script))
    for limit, text, reason in ((9, "a", "stop"), (3, "aaa", "length"), (9, "aaaaa", "length")):
        answer = model.chat(HELLO, max_new_tokens=limit)
        assert ("".join(answer), answer.finish_reason) == (text, reason)
        assert answer.complete == (reason == "stop")


def test_answers_can_be_interleaved(folder):
    model, _ = open_model(folder)
    chats = [[{"role": "user", "content": x}] for x in ("Why is the sky blue?", "2 + 2", "Hi")]
    answers = [model.chat(messages, max_new_tokens=20) for messages in chats]
    list(itertools.zip_longest(*answers))
    assert [x.tokens for x in answers] == [fresh_answer(model.prompt(x).tokens, 20) for x in chats]


@pytest.mark.parametrize("how", ["ctrl-c", "close", "drop"])
def test_an_answer_that_is_left_gives_up_its_slot(folder, how):
    model, graph = open_model(folder, max_sequences=1)
    gate = graph.hold()
    answer = model.chat(HELLO, max_new_tokens=1000)
    if how == "ctrl-c":
        interrupt = threading.Timer(
            0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]
        )
        with pytest.raises(KeyboardInterrupt):
            interrupt.start()
            next(answer)
        assert answer.finish_reason == "cancelled"
    elif how == "close":
        answer.close()
        assert list(answer) == []
    else:
        del answer
    graph.resume(gate)
    assert len(list(model.submit([1]))) == model.counters().generated_tokens == 4


@pytest.mark.parametrize("closes", [True, False])
def test_memory_is_freed_without_the_cycle_collector(folder, closes):
    model = thor_trt.LanguageModel(folder, "reference", max_context=64)
    answer = model.chat(HELLO, temperature=0)
    next(answer)
    held = [weakref.ref(x.tensor) for x in model._scheduler._decoder.state.values()]
    held.append(weakref.ref(model._scheduler._decoder._graph))
    thread = model._scheduler._thread
    gc.disable()
    try:
        if closes:
            model.close()
        else:
            del model, answer
        assert [x() for x in held if x() is not None] == []
        assert not thread.is_alive()
    finally:
        gc.enable()


def test_a_closed_model_refuses_new_work_and_keeps_an_answer_that_had_ended(folder):
    model, _ = open_model(folder, max_sequences=1)
    with model:
        ended = model.chat(HELLO)
        model.logits([1])
    model.close()
    list(ended)
    assert len(ended.tokens) == 4
    for use in (lambda: model.chat(HELLO), lambda: model.logits([1])):
        with pytest.raises(Closed, match="is closed"):
            use()


def test_the_checkpoint_sets_the_sampling_and_no_logits_reach_the_host(monkeypatch):
    model = thor_trt.LanguageModel(qwen_models.bundle("dense", *qwen_models.BF16), "reference")
    copied, to_host = [], TorchArray.read_later
    monkeypatch.setattr(TorchArray, "numpy", None)
    monkeypatch.setattr(TorchArray, "read_later", lambda x: copied.append(x.dtype) or to_host(x))

    def tokens(**settings):
        answer = model.chat(HELLO, **settings)
        list(answer)
        return answer.tokens

    default = tokens(seed=1)
    assert copied == [np.int32] * 33
    assert default == tokens(seed=1, temperature=0.7, top_k=20, top_p=0.8, max_new_tokens=32)
    for other in ({"seed": 2}, {"seed": 1, "temperature": 0}, {"seed": 1, "top_k": 0, "top_p": 1}):
        assert tokens(max_new_tokens=8, **other) != default[:8]


def test_the_caches_take_the_size_of_an_engine(folder, monkeypatch):
    monkeypatch.setattr(Graph, "largest", lambda graph, size: {"capacity": 50}.get(size))
    assert thor_trt.LanguageModel(folder, "reference").max_context == 50
    smaller = thor_trt.LanguageModel(folder, "reference", max_context=30)
    assert (smaller.max_context, smaller._scheduler._decoder.state["key_cache.3"].shape[2]) == (
        30,
        50,
    )
    with pytest.raises(Error, match="--max-context 60"):
        thor_trt.LanguageModel(folder, "reference", max_context=60)


def test_a_prompt_longer_than_one_call_continues_its_state(folder, monkeypatch):
    decoder, ids = qwen_models.decoder(folder, "reference"), qwen_models.tokens(25)
    whole = decoder.predict(ids).logits()
    monkeypatch.setattr("thor_trt.chat.decoder.PREFILL_TOKENS", 12)
    assert qwen_models.row_errors(decoder.predict(ids).logits(), whole) < 0.03


def test_streaming_never_splits_a_character(folder):
    text = ChatText(folder)
    assert pieces(text, text.encode("a🦊ß")) == ["a", "🦊", "ß"]


def test_a_template_cannot_reach_python(folder, tmp_path):
    shutil.copy(folder / "tokenizer.json", tmp_path)
    with pytest.raises(Error, match=r"no chat_template\.jinja"):
        ChatText(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(Error, match="unsafe"):
        ChatText(tmp_path).prompt(HELLO)


def test_a_template_gets_its_variables_and_may_refuse(folder, tmp_path):
    shutil.copy(folder / "tokenizer.json", tmp_path)
    (tmp_path / "chat_template.jinja").write_text(
        "{% generation %}{{ tools | tojson if tools else raise_exception('no tools') }}"
        "{% endgeneration %}"
    )
    text = ChatText(tmp_path)
    assert "".join(pieces(text, text.prompt(HELLO, {"tools": ["<é>"]}).tokens)) == '["<é>"]'
    with pytest.raises(Error, match="no tools"):
        text.prompt(HELLO)


def test_load_points_to_the_language_model(folder):
    with pytest.raises(Error, match=r"thor_trt\.LanguageModel"):
        thor_trt.load(folder, "reference")


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(
    "export",
    [("next", *qwen_models.NVFP4), ("next", *qwen_models.BF16), ("dense", "--precision", "fp8")],
)
def test_the_host_code_accepts_every_node_with_its_state_in_place(export, tokens, monkeypatch):
    library = host_build.build() / "libthor_trt_kernels.so"
    monkeypatch.delenv("THOR_TRT_TACTICS", raising=False)

    def run_host_code(op, inputs, into=None):
        kernel, views = abi.Node(op, library), [native.view(x) for x in inputs]
        outputs = [
            into[index]
            if into and index in into
            else torch.zeros(shape, dtype=getattr(torch, kind))
            for index, (kind, shape) in enumerate(kernel.outputs(views))
        ]
        if into:
            tactic, results = kernel.best_tactic(), [native.view(x) for x in outputs]
            workspace = torch.empty(kernel.workspace_bytes(tactic, views), dtype=torch.uint8)
            kernel.launch(tactic, views, results, workspace.data_ptr(), len(workspace), 0)
            updated.extend(into.values())
        return outputs

    path, updated = qwen_models.bundle(*export) / "decoder.onnx", []
    model = read_model(path)
    graph = TorchBackend("reference").add(
        "x", model, read_weights(model, path, "cpu"), run_host_code
    )
    decoder = Decoder(graph, 256)
    assert decoder.predict([0] * tokens).logits().shape == (384,)
    assert {id(x) for x in updated} == {id(x.tensor) for x in decoder.state.values()}
