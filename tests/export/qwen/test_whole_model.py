"""Exported bundles against transformers, and against themselves when fed in other ways."""

import itertools

import numpy as np
import pytest
import torch
import transformers

import thor_trt
from export.__main__ import main
from export.qwen.tracing import plain_functions
from tests.support import exports, qwen_models
from tests.support.qwen_models import BF16, NVFP4, row_errors, tokens
from thor_trt.bundle.onnx_files import read_model

pytestmark = qwen_models.on_each_backend

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Grüß dich 🦊"}]


def assert_same_logits(actual, expected):
    """BF16 noise, and now and then a token whose router had a near tie."""
    errors = row_errors(actual, expected)
    assert errors.median() < 0.03
    assert errors.max() < 0.5


def in_pieces(decoder, ids, sizes):
    starts = [0, *itertools.accumulate(sizes)]
    return np.concatenate([decoder.all_logits(ids[a:b], a) for a, b in itertools.pairwise(starts)])


def from_pretrained(variant):
    path = qwen_models.checkpoint(variant)
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


@pytest.mark.parametrize(
    ("variant", "options"),
    [
        ("next", BF16),
        ("next", NVFP4),
        ("flat", ("--precision", "fp8")),
        ("dense", ("--precision", "fp8")),
        ("dense", ("--dense", "nvfp4")),
    ],
)
def test_verify_passes(backend, variant, options, capsys):
    folder, model = qwen_models.bundle(variant, *options), qwen_models.checkpoint(variant)
    status = main(["verify", str(folder), "--model", str(model), "--backend", backend])
    printed = capsys.readouterr().out
    assert (status, printed.count("ok   ")) == (0, 6), printed


def test_verify_fails_a_bundle_with_one_layer_of_experts_damaged(backend, tmp_path, capsys):
    folder = exports.editable_copy(qwen_models.bundle("next", *NVFP4), tmp_path / "bundle")
    initializers = read_model(folder / "decoder.onnx").graph.initializer
    (scales,) = (x for x in initializers if x.name == "model.layers.1.mlp.down.global_scales")
    place = {entry.key: entry.value for entry in scales.external_data}
    with (folder / "decoder.onnx.data").open("r+b") as data:
        data.seek(int(place["offset"]))
        data.write(bytes(int(place["length"])))
    model = str(qwen_models.checkpoint("next"))
    assert main(["verify", str(folder), "--model", model, "--backend", backend]) == 1
    assert "FAIL prefill logits" in capsys.readouterr().out


@pytest.mark.parametrize("variant", ["next", "dense"])
def test_logits_are_those_of_from_pretrained(backend, variant):
    ids, upstream = tokens(300), from_pretrained(variant)  # More than one call's rows.
    ours = thor_trt.LanguageModel(qwen_models.bundle(variant, *BF16), backend).logits(ids)
    with torch.no_grad(), plain_functions(upstream):
        expected = upstream(torch.tensor([ids]), use_cache=False).logits[0]
    assert ours.shape == expected.shape
    assert_same_logits(ours, expected)


@pytest.mark.parametrize("variant", ["next", "dense"])
def test_greedy_chat_is_transformers_generate_up_to_a_near_tie(backend, variant):
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(
        qwen_models.checkpoint(variant)
    )
    model = thor_trt.LanguageModel(qwen_models.bundle(variant, *BF16), backend)
    upstream, gaps = from_pretrained(variant), []
    stops = tokenizer.convert_tokens_to_ids(["<|im_end|>", "<|endoftext|>"])
    for messages in (MESSAGES, MESSAGES[1:], [{"role": "user", "content": "Hello"}]):
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        answer = model.chat(messages, temperature=0, max_new_tokens=12, repetition_penalty=1.2)
        assert "".join(answer) == tokenizer.decode(answer.tokens, skip_special_tokens=True)
        assert answer.prompt_tokens == len(prompt)
        judged = 0
        while judged < len(answer.tokens):  # After a tie, transformers goes on from our token.
            with plain_functions(upstream):
                theirs = upstream.generate(
                    torch.tensor([prompt + answer.tokens[:judged]]),
                    do_sample=False,
                    eos_token_id=stops,
                    max_new_tokens=len(answer.tokens) - judged,
                    repetition_penalty=1.2,
                    output_scores=True,
                    return_dict_in_generate=True,
                )
            for (scores,) in theirs.scores:
                gaps.append(float(scores.max() - scores[answer.tokens[judged]]))
                judged += 1
                if gaps[-1]:
                    break
    assert len(gaps) >= 24 and max(gaps) < 0.2  # Logits have a spread of 1.
    assert gaps.count(0) >= 0.75 * len(gaps)


def test_the_candidates_are_the_best_logits(backend):
    prediction = qwen_models.decoder(qwen_models.bundle("next", *NVFP4), backend).predict(tokens(3))
    ((ids,), (best,)), logits = prediction.candidates(), prediction.logits()
    assert best.tolist() == logits[ids].tolist() == sorted(logits, reverse=True)[:128]
    assert len(set(ids)) == 128


def test_interleaved_and_flat_layouts_give_the_same_logits(backend):
    ids = tokens(20)
    interleaved, flat = (
        qwen_models.decoder(qwen_models.bundle(variant, "--precision", "fp8"), backend).all_logits(
            ids
        )
        for variant in ("next", "flat")
    )
    assert np.array_equal(interleaved, flat)


@pytest.mark.parametrize("sizes", [(3, 2), (1, 2, 2), (1,) * 5, (63, 67), (64, 66), (65, 65)])
def test_a_prompt_in_pieces(backend, sizes):
    decoder, ids = (
        qwen_models.decoder(qwen_models.bundle("next", *BF16), backend),
        tokens(sum(sizes)),
    )
    assert_same_logits(in_pieces(decoder, ids, sizes), decoder.all_logits(ids))


def test_the_comparison_sees_a_state_that_is_lost(backend):
    decoder, ids = qwen_models.decoder(qwen_models.bundle("next", *BF16), backend), tokens(5)
    whole = decoder.all_logits(ids)
    with pytest.raises(AssertionError):
        assert_same_logits(decoder.all_logits(ids[3:]), whole[3:])


def test_a_short_prompt_beside_a_long_one(backend):
    folder, short, long = qwen_models.bundle("next", *BF16), tokens(3, 1), tokens(71, 2)
    alone, both = (
        qwen_models.decoder(folder, backend),
        qwen_models.decoder(folder, backend, batch=2),
    )

    def logits(*inputs):
        return both(*inputs, outputs=["logits"])["logits"].numpy().astype(np.float32)

    first = logits([short[:2] + tokens(68), long[:70]], [2, 70], [0, 0], [0, 1, *range(70, 140)])
    second = logits([short[2:], long[70:]], [1, 1], [2, 70], [0, 1])
    assert_same_logits(np.concatenate((first[:2], second[:1])), alone.all_logits(short))
    assert_same_logits(np.concatenate((first[2:], second[1:])), alone.all_logits(long))


def test_one_token_into_a_slot_full_of_nan(backend):
    decoder, ids = qwen_models.decoder(qwen_models.bundle("next", *NVFP4), backend), tokens(14)
    clean = in_pieces(decoder, ids, (1, 1, 12))
    for buffer in decoder.state.values():
        buffer.tensor.fill_(torch.nan)
    assert np.array_equal(in_pieces(decoder, ids, (1, 1, 12)), clean)
    assert np.isfinite(decoder.state["state.0"].numpy()).all()
