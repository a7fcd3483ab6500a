"""pretrain_gpt's flags, tokenizer files and data."""

import collections
import contextlib
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

from fixed_scripts.common.errors import InputError
from fixed_scripts.gpt import arguments, corpus, data, samples, vocabulary
from gpt_job import Job, flags


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def write(prefix, documents, dtype=np.uint16):
    builder = IndexedDatasetBuilder(f"{prefix}.bin", dtype=dtype)
    for document in documents:
        builder.add_item(torch.tensor(document))
        builder.end_document()
    builder.finalize(f"{prefix}.idx")
    return str(prefix)


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ("--moe-num-experts 8 --swiglu", "not supported: --moe-num-experts --swiglu"),
        ("--num-layer=3", "not supported: --num-layer"),
        ("--tensor-model-parallel-size 2", "--tensor-model-parallel-size"),
        ("--fp16 --bf16", "--bf16"),
        ("--lr nan", "--lr"),
        ("--split 0,1,1", "--split"),
        ("--seq-length 17", "--seq-length is above"),
        ("--num-attention-heads 5", "--num-attention-heads"),
    ],
)
def test_a_wrong_flag_is_refused_by_name(capsys, extra, named):
    with pytest.raises(SystemExit, match="2"):
        arguments.parse(flags("", *extra.split()))
    assert named in capsys.readouterr().err.splitlines()[-1]


@given(st.sampled_from(["split", "lr", "seed", "train-iters"]), st.text("0123456789.,/-einfa"))
def test_any_value_is_taken_or_refused_with_status_2(name, value):
    try:
        args = arguments.parse(flags("", f"--{name}={value}"))
    except SystemExit as refusal:
        assert refusal.code == 2
    else:
        assert (np.float64(vars(args)[name.replace("-", "_")]) >= 0).all()


def test_the_global_batch_must_hold_whole_micro_batches(job):
    with pytest.raises(InputError, match="--global-batch-size 8 is no multiple"):
        job.train("--micro-batch-size", 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", " \n\n"])
def test_tokenizer_files_read_as_people_save_them(job, encoding, newline):
    files = job.folder / "vocab.json", job.folder / "merges.txt"
    for path in files:
        path.write_bytes(path.read_text().replace("\n", newline).encode(encoding))
    assert vocabulary.size(*files) == 30


@pytest.mark.parametrize(
    ("name", "content", "problem"),
    [
        ("merges.txt", b"t h\nx y\n", r"merges\.txt, line 2: 'x y'"),
        ("merges.txt", b"t h\n\xe9 a\n", "not UTF-8"),
        ("vocab.json", b'{"a": 0}', "no GPT-2 vocabulary"),
        ("vocab.json", json.dumps({"<|endoftext|>": 5}).encode(), "must be an id from 0 to 0"),
        ("text.idx", b"not an index", "no indexed dataset"),
        ("text.idx", b"", "no indexed dataset"),
        ("text.bin", b"\0\0", "one is cut short"),
        ("text.bin", None, r"text\.bin \(--data-path\): No such file"),
    ],
)
@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
def test_a_bad_file_is_named(job, name, content, problem):
    (job.folder / name).unlink()
    if content is not None:
        (job.folder / name).write_bytes(content)
    with pytest.raises(InputError, match=problem):
        data.load(job.arguments())


@given(st.data())
def test_a_damaged_index_is_refused_or_gives_ids_of_the_table(tmp_path_factory, source):
    prefix = write(tmp_path_factory.mktemp("index") / "text", [[1, 2, 3], [4], [5, 6]])
    index = np.fromfile(f"{prefix}.idx", np.uint8)
    index[source.draw(st.integers(0, len(index) - 1))] = source.draw(st.integers(0, 255))
    index[: len(index) - source.draw(st.sampled_from([0, 0, 0, 1, 30]))].tofile(f"{prefix}.idx")
    with contextlib.suppress(InputError):
        opened = corpus.Corpus(prefix, 8)
        epochs = samples.Epochs(opened, range(len(opened.lengths)), 1, [0])
        assert all(set(epochs[n].tolist()) <= set(range(8)) for n in range(epochs.per_epoch))


@pytest.mark.parametrize("bad", [128, -1])
@pytest.mark.parametrize("scanned", [10**6, 1], ids=["at the start", "when it is read"])
def test_an_id_beyond_the_table_is_located(job, monkeypatch, bad, scanned):
    monkeypatch.setattr(corpus, "SCANNED_TOKENS", scanned)
    write(job.folder / "text", [[1] * 20, [2, 2, bad, *[2] * 20]], np.int32)
    with pytest.raises(InputError, match=f"document 1, position 2 has token id {bad}, .* 128 rows"):
        data.load(job.arguments("--split", 1)).splits["training"].batch(0, 8)


@given(st.lists(st.integers(0, 9), min_size=1, max_size=8), st.integers(1, 5), st.integers(0, 3))
def test_an_epoch_has_each_token_as_a_label_at_most_once(tmp_path_factory, lengths, length, epoch):
    documents = np.split(np.arange(sum(lengths) + 1), np.cumsum(lengths))
    prefix = write(tmp_path_factory.mktemp("epoch") / "text", map(list, documents))
    epochs = samples.Epochs(corpus.Corpus(prefix, 100), range(len(documents)), length, [0])
    rows = [epochs[epoch * epochs.per_epoch + n] for n in range(epochs.per_epoch)]
    labels = [token for row in rows for token in row[1:]]
    assert len(labels) == len(set(labels)) == sum(lengths) // length * length


@given(st.integers(0, 5000), st.lists(st.integers(0, 999), min_size=2, max_size=2))
def test_the_splits_share_out_every_document(documents, shares):
    parts = samples.split(documents, [969, *shares])
    assert [document for part in parts for document in part] == list(range(documents))


def test_a_blend_follows_its_weights(job):
    ones, twos = (write(job.folder / str(n), [[n] * 100]) for n in (1, 2))
    args = job.arguments("--split", 1, "--data-path", 3, f"{ones}.bin", 1, twos)
    batch = data.load(args).splits["training"].batch(0, 40)
    assert collections.Counter(batch[:, 0].tolist()) == {1: 30, 2: 10}
    with pytest.raises(InputError, match="WEIGHT PREFIX pairs"):
        data.load(job.arguments("--data-path", ones, twos))
