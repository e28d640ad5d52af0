"""`LanguageModel`'s checks and text handling, and the way that it calls the kernels."""

import gc
import itertools
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import thor_trt
from tests.support import host_build, qwen_models
from thor_trt import Error
from thor_trt.bundle.onnx_files import read_model
from thor_trt.chat.decoder import Decoder
from thor_trt.chat.sampling import Sampler, Sampling
from thor_trt.chat.text import ChatText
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
    with pytest.raises(Error, match=message):
        model.logits(ids)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"temperature": -1}, "temperature is -1"),
        ({"top_k": 2.5}, "top_k is 2.5"),
        ({"top_p": "high"}, "top_p is 'high'"),
        ({"seed": 0.5}, "seed is 0.5"),
        ({"template_variables": ["tools"]}, "must be a dict"),
        ({"template_variables": {"tools": []}}, "does not use tools"),
        ({"template_variables": {"add_generation_prompt": False}}, "sets the template's"),
        ({"temperature": np.float32("inf")}, "temperature is inf"),
        ({"max_new_tokens": 0}, "positive integer"),
        ({"messages": "Hello"}, "must be a list"),
        ({"messages": [{"role": "user"}]}, "must be a list"),
        ({"messages": [{"role": "user", "content": "\ud800"}]}, "does not accept"),
        ({"messages": HELLO * 2}, "context is full"),
    ],
)
def test_a_bad_chat_is_refused_at_the_call(model, arguments, message):
    with pytest.raises(Error, match=message):
        model.chat(**{"messages": HELLO, "temperature": 0} | arguments)


def test_a_filter_that_a_greedy_checkpoint_ignores_gives_a_warning(model, caplog):
    model.chat(HELLO, top_p=0.5)
    model._sampling = Sampling()
    for settings in ({}, {"temperature": 0, "top_p": 0.5}, {"temperature": 1, "top_p": 0.5}):
        model.chat(HELLO, **settings)
    assert not caplog.text
    model.chat(HELLO, top_p=0.5)
    assert "have no effect" in caplog.text


def test_an_answer_ends_at_a_stop_token_and_fails_at_a_full_context(model, monkeypatch):
    letter = model._text._tokenizer.token_to_id("a")
    script = itertools.chain([letter, 258], itertools.repeat(letter))
    monkeypatch.setattr(Sampler, "__call__", lambda *_: next(script))
    for limit, expected in ((9, (["a"], True)), (5, (["a"] * 5, False))):
        answer = model.chat(HELLO, max_new_tokens=limit)
        assert (list(answer), answer.complete) == expected
    with pytest.raises(Error, match="context is full"):
        list(model.chat(HELLO, max_new_tokens=6, temperature=0))

    answer = model.chat(HELLO, temperature=0)
    next(answer)
    model.logits([1])
    with pytest.raises(Error, match="a later call"):
        next(answer)


def test_two_threads_get_their_own_answers_or_an_error(folder):
    model = thor_trt.LanguageModel(folder, "reference", max_context=64)

    def ask(question, wait=lambda: None):
        answer = model.chat(
            [{"role": "user", "content": question}], temperature=0, max_new_tokens=4
        )
        wait()
        try:
            list(answer)
        except Error as error:
            assert "a later call" in str(error)
            return None
        return answer.tokens

    questions, together = ("Why is the sky blue?", "2 + 2"), threading.Barrier(2)
    alone = list(map(ask, questions))
    assert alone[0] != alone[1]
    with ThreadPoolExecutor(2) as pool:
        for _ in range(3):
            model.logits([0])  # So that no state is reused, which rounds differently.
            answers = list(pool.map(ask, questions, [together.wait] * 2))
            assert answers in (alone, [alone[0], None], [None, alone[1]])


@pytest.mark.parametrize("closes", [True, False])
def test_memory_is_freed_without_the_cycle_collector(folder, closes):
    model = thor_trt.LanguageModel(folder, "reference", max_context=64)
    answer = model.chat(HELLO, temperature=0)
    next(answer)
    held = [weakref.ref(x.tensor) for x in model._decoder.state.values()]
    held.append(weakref.ref(model._decoder._graph))
    gc.disable()
    try:
        if closes:
            model.close()
        else:
            del model, answer
        assert [x() for x in held if x() is not None] == []
    finally:
        gc.enable()


def test_a_closed_model_refuses_everything(folder):
    with thor_trt.LanguageModel(folder, "reference", max_context=64) as model:
        begun, waiting = model.chat(HELLO, temperature=0), model.chat(HELLO)
        next(begun)
    model.close()
    for use in (
        begun.__next__,
        waiting.__next__,
        lambda: model.chat(HELLO),
        lambda: model.logits([1]),
    ):
        with pytest.raises(Error, match="is closed"):
            use()


def test_the_checkpoint_sets_the_sampling_and_only_candidates_reach_the_host(monkeypatch):
    model = thor_trt.LanguageModel(qwen_models.bundle("dense", *qwen_models.BF16), "reference")
    copied, to_host = [], TorchArray.numpy
    monkeypatch.setattr(TorchArray, "numpy", lambda x: copied.append(x.shape) or to_host(x))

    def tokens(**settings):
        answer = model.chat(HELLO, **settings)
        list(answer)
        return answer.tokens

    default = tokens(seed=1)
    assert copied == [(1, 256)] * 32
    assert default == tokens(seed=1, temperature=0.7, top_k=20, top_p=0.8, max_new_tokens=32)
    for other in ({"seed": 2}, {"seed": 1, "temperature": 0}, {"seed": 1, "top_k": 0, "top_p": 1}):
        assert tokens(max_new_tokens=8, **other) != default[:8]


def test_the_caches_take_the_size_of_an_engine(folder, monkeypatch):
    monkeypatch.setattr(Graph, "largest", lambda graph, size: {"capacity": 50}[size])
    assert thor_trt.LanguageModel(folder, "reference").max_context == 50
    smaller = thor_trt.LanguageModel(folder, "reference", max_context=30)
    assert (smaller.max_context, smaller._decoder.state["key_cache.3"].shape[2]) == (30, 50)
    with pytest.raises(Error, match="--max-context 60"):
        thor_trt.LanguageModel(folder, "reference", max_context=60)


def test_a_prompt_longer_than_one_call_continues_its_state(folder, monkeypatch):
    decoder, ids = qwen_models.decoder(folder, "reference"), qwen_models.tokens(25)
    whole = decoder.predict(ids).logits()
    monkeypatch.setattr("thor_trt.chat.decoder.PREFILL_TOKENS", 12)
    assert qwen_models.row_errors(decoder.predict(ids).logits(), whole) < 0.03


def test_streaming_never_splits_a_character(folder):
    text = ChatText(folder)
    assert list(text.pieces(text._tokenizer.encode("a🦊ß").ids)) == ["a", "🦊", "ß"]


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
    assert "".join(text.pieces(text.prompt(HELLO, {"tools": ["<é>"]}).tokens)) == '["<é>"]'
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
