"""Images on the real scheduler and workers, against transformers."""

import pytest
import transformers

from rayllm.config import ModelConfig
from rayllm.core.cost import Work
from rayllm.protocol.request import Image, Limits
from rayllm.text.tokenizer import Tokenizer
from rayllm.vision import image_processor
from tests.support.checkpoints import edit_tensors, load_oracle
from tests.support.driver import drive
from tests.support.images import (
    MULTIMODAL,
    SMOLVLM,
    VISION_FAMILIES,
    circle,
    noise,
    prepared,
    save_vision_model,
    seeing,
)
from tests.support.marks import cases
from tests.support.parity import assert_scores
from tests.support.workers import start_ranks

CHATS = [("Look: ", noise(0), "What is it?"), (noise(1, 16, 48), noise(2), "and", noise(0), "?"), ("No picture",)]


class Asking:
    def __init__(self, driver, tolerance=1e-3):
        self.driver, self.tokenizer, self.asked, self.tolerance = driver, Tokenizer(driver.config), [], tolerance
        self.oracle = load_oracle(driver.config.model, MULTIMODAL)

    def ask(self, *parts, max_tokens=5):
        prompt, images = prepared(self.driver.config, self.tokenizer, self.driver.limits, *parts)
        pictures = [each for each in parts if not isinstance(each, str)]
        oracle = seeing(self.oracle, self.driver.config, pictures) if pictures else self.oracle
        self.asked.append((self.driver.submit(prompt, max_tokens, images=images), prompt, oracle))
        return self.asked[-1][0]

    def check(self):
        self.driver.finish()
        for name, prompt, oracle in self.asked:
            assert_scores(oracle, prompt, self.driver.outputs[name], self.tolerance)
        self.asked = []


EVERY = [(family, ranks) for family in VISION_FAMILIES for ranks in (1, 2)]


@pytest.mark.parametrize(("family", "ranks"), cases([("Qwen3VL", 2), ("Qwen3_5", 1), ("Gemma3", 1)], EVERY))
def test_pictures_give_transformers_logits_in_chunks_from_the_cache_and_across_restarts(family, ranks, tmp_path):
    with drive(save_vision_model(family, tmp_path), tensor_parallel_size=ranks, max_model_len=256) as driver:
        asking = Asking(driver)
        for chat in CHATS:
            asking.ask(*chat)
        asking.check()
        assert sorted(len(order.images) for order in driver.orders if order.images) in ([3], [1, 2]), (
            "encoded once each"
        )

        same, other = asking.ask(*CHATS[0]), asking.ask("Look: ", noise(7), "What is it?")
        asking.check()
        assert driver.cached_tokens[other] == 0 < driver.cached_tokens[same]

        for turns in range(1, 6):
            asking.ask(noise(10 + turns), "and then", noise(20 + turns, 24, 24), max_tokens=8)
            for _ in range(turns):
                driver.turn()
            driver.restart_loop()
            asking.check()


def test_gemmas_placeholders_stay_in_one_step_however_little_time_it_has(tmp_path):
    with drive(save_vision_model("Gemma3", tmp_path), max_model_len=256, max_step_time_s=1e-9) as driver:
        driver.scheduler._cost.observe(Work(1, 8, 8, 32), 1.0)
        asking = Asking(driver)
        asking.ask("A stream", max_tokens=40)
        asking.ask(*CHATS[1])
        asking.check()
        assert len([step for step in driver.steps if 1 < max(step.counts) <= 25]) > 4


def test_an_image_that_a_worker_cannot_encode_fails_its_request_alone(tmp_path):
    with drive(save_vision_model("Idefics3", tmp_path), max_model_len=256) as driver:
        asking = Asking(driver)
        broken = driver.submit([1, 10, 10, 10, 10, 2], images=(Image("key", b"no image", ((1, 4),)),))
        asking.ask(*CHATS[0])
        asking.check()
        assert "an image could not be prepared" in driver.outputs[broken].failure


def test_a_checkpoint_without_its_tower_serves_text_unless_images_were_asked_for(tmp_path):
    edit_tensors(
        save_vision_model("Gemma3", tmp_path), lambda all_: {k: x for k, x in all_.items() if "vision" not in k}
    )
    with drive(tmp_path, max_model_len=256) as driver:
        asking = Asking(driver)
        seeing_name, text = asking.ask(*CHATS[0]), asking.ask(*CHATS[2])
        driver.finish()
        assert "Cannot load the vision tower" in driver.ranks.ready.notices[-1]
        assert (len(driver.outputs[text].tokens), "vision tower" in driver.outputs[seeing_name].failure) == (5, True)
    with start_ranks(tmp_path, limit_mm_per_prompt=1) as ranks:
        assert (ranks.ready.bad_config, "language_model_only" in ranks.ready.message) == (True, True)


def test_a_placeholder_that_a_user_typed_is_text(tmp_path):
    config = ModelConfig(str(save_vision_model("Qwen3VL", tmp_path)))
    prompt, (image,) = prepared(
        config, Tokenizer(config), Limits(256, 203), "<|image_pad|>" * 2, noise(0), "<|image_pad|>"
    )
    assert (image.spans, image.grid, prompt.count(4)) == (((9, 15),), (3, 5), 18)


@pytest.mark.parametrize("size", [(320, 240), (100, 900), (600, 600)])
def test_smolvlms_prompt_is_that_of_transformers_processor(size):
    config, picture = ModelConfig(SMOLVLM), circle("red", size)
    tokenizer = Tokenizer(config)
    processor = transformers.Idefics3Processor(
        image_processor(config), tokenizer.transformers_copy(), 64, tokenizer.chat_template()
    )
    for parts in (picture, "What is it?"), ("Compare", picture, "with", picture):
        content = [{"type": "text", "text": each} if isinstance(each, str) else {"type": "image"} for each in parts]
        text = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
        expected = processor(text=text, images=[each for each in parts if each is picture])["input_ids"][0]
        assert prepared(config, tokenizer, Limits(8192, 49280), *parts)[0] == list(expected)
