"""The API for asyncio."""

import asyncio

import pytest

import qcompile

SAMPLED = {"temperature": 1, "ignore_eos": True}


def test_coroutines_share_steps_and_get_their_own_answers(tiny):
    async def streamed(seed):
        stream = tiny.stream("The", 30, seed=seed, **SAMPLED)
        pieces = [piece async for piece in stream]
        assert len(pieces) > 1 and "".join(pieces) == stream.result.text
        return stream.result

    async def answer_all():
        whole = [tiny.generate_async("The", 30, seed=seed, **SAMPLED) for seed in range(3)]
        return await asyncio.gather(*whole, streamed(3), streamed(4))

    expected = [tiny.generate("The", 30, seed=seed, **SAMPLED).tokens for seed in range(5)]
    for _ in range(2):  # Each has an event loop of its own.
        assert [result.tokens for result in asyncio.run(answer_all())] == expected


def test_cancelling_frees_the_pages(tiny):
    pool = tiny._instance.engine.pool

    async def cancel_midway():
        answer = asyncio.create_task(tiny.generate_async("The", 2000, **SAMPLED))
        while pool.available == pool.capacity:
            await asyncio.sleep(0)
        (job,) = tiny._instance.engine.scheduler.running
        answer.cancel()
        while pool.available < pool.capacity:
            await asyncio.sleep(0)
        return len(job.tokens)

    tiny.generate("The", 1)
    assert asyncio.run(cancel_midway()) < 1000


@pytest.mark.parametrize(("prompt", "cause"), [(["A", "B"], "one prompt"), ([512], "vocabulary")])
def test_a_bad_prompt(tiny, prompt, cause):
    with pytest.raises(qcompile.InputError, match=cause):
        asyncio.run(tiny.generate_async(prompt))
