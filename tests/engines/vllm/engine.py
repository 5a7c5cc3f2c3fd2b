"""vLLM in this very process, for `test_inside.py`."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import types

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.platforms import current_platform
from vllm.v1.worker.gpu import cudagraph_utils
from vllm.v1.worker.gpu.warmup import warmup_kernels

from oscar_kv import OscarCache
from oscar_kv.cache.spec import CacheSpec
from oscar_kv.models import load_model
from tests.engines.sglang import servers
from tests.engines.sglang.servers import last_logprobs
from tests.engines.vllm.servers import CLOSE
from tests.tiny_models import random_profile, save_tiny_model

OPTIONS = {"kv_cache_dtype": "int2", "dtype": "float32", "kv_cache_memory_bytes": 2**23, "max_model_len": 2048}
OPTIONS |= {"max_num_batched_tokens": 2048, "max_num_seqs": 6, "enforce_eager": True, "disable_log_stats": False}
GRAPHS = {"enforce_eager": False, "kernel_config": {"enable_jit_warmup": False}}
GRAPHS["compilation_config"] = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
_TIPPED_BYTES = 8  # of a page's 1,792 or more


@dataclasses.dataclass
class Answer(servers.Answer):
    pages: dict = dataclasses.field(default_factory=dict)  # by layer, the engine's written pages [pages, bytes]
    spec: CacheSpec | None = None


class Tiny:
    """A tiny model on disk, with a random profile that the next engine will use."""

    def __init__(self, folder, monkeypatch, family, *, save=save_tiny_model, bits=2, **config):
        self.name = save(folder / "model", family, **config)
        self.model = load_model(self.name, dtype="float32", device="cpu")[0]
        if family == "gemma2":
            self.model.set_attn_implementation("eager")  # SDPA has no soft cap
        self.windows, self._monkeypatch = {}, monkeypatch
        self.profile, self._path = random_profile(self.model, bits=bits), folder / "profile"
        self.use(self.profile)
        monkeypatch.setenv("OSCAR_KV_PROFILE", str(self._path))

    def use(self, profile):
        self.profile = profile
        profile.save(self._path)

    def set_windows(self, sink, recent):
        self.windows = {"sink": sink, "recent": recent}
        self._monkeypatch.setenv("OSCAR_KV_SINK", str(sink))
        self._monkeypatch.setenv("OSCAR_KV_RECENT", str(recent))

    def keep_16_bits(self):
        """For a comparison with a reference that has no 8-bit windows."""
        self._monkeypatch.setenv("OSCAR_KV_WINDOW_BITS", "16")

    def expect(self, prompt, answer, *, earlier=(), chunks=(), compared=None, atol=CLOSE["atol"]):
        """The answer is `OscarCache`'s. A hit was on the prompt `earlier`; the prefill was cut at `chunks`.

        `compared` limits the check to so many of its first tokens.
        """
        rounds = answer.spec is not None and answer.spec.windows.bits == 8
        folds = rounds and answer.spec.folded  # 8-bit windows round the values as the projection gives them
        model = copy.deepcopy(self.model) if folds else self.model
        cache = OscarCache(model, self.profile, window_bits=8 if rounds else 16, fold_values=folds, **self.windows)

        def run(tokens):
            logprobs = last_logprobs(model, cache, tokens)
            for index, pages in answer.pages.items():
                _adopt_tipped_codes(cache._packed.stores[index], pages)
            return logprobs

        if answer.cached:  # the codes and the sink, and nothing of the recent window
            run(earlier[: answer.cached])
            layout = cache._packed.layout
            layout.sequences[:] = [dataclasses.replace(layout.sequences[0], exact_from=answer.cached)]
        for end in (*chunks, len(prompt)):
            steps = [run(prompt[cache.get_seq_length() : end])]
        steps += [run([token]) for token in answer.tokens[:-1]]
        expected = torch.stack(steps)[range(len(steps)), answer.tokens]
        torch.testing.assert_close(answer.logprobs[:compared], expected[:compared], atol=atol, rtol=0)


def _adopt_tipped_codes(store, pages):
    """Replace each page of `store` that is one of the engine's `pages` but for a few codes and its scales' last digits.

    Arithmetic in another order can tip a code, which moves a log-probability as far as a wrong window does.
    """

    def scales(page):
        sections = itertools.chain(*store.spec.sections(page[None]))
        return torch.cat([section.scales.flatten().float() for section in sections])

    for page in store.pool:
        differing, nearest = (pages != page).sum(1).min(0)
        if differing <= _TIPPED_BYTES and torch.allclose(scales(pages[nearest]), scales(page), rtol=2**-7):
            page.copy_(pages[nearest])


class Engine:
    def __init__(self, llm):
        self.llm, core = llm, llm.llm_engine.engine_core.engine_core
        self.scheduler, self.runner = core.scheduler, core.model_executor.driver_worker.model_runner
        self.pool = self.scheduler.kv_cache_manager.block_pool
        self.cache = getattr(self.runner.model_state, "cache", None)

    def warm_up(self):
        """What vLLM does on a GPU before it serves."""
        self.runner.capture_model()
        warmup_kernels(self.runner, self.runner.execute_model, self.runner.sample_tokens)

    def submit(self, prompts, count, salt=None, **options):
        counts = count if isinstance(count, list) else [count] * len(prompts)
        sampling = [SamplingParams(temperature=0, max_tokens=n, logprobs=0, ignore_eos=True) for n in counts]
        inputs = [{"prompt_token_ids": prompt} | ({"cache_salt": salt} if salt else {}) for prompt in prompts]
        self.llm.enqueue(inputs, sampling, use_tqdm=False, **options)

    def finish(self):
        answers, replies = [], self.llm.wait_for_completion(use_tqdm=False)
        stores = {} if self.cache is None else self.cache.stores
        pages = {index: store.pool[store.pool.any(1).bool()] for index, store in stores.items()}
        for reply in replies:
            (own,) = reply.outputs
            scores = [step[token].logprob for step, token in zip(own.logprobs, own.token_ids, strict=True)]
            facts = list(own.token_ids), torch.tensor(scores), reply.num_cached_tokens, 0
            answers.append(Answer(*facts, pages=pages, spec=self.cache and self.cache.spec))
        return answers

    def generate(self, prompts, count, **options):
        if self.cache is not None:
            self.spoil(block for block in self.pool.blocks[1:] if not (block.block_hash or block.ref_cnt))
        self.submit(prompts, count, **options)
        return self.finish()

    def spoil(self, blocks):
        """Fill our pages of these blocks with bytes that are not finite, so that a read of what nobody wrote shows."""
        self.cache.pool[self.runner.model_state.steps._pages([block.block_id for block in blocks])] = 255

    def counted(self, name):
        return sum(metric.value for metric in self.llm.get_metrics() if metric.name == f"vllm:{name}")


@contextlib.contextmanager
def engine(name, **options):
    try:
        llm = LLM(name, **OPTIONS | options)
        try:
            yield Engine(llm)
        finally:
            llm.llm_engine.engine_core.shutdown()
    finally:
        cleanup_dist_env_and_memory()


def imitate_graphs(monkeypatch):
    """A "graph" is the very call that would be captured. Like a real one, it sees only the buffers that it had then.

    Returns the list of the replays' shapes.
    """
    replays = []

    def capture(manager, create_forward, *_, **__):
        def replay(forward, shape):
            replays.append((shape.num_reqs, shape.uniform_token_count))
            forward(shape.cg_mode)

        for shapes in manager._capture_descs.values():
            for shape in shapes:
                (forward := create_forward(shape))(shape.cg_mode)
                manager.graphs[shape] = types.SimpleNamespace(replay=functools.partial(replay, forward, shape))
        manager._graphs_captured = True

    monkeypatch.setattr("vllm.v1.worker.gpu.model_runner.lock_workspace", lambda: None)
    monkeypatch.setattr(type(current_platform), "has_graphs", True)
    monkeypatch.setattr(cudagraph_utils.CudaGraphManager, "capture", torch.inference_mode()(capture))
    return replays
