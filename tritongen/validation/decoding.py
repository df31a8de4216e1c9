"""Runs a decoder as its clients do: a prompt with an empty cache, then a token at a time on its own cache."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from tritongen import progress
from tritongen.accuracy.judge import Judge
from tritongen.data.arrays import Array, Feed, is_float, shapes_of
from tritongen.errors import BadInput
from tritongen.inference.loaded import LoadedModel
from tritongen.records.interface import Decoder
from tritongen.records.results import Check
from tritongen.server.client import RequestFailed
from tritongen.validation.comparing import Comparer
from tritongen.validation.failures import Failure
from tritongen.validation.oracle import Oracle

FIRST_STEP = "first step"
LATER_STEPS = "later steps"
_PROMPT_TOKENS = 8
_STEPS = 16
_ROWS = 2


class DecodingChecks:
    def __init__(self, loaded: LoadedModel, oracle: Oracle, comparer: Comparer, decoder: Decoder) -> None:
        self._loaded = loaded
        self._oracle = oracle
        self._comparer = comparer
        self._decoder = decoder
        self._request_inputs = loaded.request_inputs
        self._rows = min(_ROWS, loaded.request_inputs.usual_rows)
        self._cache, self._axis = next(iter(decoder.cache_axes.items()))
        self._unchanging: Feed = {}
        self._exchanges: list[Failure] = []
        self._simulated_steps: list[Feed | None] = []

    def run(self) -> Iterator[Check]:
        profiles, tokens = self._request_inputs.profiles, self._decoder.tokens
        first = min(range(len(profiles)), key=lambda index: profiles[index][self._cache].min[self._axis])
        low, high = (self._request_inputs.shapes(self._rows, end, first) for end in ("min", "max"))
        past = low[self._cache][self._axis]
        prompt = max(low[tokens][1], min(high[tokens][1], _PROMPT_TOKENS))
        with progress.step(f"Validating {self._loaded.subject.title}: decoding"):
            try:
                yield from self._decode(self._request(past, prompt, first, seed=0), past, first)
            except BadInput as error:
                yield Check(name=LATER_STEPS, status="inconclusive", detail=error.finding.message)

    def _decode(self, feed: Feed, past: int, profile: int) -> Iterator[Check]:
        """Decode step by step, and yield the checks.

        The server gets its own cache back, so that an error in it grows. Both sides get the reference's tokens.
        """
        decoder, exchanges = self._decoder, self._exchanges
        served_feed = feed
        fewest_tokens = min(sizes[decoder.tokens].min[1] for sizes in self._request_inputs.profiles)
        if past:
            yield Check(name=FIRST_STEP, status="not run", detail=f"Its cache is at least {past} long.")
        while len(exchanges) <= _STEPS and (not exchanges or self._fits(feed)):
            name = LATER_STEPS if exchanges or past else FIRST_STEP
            expected = self._oracle.answer(feed)
            try:
                found = self._comparer.reply(self._loaded.infer(served_feed), expected)
            except RequestFailed as error:
                yield self._comparer.refused(name, error, Failure(served_feed, {}, expected))
                return
            exchanges.append(Failure(served_feed, found, expected))
            if name == FIRST_STEP:
                yield self._judged(name, exchanges, f"a prompt of {feed[decoder.tokens].shape[1]}, with an empty cache")
                for cache, output in decoder.encoder_caches.items():
                    self._unchanging[cache] = expected[output] if expected[output].size else feed[cache]
            length = expected[decoder.caches[self._cache]].shape[self._axis]
            feed = self._request(length, fewest_tokens, profile, len(exchanges)) | self._caches(expected)
            feed[decoder.tokens] = self._chosen(expected, feed[decoder.tokens])
            served_feed = self._with_caches(feed, found)
        later = exchanges[:] if past else exchanges[1:]
        if later:
            yield self._judged(LATER_STEPS, later, f"{len(later)} steps, each on the cache that the server gave back")
        else:
            yield Check(name=LATER_STEPS, status="not run", detail="Its shapes allow no cache as long as the prompt.")

    def _request(self, past: int, new: int, profile: int, seed: int) -> Feed:
        decoder, shapes = self._decoder, self._request_inputs.shapes(self._rows, "opt", profile)
        places = {name: (axis, past) for name, axis in decoder.cache_axes.items()} | {decoder.tokens: (1, new)}
        if decoder.positions and len(shapes[decoder.positions]) > 1:
            places[decoder.positions] = len(shapes[decoder.positions]) - 1, new
        for name, (axis, size) in places.items():
            shapes[name] = (*shapes[name][:axis], size, *shapes[name][axis + 1 :])
        feed = self._request_inputs.at(shapes, 60 + seed)
        changing = {decoder.tokens, decoder.mask, decoder.positions, decoder.switch, *decoder.caches}
        for name in feed.keys() - changing:  # What an encoder gave stays the same from step to step.
            feed[name] = self._unchanging.setdefault(name, feed[name])
        if decoder.mask and (feed[decoder.mask].dtype.kind in "iub" or feed[decoder.mask].ndim == 2):
            feed[decoder.mask] = np.ones_like(feed[decoder.mask])
        if decoder.positions:
            positions = feed[decoder.positions]
            feed[decoder.positions] = np.zeros_like(positions) + np.arange(
                past, past + positions.shape[-1], dtype=positions.dtype
            )
        if decoder.switch:
            feed[decoder.switch] = np.full_like(feed[decoder.switch], past > 0)
        return feed

    def _caches(self, outputs: Feed) -> Feed:
        return {name: outputs[output] for name, output in self._decoder.caches.items() if output in outputs}

    def _with_caches(self, feed: Feed, outputs: Feed) -> Feed:
        """Return the request with the caches among `outputs` in place of its own, where their shapes fit."""
        return feed | {name: array for name, array in self._caches(outputs).items() if array.shape == feed[name].shape}

    def _chosen(self, outputs: Feed, tokens: Array) -> Array:
        """Return the likeliest next tokens, if the model scores every token that it takes. Otherwise, `tokens`."""
        interface = self._loaded.subject.interface
        rule = interface.values.get(self._decoder.tokens) if interface else None
        if rule and rule.kind == "integers" and tokens.shape[1:] == (1,):
            for scores in outputs.values():
                if scores.ndim == 3 and is_float(scores) and scores.shape[-1] == rule.high + 1:
                    return np.asarray(scores[:, -1:].argmax(-1), tokens.dtype)
        return tokens

    def _fits(self, feed: Feed) -> bool:
        return any(
            all(
                low <= size <= high
                for name, shape in shapes_of(feed).items()
                for low, size, high in list(zip(profile[name].min, shape, profile[name].max, strict=True))[1:]
            )
            for profile in self._request_inputs.profiles
        )

    def _simulated(self, last: Failure) -> Feed | None:
        """Simulate the steps up to this one, each on the simulation's own cache, as the server got its own."""
        answer: Feed | None = {}
        for index, exchange in enumerate(self._exchanges):
            if index == len(self._simulated_steps):
                self._simulated_steps.append(self._oracle.simulate(self._with_caches(exchange.feed, answer or {})))
            answer = self._simulated_steps[index]
            if exchange is last:
                break
        return answer

    def _judged(self, name: str, exchanges: list[Failure], what: str) -> Check:
        """Judge the steps without the first check's statistics, since a real cache is unlike a generated one."""
        judge = Judge(self._loaded.outputs, self._loaded.limits)
        for exchange in exchanges:
            judge.add(exchange.feed, exchange.found, exchange.expected, partial(self._simulated, exchange))
        rows = judge.samples // len(exchanges)
        check = self._comparer.result(name, judge, lambda sample: exchanges[sample // rows])
        return check.updated(detail=f"{what}; {check.detail}")
