"""Running a job: one request to the generator for each reply, and their tokens turned into events."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace

from ds4serve.api.errors import ApiError
from ds4serve.api.generator import TokenGenerator
from ds4serve.api.job import Event, Finish, Job
from ds4serve.api.ticket import Ticket
from ds4serve.chat.reply import Reply
from ds4serve.chat.tokenizer import Tokenizer
from ds4serve.engine.request import Logprob, Request


def run_job(job: Job, generator: TokenGenerator, tokenizer: Tokenizer, ticket: Ticket) -> AsyncGenerator[Event, None]:
    """The events of all replies. If one fails, all do. Closing the stream stops all work."""
    if job.replies == 1:
        return _run_reply(job, 0, generator, tokenizer, ticket)
    return _run_replies(job, generator, tokenizer, ticket)


def _request(job: Job, index: int, context: int) -> Request:
    prompt = job.prompts[index // job.n]
    room = context - len(prompt.tokens)
    return Request(
        id=f"{job.id}-{index}",
        prompt=prompt.tokens,
        max_tokens=room if job.max_tokens is None else min(job.max_tokens, room),
        sampling=replace(job.sampling, choice=index % job.n),
        stop_tokens=job.stop_tokens,
        top_logprobs=job.top_logprobs,
        score_prompt=job.score_prompt,
        cache_salt=job.cache_salt,
        snapshot_positions=prompt.snapshot_positions,
    )


async def _run_reply(
    job: Job, index: int, generator: TokenGenerator, tokenizer: Tokenizer, ticket: Ticket
) -> AsyncGenerator[Event, None]:
    reply = Reply(tokenizer, job.stops, job.prompts[index // job.n].reasoning_end)
    prompt_logprobs: tuple[Logprob, ...] = ()
    async with aclosing(generator.generate(_request(job, index, generator.context), ticket)) as updates:
        async for update in updates:
            prompt_logprobs += update.prompt_logprobs
            used = 0  # tokens past a stop string don't count, so that how they were batched doesn't show
            while used < len(update.tokens) and not reply.stopped:
                reply.push(update.tokens[used])
                used += 1
            finish: Finish | None = None
            if update.finish == "stop" or update.finish == "length":
                reply.close()
                finish = update.finish
            if reply.stopped:
                finish = "stop"
            if update.finish == "error" and not finish:
                raise ApiError(update.error or "the replica failed", status=500)
            if not used and not finish:
                yield Event(index)
                continue
            reasoning, text = reply.take()
            tokens, logprobs = update.tokens[:used], update.logprobs[:used]
            event = Event(index, text, reasoning, tokens, logprobs, prompt_logprobs, update.cached_tokens, finish)
            if finish:
                break
            prompt_logprobs = ()
            yield event
        else:
            raise ApiError("the replica stopped before the reply was finished", status=500)
    yield event  # only now, so that a slow client doesn't keep a stopped sequence running


async def _run_replies(
    job: Job, generator: TokenGenerator, tokenizer: Tokenizer, ticket: Ticket
) -> AsyncGenerator[Event, None]:
    """Run at most a batch of replies at a time, so that other clients queue behind those and not behind all."""
    width = min(job.replies, generator.batched_session)
    events: asyncio.Queue[Event | Exception] = asyncio.Queue(width)
    prefilled = [asyncio.Event() for _ in job.prompts]

    async def work(indices: Iterator[int]) -> None:
        try:
            for index in indices:
                if index % job.n:  # let the first choice put the prompt in the prefix cache
                    await prefilled[index // job.n].wait()
                async with aclosing(_run_reply(job, index, generator, tokenizer, ticket)) as reply:
                    async for event in reply:
                        if event.tokens or event.finish:
                            prefilled[index // job.n].set()
                        await events.put(event)
        except Exception as error:
            await events.put(error)

    unstarted = iter(range(job.replies))
    workers = [asyncio.create_task(work(unstarted)) for _ in range(width)]
    try:
        unfinished = job.replies
        while unfinished:
            event = await events.get()
            if isinstance(event, Exception):
                raise event
            unfinished -= event.finish is not None
            yield event
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)
