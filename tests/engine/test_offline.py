"""rayllm.LLM on a real model: the whole engine, without Ray."""

import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from rayllm import LLM, EngineError, LoRARequest, RequestError, SamplingParams, StructuredOutputsParams, TokensPrompt
from tests.support.adapters import save_adapter
from tests.support.checkpoints import copy_tokenizer, oracle_logprobs, save_llama
from tests.support.encoders import MINILM
from tests.support.images import noise, save_vision_model, user
from tests.support.marks import cases
from tests.support.server import SMOL, wait_for

PROMPT = "The lighthouse keeper climbed the stairs every evening, counted the ships, wrote their names down, " * 3
SEEDED = SamplingParams(seed=7, max_tokens=40, top_p=0.95, frequency_penalty=0.3, logprobs=1, ignore_eos=True)
OTHERS = ["Once", "A list of birds:", "def f(x):"]
# Layers, keys and values, heads, head size, and bytes.
TOKEN_BYTES = {"tiny": 2 * 2 * 2 * 16 * 2, SMOL: 30 * 2 * 3 * 64 * 2}


@pytest.fixture(scope="module")
def llm():
    with LLM(SMOL, max_model_len=512) as loaded:
        yield loaded


def run(llm, prompts, params=SEEDED):
    return llm.generate(prompts, params, use_tqdm=False)


@pytest.mark.parametrize("name", cases(["tiny"], [SMOL]))
def test_a_seeded_request_is_the_same_alone_in_a_batch_in_chunks_from_the_cache_and_after_preemption(name, tiny_smol):
    model = tiny_smol["model"] if name == "tiny" else name
    with LLM(model, max_model_len=512) as roomy:
        (alone,), (cached,) = run(roomy, PROMPT), run(roomy, PROMPT)
    assert (alone.num_cached_tokens, len(alone.outputs[0].token_ids)) == (0, 40)
    assert cached.num_cached_tokens >= 48
    assert cached.outputs == alone.outputs

    for swap_space in (0, 0.1):
        pool = {"kv_cache_memory_bytes": 160 * TOKEN_BYTES[name], "max_model_len": 160, "swap_space": swap_space}
        pool["speculative_config"] = {"num_speculative_tokens": 0}  # slots for drafts would keep the last one waiting
        with LLM(model, max_num_batched_tokens=7, enable_prefix_caching=False, **pool) as tight:
            # The worst forecast there can be, so that more is admitted than fits. The newest is the one preempted.
            tight._engine._scheduler._lengths.expected_len = lambda sequence: len(sequence.tokens) + 1
            batch = run(tight, [*OTHERS, PROMPT])
            status = tight._engine.status()
        assert batch[-1].outputs == alone.outputs
        assert status.preemptions > 0
        assert (status.swapped_in_tokens > 0) == (swap_space > 0)


def test_choices_differ_from_each_other_and_repeat(llm):
    params = SamplingParams(n=3, seed=1, max_tokens=8)
    first, second = ([choice.text for choice in run(llm, "Once", params)[0].outputs] for _ in range(2))
    assert first == second
    assert len(set(first)) == 3


def test_chat_stop_strings_grammars_and_scores(llm, capsys):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    plain, stopped, held = llm.chat(
        [question] * 3,
        [
            SamplingParams(temperature=0, max_tokens=40, prompt_logprobs=0),
            SamplingParams(temperature=0, stop="aris"),
            SamplingParams(temperature=0, structured_outputs={"choice": ["Rome", "Oslo"]}),
        ],
    )
    assert "3/3" in capsys.readouterr().err
    assert "Paris" in plain.outputs[0].text
    assert len(plain.prompt_logprobs) == len(plain.prompt_token_ids)
    assert (stopped.outputs[0].text, stopped.outputs[0].stop_reason) == (plain.outputs[0].text.split("aris")[0], "aris")
    assert held.outputs[0].text in ("Rome", "Oslo")


def test_a_bad_prompt_is_refused_before_anything_runs(llm):
    with pytest.raises(RequestError, match=r"maximum context length is 512.*prompts\[37\]"):
        run(llm, [*["fine"] * 37, [1] * 600, *["fine"] * 14])
    assert llm._engine.status().running == 0


ONE = SamplingParams(temperature=0, max_tokens=1)
HI = [{"role": "user", "content": "Hi"}]


def test_a_prompt_may_take_any_of_vllms_forms(llm):
    text = "The capital of France is"
    ids = llm.get_tokenizer().encode(text)
    results = [
        *run(llm, {"prompt_token_ids": ids}, ONE),
        *run(llm, {"prompt": text}, ONE),
        *run(llm, [TokensPrompt(prompt_token_ids=ids, prompt="mine"), text, ids], ONE),
        *llm.generate(prompts=[ids], sampling_params=ONE, lora_request=None, priority=[1], use_tqdm=False),
    ]
    assert [(each.prompt_token_ids, each.outputs[0].text) for each in results] == [(ids, " Paris")] * 6
    assert [each.prompt for each in results] == [None, text, "mine", text, None, None]
    assert [int(each.request_id) - int(results[0].request_id) for each in results] == list(range(6))
    assert all(each.finished and each.outputs[0].cumulative_logprob is None for each in results)


def test_prompts_share_a_cached_prefix_only_under_one_salt(llm):
    cached = [run(llm, {"prompt": PROMPT, "cache_salt": salt}, ONE)[0].num_cached_tokens for salt in "aba"]
    assert [count > 0 for count in cached] == [False, False, True]


def test_ids_and_logprobs_are_those_of_the_text_that_a_stop_leaves(llm):
    choice = StructuredOutputsParams(choice=["one two three"])
    params = SamplingParams(temperature=0, logprobs=0, stop=" two three", guided_decoding=choice, detokenize=True)
    (output,) = run(llm, "Count:", params)[0].outputs
    assert output.text == llm.get_tokenizer().decode(output.token_ids) == "one"
    scores = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    assert output.cumulative_logprob == sum(scores) < 0


def test_chat_takes_vllms_arguments_for_the_template(llm):
    def prompt(messages=HI, **options):
        (result,) = llm.chat(messages, ONE, use_tqdm=False, **options)
        assert result.prompt_token_ids == llm.get_tokenizer().encode(result.prompt)
        return result.prompt

    apply = llm.get_tokenizer().apply_chat_template
    assert prompt() == apply(HI, tokenize=False, add_generation_prompt=True)
    assert prompt(add_generation_prompt=False) == apply(HI, tokenize=False)
    begun = [*HI, {"role": "assistant", "content": "Well"}]
    assert prompt(begun, add_generation_prompt=False, continue_final_message=True).endswith("assistant\nWell")
    tools = [{"type": "function", "function": {"name": "weather"}}]
    assert '{"name": "weather"}' in prompt(tools=tools)
    template = "{{ mood }} {{ tools | map(attribute='function.name') | join }} {{ messages[0].content }} <tool_call>"
    assert (
        prompt(tools=tools, chat_template=template, chat_template_kwargs={"mood": "sad"})
        == "sad weather Hi <tool_call>"
    )


def test_what_a_script_does_to_its_tokenizer_and_its_defaults_stays_its_own(llm):
    assert len(llm.get_tokenizer()("a b c d", truncation=True, max_length=2).input_ids) == 2
    params = llm.get_default_sampling_params()
    params.max_tokens = 1
    (result,) = run(llm, "a b c d", params.clone())
    assert (len(result.prompt_token_ids), len(result.outputs[0].token_ids)) == (4, 1)
    assert llm.get_default_sampling_params().max_tokens is None


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("multi_modal_data", lambda llm: llm.generate({"prompt": "a", "multi_modal_data": {"image": 1}})),
        ("prompt_token_ids", lambda llm: llm.generate({})),
        ("lora_request", lambda llm: llm.generate("a", lora_request=1)),
        ("chat_template_content_format", lambda llm: llm.chat(HI, chat_template_content_format="openai")),
        (r"messages\[1\]", lambda llm: llm.chat([HI, [{"role": "user", "content": "a " * 600}]])),
        ("best_of", lambda llm: SamplingParams(best_of=2)),
        ("bad_words", lambda llm: SamplingParams(best_of=1, allowed_token_ids=None, bad_words=["a"])),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(llm, name, call):
    with pytest.raises(RequestError, match=name):
        call(llm)


@pytest.mark.slow
def test_an_llms_seed_repeats_a_script_whose_requests_have_none(tmp_path):
    save_llama(tmp_path, vocab_size=49152)
    copy_tokenizer(tmp_path)
    runs = []
    for _ in range(2):
        with LLM(model=tmp_path, seed=0, trust_remote_code=True, disable_log_stats=True, task="generate") as seeded:
            runs.append([each.outputs[0].token_ids for each in run(seeded, ["a", "a"], SamplingParams(max_tokens=4))])
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.slow
def test_a_killed_worker_costs_an_offline_run_nothing(tmp_path):
    save_llama(tmp_path, vocab_size=49152)
    copy_tokenizer(tmp_path)
    params = SamplingParams(seed=3, max_tokens=200, ignore_eos=True)
    with LLM(tmp_path, tensor_parallel_size=2) as parallel:
        expected = run(parallel, OTHERS, params)
        status = parallel._engine.status

        def kill():
            wait_for(lambda: status().running)
            os.kill(status().workers[1].pid, signal.SIGKILL)

        threading.Thread(target=kill).start()
        assert [each.outputs for each in run(parallel, OTHERS, params)] == [each.outputs for each in expected]
        assert [(each.rank, each.resumed) for each in status().recoveries] == [(1, 3)]
        pids = [worker.pid for worker in status().workers]
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)
    with pytest.raises(EngineError, match="closed"):
        run(parallel, "Hi")


def test_it_needs_none_of_the_servers_libraries():
    script = f"""
import sys
for name in ("ray", "starlette", "pydantic", "opentelemetry", "llguidance", "psutil"):
    sys.modules[name] = None
import rayllm
llm = rayllm.LLM({SMOL!r}, max_model_len=64)
print(llm.generate("The capital of France is", rayllm.SamplingParams(temperature=0, max_tokens=1))[0].outputs[0].text)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, " Paris\n"), done.stderr


@pytest.mark.parametrize(("module", "slow"), [("cli", "ray"), ("serve.replica.ray_executor", "ray.serve")])
def test_the_command_line_and_worker_actors_start_without_importing_serve(module, slow):
    subprocess.run(
        [sys.executable, "-c", f"import sys, rayllm.{module}; assert {slow!r} not in sys.modules"], check=True
    )


def test_adapters_images_and_embeddings(tmp_path):
    greedy = SamplingParams(temperature=0, max_tokens=8)
    with LLM(save_vision_model("Idefics3", tmp_path / "vision")) as llm:
        first, second = llm.chat([user(noise(seed), "What?") for seed in (0, 1)], greedy, use_tqdm=False)
        assert first.prompt_token_ids == second.prompt_token_ids
        assert first.outputs[0].text != second.outputs[0].text

    base = copy_tokenizer(save_llama(tmp_path / "base", vocab_size=49152))
    peft, lora = save_adapter(base, tmp_path / "adapter"), LoRARequest("tuned", 1, tmp_path / "adapter")
    with LLM(base, enable_lora=True) as llm:
        plain, tuned = llm.generate(["Once"] * 2, greedy, use_tqdm=False, lora_request=[None, lora])
    tokens = tuned.prompt_token_ids + tuned.outputs[0].token_ids
    assert oracle_logprobs(peft, tokens[:-1]).argmax(-1)[-8:].tolist() == tokens[-8:] != plain.outputs[0].token_ids

    with LLM(MINILM) as llm:
        texts = ["A cat sleeps.", "Interest rates rose."]
        query, *documents = (np.array(each.outputs.embedding) for each in llm.embed(["A kitten naps.", *texts]))
        scores = [each.outputs.score for each in llm.score("A kitten naps.", texts)]
        assert scores == pytest.approx([query @ each for each in documents], abs=1e-5)
        assert scores[0] > 0.5 > scores[1]
        with pytest.raises(RequestError, match="cannot generate"):
            llm.generate("Once")
