"""Devices, whether a model fits one, and the size of the KV pool."""

import re
import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig

from inferq.protocol.worker_options import Stage, WorkerOptions
from tests.tiny_models import CONTEXT_LENGTH, save_tiny_model
from tests.worker.backends.direct import complete, make_backend
from tests.worker.engine.test_sampler import sample_as_a_gpu_without_triton
from tests.worker.engines import CPU
from worker.engine.sampling import sampler
from worker.engine.sequence import Sampling, Sequence
from worker.engine.startup import LIMITS
from worker.model import preparation
from worker.model.errors import LoadError, NotPaged
from worker.model.load import memory
from worker.model.load.devices import available_ram, choose_device
from worker.model.load.loading import load_model, span_of
from worker.model.load.memory import RankMemory, check_fits, count_parameters, pool_size
from worker.model.preparation import largest_step, prepare_runner
from worker.model.step import BLOCK_SIZE

GPU = torch.device("cuda:0")
MIB, GIB = 2**20, 2**30
LLAMA_2_7B = 6_738_415_616


def options(model="m", **given):
    return WorkerOptions(model=str(model), **given)


def fit(monkeypatch, free, device=CPU, dtype=torch.float32, **given):
    """Llama's default config is that of the 7B model: 25.1 GiB in float32."""
    monkeypatch.setattr(memory, "free_bytes", lambda _: free * GIB)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    config, chosen = AutoConfig.for_model("llama"), options(**given)
    check_fits(config, chosen, device, dtype, span_of(config, chosen))


def blocks(rank, device=GPU, **given):
    return pool_size(rank, MIB, 0, options(**given), device, torch.bfloat16).blocks


@pytest.mark.parametrize("stage", [None, Stage(1, 2), Stage(2, 2)])
@pytest.mark.parametrize("family", ["llama", "opt"])
def test_the_count_before_loading_is_the_count_after(tmp_path, family, stage):
    chosen = options(save_tiny_model(family, tmp_path), stage=stage)
    config = AutoConfig.from_pretrained(tmp_path)
    counted = count_parameters(config, chosen, span_of(config, chosen))
    assert counted == load_model(chosen, CPU).parameters


def test_published_sizes_are_counted_from_configs():
    assert count_parameters(AutoConfig.for_model("llama"), options(), None) == LLAMA_2_7B
    assert count_parameters(AutoConfig.for_model("t5"), options(), None) == 60_506_624


def test_a_model_too_large_for_this_machine_is_refused_from_its_config_alone(tmp_path):
    AutoConfig.for_model("llama", num_hidden_layers=2, intermediate_size=2**30).save_pretrained(
        tmp_path
    )
    with pytest.raises(LoadError, match=r"need 96 TiB in float32, but .* of RAM is available"):
        load_model(options(tmp_path, dtype="float32"), CPU)


@pytest.mark.parametrize(
    ("free", "given", "message", "remedies"),
    [
        (16, {}, "need 25.1 GiB in float32, but 16 GiB of RAM", "--quantize --dtype --stage"),
        (16, {"world_size": 2}, "need 25.1 GiB", "--dtype --stage"),
        (8, {"dtype": torch.bfloat16}, "need 12.55 GiB in bfloat16", "--quantize --stage"),
        (
            8,
            {"stage": Stage(1, 2)},
            "this stage's weights need 12.55 GiB",
            "--quantize --dtype --stage",
        ),
        (30, {"kv_cache_bytes": 3 * GIB, "world_size": 2}, "KV pool 6 GiB", "--kv-cache-size"),
        (16, {"device": GPU}, "cuda:0 has 16 GiB free", "--dtype --world-size --stage"),
        (8, {"device": GPU, "world_size": 2}, "12.55 GiB", "--dtype --world-size --stage"),
        (4, {"device": GPU, "world_size": 4}, "on each of 4 devices", "--dtype --stage"),
        (
            26,
            {"device": GPU},
            "0.9 allows 23.4 GiB",
            "--gpu-memory-utilization --dtype --world-size --stage",
        ),
    ],
)
def test_a_refusal_names_the_options_that_help(monkeypatch, free, given, message, remedies):
    with pytest.raises(LoadError, match=message) as refusal:
        fit(monkeypatch, free, **given)
    assert re.findall(r"--[a-z-]+", str(refusal.value).split("Try")[1]) == remedies.split()


@pytest.mark.parametrize(
    ("free", "given"),
    [
        (16, {"dtype": torch.bfloat16}),
        (16, {"stage": Stage(2, 2)}),
        (8, {"quantize": "int8"}),
        (16, {"device": GPU, "world_size": 2}),
        (26, {"device": GPU, "gpu_memory_utilization": 1}),
    ],
)
def test_those_options_do_help(monkeypatch, free, given):
    with pytest.raises(LoadError):
        fit(monkeypatch, free, given.get("device", CPU))
    fit(monkeypatch, free, **given)


@pytest.mark.parametrize(
    ("block_bytes", "state_bytes", "given", "expected"),
    [
        (MIB, 16 * MIB, {}, (512, 32)),
        (MIB, 16 * MIB, {"max_model_len": 128}, (208, 51)),
        (MIB, 16 * MIB, {"max_model_len": 31_712}, (992, 2)),
        (MIB // 16, 1024, {}, (16_376, 512)),
        (0, 16 * MIB, {}, (2**14, 64)),
        (0, 16 * MIB, {"max_model_len": 2**20}, (2**15 + 1, 64)),
    ],
)
def test_blocks_and_state_slots_share_the_pool(block_bytes, state_bytes, given, expected):
    rank, chosen = RankMemory(8 * GIB, GIB), options(kv_cache_bytes=GIB, **given)
    assert pool_size(rank, block_bytes, state_bytes, chosen, CPU, torch.float32) == expected


def test_a_pool_with_no_room_for_two_states_is_refused():
    rank, chosen = RankMemory(8 * GIB, GIB), options(kv_cache_bytes=30 * MIB)
    with pytest.raises(LoadError, match=f"--kv-cache-size must be at least {34 * MIB} bytes"):
        pool_size(rank, MIB, 16 * MIB, chosen, CPU, torch.float32)


def test_a_gpu_pool_gets_what_the_weights_and_a_step_leave_of_the_share():
    rank = RankMemory(free=64 * GIB, weights=16 * GIB, step=6 * GIB)
    assert blocks(rank) == (72 - 16 - 6) * 1024
    assert blocks(rank, gpu_memory_utilization=0.5) == (40 - 16 - 6) * 1024
    assert blocks(rank, kv_cache_bytes=60 * GIB) == 60 * 1024
    with pytest.raises(LoadError, match=r"needs 22 GiB.* allows 20 GiB. Try a higher --gpu"):
        blocks(rank, gpu_memory_utilization=0.25)
    with pytest.raises(LoadError, match=r"65 GiB, but cuda:0 has 64 GiB .* smaller --kv-cache"):
        blocks(rank, kv_cache_bytes=65 * GIB)


def test_a_cpu_pool_is_modest_unless_the_context_needs_more():
    rank = RankMemory(free=16 * GIB, weights=GIB)
    assert blocks(rank, CPU) == blocks(rank, CPU, max_model_len=100) == 1024
    assert blocks(rank, CPU, world_size=2) == 512
    assert blocks(rank, CPU, max_model_len=2000 * BLOCK_SIZE) == 2001
    assert blocks(RankMemory(free=500 * MIB, weights=GIB), CPU) == 400


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_context_too_long_for_the_device_is_told_the_longest_that_fits(device):
    rank = RankMemory(free=2 * GIB, weights=GIB)
    with pytest.raises(LoadError, match="for --max-model-len 1000000") as refusal:
        blocks(rank, device, max_model_len=10**6)
    longest = int(re.search(r"Try --max-model-len (\d+)", str(refusal.value))[1])
    assert blocks(rank, device, max_model_len=longest) > longest // BLOCK_SIZE
    with pytest.raises(LoadError):
        blocks(rank, device, max_model_len=longest + 1)


def test_max_model_len_is_honoured_or_refused(tiny_llama):
    with pytest.raises(LoadError, match=f"own limit is {CONTEXT_LENGTH}"):
        make_backend(tiny_llama, max_model_len=CONTEXT_LENGTH + 1)
    with pytest.raises(LoadError, match="len 100, --kv-cache-size must be at least") as refusal:
        make_backend(tiny_llama, max_model_len=100, kv_cache_bytes=2**16)
    least = int(str(refusal.value).split()[-2])
    backend = make_backend(tiny_llama, max_model_len=100, kv_cache_bytes=least)
    assert backend.details()["context_length"] == 100
    reply = complete(backend, prompt=[5] * 90, max_tokens=10, ignore_eos=True)
    assert reply["usage"]["total_tokens"] == 100


@pytest.mark.parametrize(
    ("error", "kind"),
    [(KeyError("x"), NotPaged), (torch.OutOfMemoryError(), LoadError), (LoadError(), LoadError)],
)
def test_only_a_fault_of_the_paged_path_asks_for_another(tiny_llama, monkeypatch, error, kind):
    def fail(*_):
        raise error

    monkeypatch.setattr(preparation.Runner, "logits", fail)
    with pytest.raises(LoadError) as raised:
        prepare_runner(load_model(options(tiny_llama), CPU), options(tiny_llama))
    assert raised.type is kind


@pytest.mark.parametrize("length", [None, 100])
def test_the_measured_step_is_the_engines_largest_and_runs(tmp_path, length):
    # OPT has a table of positions, which a step must not overrun.
    chosen = options(save_tiny_model("opt", tmp_path), dtype="float32", max_model_len=length)
    loaded, limits = load_model(chosen, CPU), LIMITS["cuda"]
    runner, step = prepare_runner(loaded, chosen), largest_step(loaded, chosen)
    runner.allocate(step.block_tables.shape[1])
    logits = runner.logits(step)
    assert logits.isfinite().all()
    measured = (len(step.tokens), len(logits), preparation.GPU_SEQUENCES)
    assert measured == (limits.step_tokens, limits.logit_rows, limits.sequences)


class PeakBytes(TorchDispatchMode):
    """Of the tensors that are alive together, among those that an operation has touched."""

    def __init__(self):
        super().__init__()
        self.peak, self._alive = 0, weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if isinstance(result := function(*args, **(kwargs or {})), torch.Tensor):
            self._alive[result.untyped_storage()] = result.untyped_storage().nbytes()
            self.peak = max(self.peak, sum(self._alive.values()))
        return result


def test_the_memory_left_for_sampling_holds_its_worst_case(monkeypatch):
    sample_as_a_gpu_without_triton(monkeypatch)
    settings = {"max_tokens": 9, "top_p": 0.01, "top_k": 3000, "min_p": 1e-9, "top_logprobs": 5}
    temperatures = [0, *[1] * 31]
    sequences = [
        Sequence([1], Sampling(temperature=temperature, **settings), choice)
        for choice, temperature in enumerate(temperatures)
    ]
    logits = torch.randn(len(sequences), 4000, generator=torch.Generator().manual_seed(0))
    with PeakBytes() as memory_use:
        sampler.extend(sequences, logits.clone())
    allowed = preparation.SAMPLING_BYTES
    assert allowed / 2 < memory_use.peak / logits.numel() <= allowed


@pytest.mark.parametrize(
    ("line", "folder", "files", "prefix", "unlimited"),
    [
        ("0::/job/step", "", ("memory.max", "memory.current"), "", "max"),
        (
            "4:memory:/job/step",
            "memory",
            ("memory.limit_in_bytes", "memory.usage_in_bytes"),
            "total_",
            2**63 - 4096,
        ),
    ],
)
def test_ram_is_counted_within_a_cgroup(tmp_path, line, folder, files, prefix, unlimited):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/meminfo").write_text("MemTotal:  9000 kB\nMemAvailable:    8000 kB\n")
    (tmp_path / "proc/self/cgroup").write_text(f"3:cpu,cpuacct:/\n{line}\n")
    assert available_ram(tmp_path) == 8000 * 1024
    for group, limit in (("job", 5000), ("job/step", unlimited)):
        (place := tmp_path / "sys/fs/cgroup" / folder / group).mkdir(parents=True)
        (place / files[0]).write_text(f"{limit}\n")
        (place / files[1]).write_text("3000\n")
        (place / "memory.stat").write_text(f"{prefix}inactive_file 700\n{prefix}active_file 40\n")
    assert available_ram(tmp_path) == 5000 - 3000 + 740


def test_a_device_is_checked_and_made_current(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert choose_device(options()) == CPU
    with pytest.raises(LoadError, match=r"--device is cuda, but .* no CUDA device"):
        choose_device(options(device="cuda"))
    with pytest.raises(LoadError, match="--gpu-memory-utilization cannot apply to a CPU"):
        choose_device(options(gpu_memory_utilization=0.9))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    chosen = [str(choose_device(options(device=name))) for name in ("cpu", "auto", "cuda:1")]
    assert (chosen, current) == (["cpu", "cuda:0", "cuda:1"], [0, 1])
    with pytest.raises(LoadError, match=r"sees cuda:0, cuda:1$"):
        choose_device(options(device="cuda:2"))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_gpu_is_filled_to_its_share_and_the_largest_step_stays_within_it(tmp_path):
    folder = save_tiny_model("llama", tmp_path, vocab_size=100_000)
    chosen = options(folder, device="cuda", gpu_memory_utilization=0.5)
    loaded = load_model(chosen, choose_device(chosen))
    share = 0.5 * (memory.free_bytes(GPU) + torch.cuda.memory_reserved(GPU))
    runner = prepare_runner(loaded, chosen)
    torch.cuda.reset_peak_memory_stats(GPU)
    logits = runner.run(largest_step(loaded, chosen))
    sampling = Sampling(max_tokens=9, temperature=1, top_p=0.5, top_logprobs=5)
    sequences = [Sequence([1], sampling, choice) for choice in range(LIMITS["cuda"].sequences)]
    with torch.inference_mode():
        sampler.extend(sequences, logits[: len(sequences)])
    assert 0.7 * share < torch.cuda.max_memory_allocated(GPU) <= share


@pytest.mark.parametrize(
    ("device", "given", "named"),
    [
        (CPU, {}, ["--quantize int8", "--engine llama.cpp"]),
        (CPU, {"quantize": "int8"}, ["--engine llama.cpp"]),
        (CPU, {"serve_layers": True}, []),
        (GPU, {}, ["--engine vllm"]),
    ],
)
def test_weights_that_leave_no_room_for_a_pool_are_told_of_smaller_ones(device, given, named):
    with pytest.raises(LoadError) as refusal:
        blocks(RankMemory(free=MIB, weights=GIB), device, **given)
    assert re.findall(r"--(?:quantize|engine) [\w.]*\w", str(refusal.value)) == named
