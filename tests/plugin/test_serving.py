"""The real server on loopback with the `openai` client, and the real `lm_eval` on a local task."""

import threading
import time

import jax
import jax.numpy as jnp
import pytest

import levattn
from levattn.demo import corpus

openai = pytest.importorskip("openai")

from levanter.eval_harness import LmEvalHarnessConfig, _actually_run_eval_harness
from levanter.inference.engine import InferenceEngineConfig
from levanter.inference.openai import InferenceServer, InferenceServerConfig
from levanter.tokenizers import load_tokenizer
from levanter.trainer import TrainerConfig

from support import engines
from support.meshes import make_mesh
from support.processes import free_port


@pytest.fixture(autouse=True)
def enabled():
    levattn.enable("auto")


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    corpus._write_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return load_tokenizer(str(folder)).with_chat_template("{{ messages[0].content }}")


def greedy(tokenizer, text, count):
    """The training path's tokens, and the least lead that one had."""
    prompt, tokens, lead = tokenizer.encode(text), [], 1.0
    for _ in range(count):
        scores = engines.scores_after(prompt, [*tokens, 0])[-1]
        second, first = scores.argsort()[-2:]
        tokens, lead = [*tokens, int(first)], min(lead, scores[first] - scores[second])
    return tokens, lead


def text_of(tokenizer, prompt, count):
    return tokenizer.decode(greedy(tokenizer, prompt, count)[0], skip_special_tokens=True)


@pytest.fixture(scope="module")
def client(tokenizer):
    levattn.enable("auto")
    limits = InferenceEngineConfig(48, page_size=8, max_seqs=32, compute_dtype=jnp.float32)
    config = InferenceServerConfig(
        TrainerConfig(), None, limits, host="127.0.0.1", port=free_port()
    )
    model = engines.tiny_llama()
    with config.trainer.use_device_mesh():
        server = InferenceServer.create(config, model, tokenizer)
    thread = threading.Thread(target=server.serve, daemon=True)
    thread.start()
    while not getattr(server._server, "started", False):
        assert thread.is_alive()
        time.sleep(0.02)
    direct = openai.DefaultHttpxClient(trust_env=False)
    address = f"http://127.0.0.1:{config.port}/v1"
    with openai.OpenAI(base_url=address, api_key="none", max_retries=0, http_client=direct) as own:
        yield own
    server._server.should_exit = True
    thread.join()


def complete(client, prompt, **options):
    return client.completions.create(model="m", prompt=prompt, temperature=0, **options).choices


def test_the_server_answers_every_prompt_and_sample(client, tokenizer):
    prompts = [f"prompt number {n}" for n in range(24)]
    choices = complete(client, prompts, max_tokens=5, n=2)
    assert [c.text for c in choices] == [text_of(tokenizer, p, 5) for p in prompts for _ in "12"]
    assert {c.finish_reason for c in choices} == {"length"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ["a", "b" * 49]}, "Prompt 1 has a prompt of 49 tokens .* max_seq_len=48"),
        ({"prompt": "ab", "max_tokens": 47}, "needs 47 more.* max_seq_len=48"),
        ({"prompt": "a", "n": 33}, "33 samples, but max_seqs is 32"),
        ({"prompt": "a", "stop": "b" * 17}, "max_stop_tokens is 16"),
        ({"prompt": ""}, "empty prompt"),
    ],
)
def test_what_cannot_fit_is_a_client_error(client, options, message):
    with pytest.raises(openai.BadRequestError, match=message):
        complete(client, **options)


def test_a_chat_without_a_limit_fills_the_room_and_says_so(client, tokenizer):
    messages = [{"role": "user", "content": "hello"}]
    (choice,) = client.chat.completions.create(model="m", messages=messages, temperature=0).choices
    assert choice.message.content == text_of(tokenizer, "hello", 43)
    assert choice.finish_reason == "length"


def test_any_of_several_stop_strings_ends_an_answer(client, tokenizer):
    whole = text_of(tokenizer, "hello", 30)
    stop = next(letter for letter in whole[2:] if letter.isascii())
    (choice,) = complete(client, "hello", max_tokens=30, stop=["never", stop])
    assert (choice.text, choice.finish_reason) == (whole[: whole.index(stop) + 1], "stop")


@pytest.mark.parametrize("kind", ["marin", "transformers"])
@pytest.mark.thorough
def test_the_harness_scores_every_answer(tokenizer, kind):
    from datasets import Dataset, DatasetDict
    from lm_eval.api.task import ConfigurableTask

    # The harness caches in bfloat16, which could turn a close call.
    prompts = (f"{n} is the number of a prompt that is long enough" for n in range(1000))
    clear = (p for p in prompts if greedy(tokenizer, p, 3)[1] > 0.3)
    rows = [{"q": (p := next(clear)), "a": text_of(tokenizer, p, 3)} for _ in range(24)]
    task = {"task": "local", "output_type": "generate_until", "test_split": "test"}
    task |= {"doc_to_text": "q", "doc_to_target": "a", "generation_kwargs": {"until": ["END"]}}
    task |= {"metric_list": [{"metric": "exact_match"}], "num_fewshot": 0}
    task |= {"custom_dataset": lambda **_: DatasetDict(test=Dataset.from_list(rows))}
    config = LmEvalHarnessConfig(
        [], max_length=64, log_samples=True, generation_kwargs={"max_gen_toks": 3, "n": 2}
    )
    own = tokenizer if kind == "marin" else tokenizer.as_hf_tokenizer()
    with jax.set_mesh(make_mesh(jax.devices(), data=jax.device_count(), model=1)):
        outputs = _actually_run_eval_harness(
            config, engines.tiny_llama(), {"local": ConfigurableTask(config=task)}, own, 4, {}, None
        )
    assert [x["resps"][0][0] for x in outputs["samples"]["local"]] == [row["a"] for row in rows]
    assert outputs["results"]["local"]["exact_match,none"] == 1
