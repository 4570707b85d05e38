"""The examples: the engine against a dense forward pass, recorded K and V, and the commands."""

import collections
import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import dense_llama
import jax
import numpy as np
import pytest
import reference
from helpers import assert_bytes, assert_same, needs_barriers, to_cache
from reference import BF16, Spec, Twin

import jaxkv

sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))

import generate
import kv_quality
from serving import checkpoint, engine
from serving.kv_formats import KV_FORMATS
from serving.llama import random_llama
from serving.scheduler import Limits, Plan, Scheduler
from serving.tokenizer import ByteTokenizer


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(scope="module")
def real_model():
    hub = pytest.importorskip("huggingface_hub")
    name = checkpoint.DEFAULT_MODEL
    try:
        if not hub.try_to_load_from_cache(name, "model.safetensors"):
            hub.model_info(name, timeout=10)  # a download would wait for ever on a silent network
        checkpoint.fetch(name, "model*.safetensors")
    except Exception as error:  # the kinds depend on the Hub client's HTTP library
        pytest.skip(f"cannot download {name}: {error}")
    return name


def serve(server, prompts, max_tokens):
    """Runs the engine to the end, and returns the sequences and each step's plan."""
    sequences, plans = [server.add(prompt, max_tokens) for prompt in prompts], []
    while server.scheduler.num_unfinished:
        plans.append(server.step())
    return sequences, plans


def assert_dense_tokens(model, sequences):
    """Each token is the dense model's choice after those before it, so greedy decoding agrees."""
    model = jax.device_get(model)
    for sequence in sequences:
        logits, _ = dense_llama.forward(model, sequence.tokens[:-1])
        assert sequence.completion == logits[sequence.prompt_length - 1 :].argmax(-1).tolist()


def compilations(caplog):
    return collections.Counter(re.findall(r"Compiling jit\((\w+)\)", caplog.text))


@pytest.mark.parametrize("weights", ["random", "real"])
def test_engine_equals_a_dense_pass_and_compiles_two_sizes(weights, request, caplog):
    if weights == "real":
        model, tokenizer = checkpoint.load(request.getfixturevalue("real_model"), np.float32)
        texts, max_tokens, limits = generate.PROMPTS[:4], 12, Limits(21, 14, 4, 3, (34,), 42)
    else:
        model, tokenizer = random_llama(np.float32), ByteTokenizer()
        texts, max_tokens, limits = generate.PROMPTS, 48, Limits(15, 8, num_host_blocks=32)
    engine.step.clear_cache()
    server = engine.Engine(model, limits)
    with jax.log_compiles():
        sequences, plans = serve(server, map(tokenizer.encode_chat, texts), max_tokens)
    assert compilations(caplog)["step"] == 2
    sizes = [[len(row.positions) for row in plan.rows] for plan in plans if plan.rows]
    assert any(min(counts) == 1 < max(counts) for counts in sizes)
    assert any(sum(count > 1 for count in counts) == 2 for counts in sizes)
    stats = server.scheduler.stats
    assert stats.reused and stats.offloaded and stats.restored
    assert any(plan.rows and plan.offload[0] and plan.restore[0] for plan in plans)
    assert_dense_tokens(model, sequences)
    if weights == "real":
        assert tokenizer.decode(sequences[3].completion) == "The capital of France is Paris."


def test_each_size_compiles_once_and_no_block_is_reused_unless_asked(caplog):
    model, limits = random_llama(np.float32), Limits(16, 8, mixed_sizes=(8, 36))
    server = engine.Engine(model, limits, reuse=False)
    engine.step.clear_cache()
    with jax.log_compiles():
        server.warm_up()
        sequences, _ = serve(server, [list(range(39))] * 2, 3)
    assert compilations(caplog)["step"] == 3
    assert (server.scheduler.stats.prefilled, server.scheduler.stats.reused) == (78, 0)
    assert_dense_tokens(model, sequences)
    with pytest.raises(ValueError, match="mixed_sizes must all exceed batch_size 4"):
        Limits(16, 8, mixed_sizes=(4, 36))
    with pytest.raises(ValueError, match="max_prompts must be at least 1"):
        Limits(16, 8, max_prompts=0)


@needs_barriers
def test_engine_steps_are_in_place():
    server = engine.Engine(random_llama(np.float32), Limits(64, 4, num_host_blocks=16))
    batch = engine.Batch.of(Plan(), server.limits, 36)
    jaxkv.testing.assert_in_place(engine.step, server.cache, server.host, server.model, batch)


def test_a_later_engine_loads_the_blocks_that_its_prompts_begin_with(tmp_path, caplog):
    model, limits, text = random_llama(np.float32), Limits(16, 8), list(range(100))
    serve(engine.Engine(model, limits, folder=tmp_path), [text[:70]], 1)
    engine.step.clear_cache()
    assert len(list(tmp_path.iterdir())) == 4

    # One that ends with a block, the same one, a longer one, and one that differs from the start.
    prompts = [text[:32], text[:70], text, text[1:40]]
    with jax.log_compiles():
        for prompt, first in zip(prompts, [16, 64, 64, 0]):
            server = engine.Engine(model, limits, folder=tmp_path)
            sequences, plans = serve(server, [prompt], 8)
            assert min(row.positions.start for plan in plans for row in plan.rows) == first
            assert_dense_tokens(model, sequences)
    assert compilations(caplog)["step"] == 2

    # A block that is already in the pool is not read again.
    server = engine.Engine(model, dataclasses.replace(limits, max_prompts=1), folder=tmp_path)
    assert_dense_tokens(model, serve(server, prompts, 20)[0])
    assert server.scheduler.stats.loaded == 1 + 2 + 2 + 2

    tuned = dataclasses.replace(model, embedding=model.embedding.at[3, 5].add(1))
    assert engine.Engine(tuned, limits, folder=tmp_path).add(text, 1).num_saved == 0
    assert engine.Engine(model, limits, BF16, folder=tmp_path).add(text, 1).num_saved == 0


def test_a_recycled_block_forgets_its_scale():
    model, limits = random_llama(np.float32), Limits(3, 3)
    loud = dataclasses.replace(model, layers=model.layers | {"v": model.layers["v"] * 1000})
    fresh, used = (engine.Engine(x, limits, KV_FORMATS["int8-block"]) for x in (model, loud))
    serve(used, [[255] * 40], 8)
    used.model = model
    tokens = [serve(x, [list(range(20))], 28)[0][0].tokens for x in (fresh, used)]
    assert tokens[0] == tokens[1]


@pytest.mark.parametrize("seed", range(4))
def test_scheduler_never_loses_a_token_or_a_block(seed):
    """Plays random plans on pools whose entries name the prefix that was cached there."""
    rng, totals = np.random.default_rng(seed), collections.Counter()
    for _ in range(50):
        size, batch_size, chunk_size, prompts = rng.integers(1, 6, 4).tolist()
        width = -(-24 // size)
        blocks, host_blocks = width + int(rng.integers(width)), int(rng.integers(3)) * width
        sizes = batch_size + 1, batch_size + chunk_size
        limits = Limits(blocks, width, size, batch_size, sizes, host_blocks, prompts)
        scheduler = Scheduler(limits, stop_tokens=(9,), reuse=rng.random() < 0.9)
        for _ in range(8):
            prompt = rng.integers(2, size=rng.integers(1, 13)).tolist()
            scheduler.add(prompt, 12, int(rng.integers(len(prompt))) // size * size)
        device = np.full((limits.num_blocks, size), None)
        host = np.full((limits.num_host_blocks, size), None)
        for _ in range(8 * 24 * 4):
            plan = scheduler.plan()
            assert plan.rows or plan.restore[0] or plan.loads
            counts = [len(row.positions) for row in plan.rows]
            chunks = sum(count > 1 for count in counts)
            assert chunks <= prompts
            totals.update(steps_with_several_chunks=chunks > 1)
            batch = engine.Batch.of(plan, limits, limits.step_size(counts))
            assert {x.shape[-1] for x in batch[-3:]} == {limits.max_new_blocks}
            move(device, host, batch.offload)
            device[batch.zero[batch.zero >= 0]] = None
            write_and_check(device, plan.rows)
            move(host, device, batch.restore)
            write_and_check(device, plan.loads)
            scheduler.finish(plan, rng.integers(10, size=len(plan.rows)).tolist())
            if not scheduler.num_unfinished:
                break
        assert (scheduler.num_unfinished, scheduler.pool.num_free) == (0, len(device))
        assert scheduler.reuse or not scheduler.stats.reused
        totals.update(vars(scheduler.stats))
    assert all(totals.values())


def move(source, target, blocks):
    sources, destinations = blocks[:, blocks[0] >= 0]
    target[destinations] = source[sources]


def write_and_check(device, rows):
    size = device.shape[1]
    for sequence, positions, table in rows:
        for p in positions:
            device[table[p // size], p % size] = str(sequence.tokens[: p + 1])
    for sequence, positions, table in rows:
        expected = [str(sequence.tokens[: p + 1]) for p in range(positions.stop)]
        assert device[table].ravel()[: positions.stop].tolist() == expected


@pytest.mark.parametrize("format", ["bf16", "e4m3/head", "e5m2/token", "int8/block"])
def test_replay_of_recorded_keys_and_values(format):
    """Stores a prompt, forks its last block, decodes, parks it on the host, and reads it back."""
    with np.load(Path(__file__).parents[1] / "data" / "smollm2_kv.npz") as file:
        query, key, value = (file[name].view(BF16) for name in ["query", "key", "value"])
    L, length, H, D = key.shape
    twin = Twin(Spec(format, S=16, H=H, D=D, L=L), 14)
    if twin.spec.static:
        for scales, x in zip(twin.scales, (key, value), strict=True):
            scales[:, 0, 0, :, 0] = np.abs(x.astype(np.float32)).max(axis=(1, 3)) / 448
    cache = to_cache(twin)
    host = jaxkv.allocate_like(cache, 8, memory="pinned_host", layout=jaxkv.layouts.PAGE_MAJOR)
    prompt, forked, restored = [9, 2, 7, 0, 4, 11], [9, 2, 7, 0, 4, 5], [13, 1, 3, 12, 6, 8]
    parked = [3, 0, 7, 1, 6, 2]
    store = jax.jit(jaxkv.store, donate_argnums=0)

    def append(cache, table, positions):
        slots = reference.slots_for([table], [positions], 16)[0]
        for layer in range(L):
            rows = key[layer, positions], value[layer, positions]
            cache = store(cache, slots, *rows, layer=layer)
            reference.store(twin, slots, *rows, layer=layer)
        return cache

    cache = append(cache, prompt, np.arange(length - 4))
    cache = jaxkv.copy_blocks(cache, prompt[-1:], forked[-1:])
    reference.copy_blocks(twin, prompt[-1:], forked[-1:])
    for position in range(length - 4, length):
        cache = append(cache, forked, [position])
    cache, host, _ = jaxkv.with_transfers(
        lambda cache: (jaxkv.zero_blocks(cache, forked), None),
        cache,
        host,
        offload=(forked, parked),
    )
    cache = jaxkv.transfer_blocks(host, cache, parked, restored)
    reference.copy_blocks(twin, forked, restored)
    reference.zero_blocks(twin, forked)
    assert_same(cache, twin)

    slots = reference.slots_for([restored], [np.arange(length)], 16)[0]
    for layer in range(L):
        loaded = jaxkv.load(cache, slots, layer=layer)
        assert_bytes(loaded, reference.load(twin, slots, layer=layer))
        for actual, recorded in zip(loaded, (key[layer], value[layer]), strict=True):
            assert relative_error(actual, recorded) <= (0 if format == "bf16" else 0.07)
        exact = reference.load(twin, slots, layer=layer, dtype=np.float32)
        expected = dense_llama.attention(query[layer].astype(np.float64), *exact)
        actual = jaxkv.attend(query[layer][None], cache, [restored], [length], layer=layer)
        assert relative_error(actual[0], expected) < 1e-2


def relative_error(actual, expected):
    actual, expected = np.asarray(actual).astype(float), expected.astype(float)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


@pytest.mark.parametrize("options", [[], ["--kv-format=e4m3-head", "--dtype=bfloat16"]], ids=str)
def test_generate_with_random_weights(options, capsys):
    generate.main(["--random-weights", *options])
    out = capsys.readouterr().out
    assert all(f"> {prompt}\n" in out for prompt in generate.PROMPTS)
    assert re.search(r"288 tokens, [\d.]+ tokens/s", out)
    counts = re.search(r"(\d+) reused, (\d+) offloaded, (\d+) restored", out)
    assert all(map(int, counts.groups()))


@pytest.mark.parametrize(
    "options", [["--dtype=float32"], ["--kv-format=e4m3-head", "--dtype=bfloat16"]], ids=str
)
def test_a_second_run_skips_the_prefill_of_saved_prompts(options, tmp_path, capsys):
    arguments = ["--random-weights", f"--saved-prompts={tmp_path / 'kv'}", *options]
    texts, prefilled = [], []
    for _ in range(2):
        generate.main(arguments)
        out = capsys.readouterr().out
        texts.append(out[: out.index("\n288 tokens")])
        prefilled.append(int(re.search(r"Prefilled (\d+) of", out)[1]))
    # In bfloat16 on a GPU, other batches can round a close choice the other way.
    if "--dtype=float32" in options or jax.default_backend() == "cpu":
        assert texts[0] == texts[1]
    prompts = map(ByteTokenizer().encode_chat, generate.PROMPTS)
    assert prefilled[1] == sum((len(prompt) - 1) % 16 + 1 for prompt in prompts) < prefilled[0]

    for path in (tmp_path / "kv").iterdir():
        path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(SystemExit, match=r"error: .*\.safetensors"):
        generate.main(arguments)


def test_generate_from_a_folder(real_model, capsys):
    folder = checkpoint.fetch(real_model, "*.json")
    prompt = "--prompt=What is the capital of France?"
    generate.main([f"--model={folder}", prompt, "--max-tokens=7", "--kv-format=int8-block"])
    assert "\nThe capital of France is Paris.\n" in capsys.readouterr().out


def test_generate_explains_a_pool_that_is_too_small():
    with pytest.raises(SystemExit, match="need 7 blocks, but a sequence can have 3"):
        generate.main(["--random-weights", "--blocks=3"])


def test_kv_quality_ranks_formats(capsys):
    formats = [f"--kv-format={name}" for name in ["int8-block", "e5m2-tensor"]]
    kv_quality.main(["--random-weights", "--tokens=20", *formats])
    rows = re.findall(r"\| `.+` \| (\d+) \| ([\d.]+) \| ([\d.]+)% \|", capsys.readouterr().out)
    sizes, divergence, agreement = np.array(rows, float).T
    assert sizes.tolist() == [3 * 2 * 4 * (32 + 4 / 16), 3 * 2 * 4 * 32]
    assert 0 < divergence[0] < divergence[1] < 0.5
    assert agreement[0] > agreement[1] > 30


def test_disaggregate():
    """In a process of its own, as it chooses JAX's devices."""
    command = [sys.executable, Path(generate.__file__).with_name("disaggregate.py")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert "Prefilled on 4 devices, decoded on 2" in result.stdout
    assert "Same tokens as on one device" in result.stdout
