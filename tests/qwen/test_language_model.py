"""`LanguageModel`'s checks and text handling, and the way that it calls the kernels."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import thor_trt
from tests import host_build
from tests.qwen import models
from thor_trt import Error, abi, native
from thor_trt.runtime.chat_text import ChatText
from thor_trt.runtime.decoder import run_kernel
from thor_trt.runtime.graph_runner import GraphRunner

HELLO = [{"role": "user", "content": "Hello"}]  # 24 tokens with its markers.


@pytest.fixture
def folder():
    return models.bundle("next", *models.BF16)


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
        ({"temperature": 0.7}, "does not sample"),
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


def test_an_answer_ends_at_a_stop_token_and_fails_at_a_full_context(model, monkeypatch):
    letter = model._text._tokenizer.token_to_id("a")
    monkeypatch.setattr(model._decoder, "greedy", lambda prompt: iter([letter, 258, letter]))
    assert list(model.chat(HELLO, temperature=0)) == ["a"]
    monkeypatch.setattr(model._decoder, "greedy", lambda prompt: iter([letter] * 9))
    assert list(model.chat(HELLO, max_new_tokens=5, temperature=0)) == ["a"] * 5
    with pytest.raises(Error, match="context is full"):
        list(model.chat(HELLO, max_new_tokens=6, temperature=0))

    answer = model.chat(HELLO, temperature=0)
    next(answer)
    model.logits([1])
    with pytest.raises(Error, match="a later call"):
        next(answer)


def test_a_prompt_longer_than_one_call_continues_its_state(folder, monkeypatch):
    decoder, ids = models.decoder(folder, "reference"), models.tokens(25)
    whole = decoder.last_logits(ids)
    monkeypatch.setattr("thor_trt.runtime.decoder.PREFILL_TOKENS", 12)
    assert models.row_errors(decoder.last_logits(ids), whole) < 0.03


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


def test_load_points_to_the_language_model(folder):
    with pytest.raises(Error, match=r"thor_trt\.LanguageModel"):
        thor_trt.load(folder, "reference")


@pytest.mark.parametrize("tokens", [1, 70])
@pytest.mark.parametrize(
    "export", [("next", *models.NVFP4), ("next", *models.BF16), ("dense", "--precision", "fp8")]
)
def test_the_host_code_accepts_every_node_with_its_state_in_place(export, tokens, monkeypatch):
    library = host_build.build() / "libthor_trt_kernels.so"
    monkeypatch.delenv("THOR_TRT_TACTICS", raising=False)
    monkeypatch.setattr(native, "node", lambda op: abi.Node(op, library))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: SimpleNamespace(cuda_stream=0))

    def outputs_only(op, inputs):
        layouts = native.node(op).outputs([native.view(x) for x in inputs])
        return [torch.zeros(shape, dtype=getattr(torch, dtype)) for dtype, shape in layouts]

    monkeypatch.setattr(native, "run", outputs_only)
    path = models.bundle(*export) / "decoder.onnx"
    graph, state = models.read_model(path), models.decoder(path.parent, "reference").state
    runner = GraphRunner(graph, models.read_weights(graph, path, "cpu"), run_kernel)
    values = ([[0] * tokens], [tokens], [0], [0])
    inputs = {n: torch.tensor(x).int() for n, x in zip(runner.inputs, values, strict=False)}
    outputs = runner(inputs | state)
    assert outputs.pop("logits").shape == (1, 384)
    assert len(outputs) == len(state)
    assert all(outputs[f"next_{name}"] is buffer for name, buffer in state.items())
