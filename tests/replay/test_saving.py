import fractions
import json
import resource
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

import paceline
from backends import assert_same
from processes import run_python
from toys import Talk

STORAGES = [
    paceline.TensorStorage(),
    paceline.MemmapStorage(),
    paceline.SharedStorage(),
    paceline.ListStorage(),
]
PRIORITIZED = paceline.PrioritizedSampler(anneal_over=10)
SAMPLERS = [
    paceline.UniformSampler(),
    paceline.WithoutReplacementSampler(),
    PRIORITIZED,
    paceline.SliceSampler(3, True, PRIORITIZED),
]


def numbered(count, capacity=1000, **options):
    buffer = paceline.ReplayBuffer(capacity, **options)
    buffer.extend({"n": torch.arange(count)})
    return buffer


@pytest.mark.parametrize("storage", STORAGES, ids=repr)
@pytest.mark.parametrize("sampler", SAMPLERS, ids=lambda sampler: type(sampler).__name__)
def test_a_restored_buffer_goes_on_exactly_as_the_original(storage, sampler):
    collector = paceline.Collector(paceline.make_env(Talk, 2, seed=0), None, 2)

    def go_on(buffer, rollout):
        buffer.add_rollout(rollout)
        batch = buffer.sample(3)
        if "weight" in batch:
            buffer.update_priority(batch["index"], batch["next_obs"]["count"] % 7)
        return batch

    original = paceline.ReplayBuffer(25, storage, sampler, n_step=2, seed=5)
    original.add_rollout(collector.collect())
    for _ in range(6):
        go_on(original, collector.collect())
    original.save("folder/buffer.npz")
    restored = paceline.ReplayBuffer.from_file("folder/buffer.npz", storage=storage)
    for _ in range(6):
        rollout = collector.collect()
        assert_same(go_on(original, rollout), go_on(restored, rollout))


def test_loading_twice_does_not_double_the_rows():
    numbered(100).save("a")
    buffer = numbered(300)
    for path in ("a", "a", "b"):
        buffer.load(path)
        assert buffer.get(buffer.indices())["n"].tolist() == list(range(100))
        buffer.save("b")
    assert buffer.extend({"n": torch.tensor([0])}).tolist() == [100] and len(buffer) == 101


def test_prefetched_batches_are_not_skipped():
    options = {
        "sampler": SAMPLERS[1],
        "batch_size": 4,
        "prefetch": 3,
        "on_sample": lambda b: b | {"n": b["n"].neg_()},
    }
    original = numbered(30, 30, **options)
    original.sample(), original.sample()
    original.extend({"n": torch.arange(30, 45)})  # over rows that are in those batches
    original.save("a")
    restored = paceline.ReplayBuffer.from_file("a", on_sample=options["on_sample"])
    for _ in range(5):
        assert_same(original.sample(), restored.sample())


def test_in_a_fresh_process_into_another_storage_and_when_empty():
    buffer = numbered(50)
    buffer.save("a")
    script = (
        "import paceline as p; print(p.ReplayBuffer.from_file('a', storage=p.MemmapStorage()).sample(5)['n'])"
    )
    assert run_python("-c", script).stdout.strip() == str(buffer.sample(5)["n"])
    assert np.load("a")["data/0"].tolist() == list(range(50))
    paceline.ReplayBuffer(1000).save("empty")
    buffer.load("empty")
    assert len(buffer) == 0


def test_plain_objects_need_no_pickle_and_others_need_permission_both_ways():
    things = ["é", b"\0", None, 1.5, (1, [2, {3}]), {"a": np.int8(1), 2: np.str_("b")}, float("inf")]
    buffer = paceline.ReplayBuffer(10, paceline.ListStorage())
    buffer.extend(things)
    buffer.save("a")
    assert paceline.ReplayBuffer.from_file("a").get(range(7))["item"].tolist() == things
    buffer.extend([fractions.Fraction(1, 3)])
    with pytest.raises(paceline.UsageError, match="holds a Fraction"):
        buffer.save("a")
    assert len(paceline.ReplayBuffer.from_file("a")) == 7 and list(Path().iterdir()) == [Path("a")]
    buffer.save("a", allow_pickle=True)
    with pytest.raises(paceline.UsageError, match="can run any code"):
        paceline.ReplayBuffer.from_file("a")
    assert paceline.ReplayBuffer.from_file("a", allow_pickle=True).get([7])["item"][0] == fractions.Fraction(
        1, 3
    )


def test_a_save_that_runs_out_of_room_keeps_the_one_before():
    numbered(5).save("a")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**22, limits[1]))
    try:
        with pytest.raises(paceline.UsageError, match="Cannot save the buffer"):
            numbered(10**6, 10**6).save("a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(paceline.ReplayBuffer.from_file("a")) == 5 and list(Path().iterdir()) == [Path("a")]


def test_a_bad_file_is_refused_and_the_buffer_stays_as_it_was():
    numbered(500).save("good")
    whole = Path("good").read_bytes()
    Path("cut").write_bytes(whole[: len(whole) // 2])
    Path("flipped").write_bytes(whole[:-2000] + bytes([whole[-2000] ^ 1]) + whole[-1999:])
    with zipfile.ZipFile("newer", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format_version": 2}))
    numbered(5, capacity=7).save("smaller")
    (other := paceline.ReplayBuffer(1000)).extend({"m": torch.zeros(1)}), other.save("other keys")
    buffer = numbered(3)
    for path, message in [
        ("cut", "truncated or damaged"),
        ("flipped", "fails its checksum"),
        ("newer", "format version 2"),
        ("missing", "Cannot read"),
        ("smaller", "has capacity 7, but this buffer has 1000"),
        ("other keys", "keys, shapes or dtypes differ"),
    ]:
        with pytest.raises(paceline.UsageError, match=message):
            buffer.load(path)
        assert buffer.get(buffer.indices())["n"].tolist() == [0, 1, 2]
