"""The real SwanLab, Weights & Biases and TensorBoard packages. No test reaches their services."""

import socket
from dataclasses import dataclass

import pytest

from tests.helpers.files import read_lines
from tests.helpers.runs import toy_flags

KEY = "k" * 21 + "0123456789abcdefxyz"


@dataclass
class Mirrored:
    """What a tracker's own files hold."""

    run_name: str
    rewards: list  # (step, reward) for each training step
    samples: str


def read_swanlab(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record
    from swanlab.sdk.internal.core_python.store import DataStoreReader

    [file] = folder.glob("run-*/*.swanlab")
    reader = DataStoreReader()
    reader.open(str(file))
    scalars = [Record.FromString(data).scalar for data in reader]
    rewards = [(scalar.step, scalar.value.number) for scalar in scalars if scalar.key == "train/reward"]
    samples = "".join(path.read_text() for path in folder.glob("run-*/media/text/*"))
    return Mirrored(file.stem, rewards, samples)


def read_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    [file] = folder.glob("wandb/offline-run-*/*.wandb")
    rewards = []
    samples = ""
    for data in leveldb_records(file.read_bytes()):
        items = Record.FromString(data).history.item
        row = {"".join(item.nested_key) or item.key: item.value_json for item in items}
        if "train/reward" in row:
            rewards.append((int(row["train/step"]), float(row["train/reward"])))
        samples += row.get("eval/sample", "")
    return Mirrored(file.stem, rewards, samples)


def leveldb_records(data):
    """The records of a LevelDB log, which is cut into blocks. A record comes in one or more fragments."""
    block_size = 32768
    header_size = 7  # of the file, and of each fragment: 4 bytes of checksum, 2 of length and 1 of kind
    final_kinds = (1, 4)  # a whole record, and the last fragment of one

    offset = header_size
    record = b""
    while offset < len(data):
        left_in_block = -offset % block_size
        if left_in_block < header_size:  # padding
            offset += left_in_block
        length = int.from_bytes(data[offset + 4 : offset + 6], "little")
        kind = data[offset + 6]
        offset += header_size
        record += data[offset : offset + length]
        offset += length
        if kind in final_kinds:
            yield record
            record = b""


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder)).Reload()
    rewards = [(event.step, event.value) for event in events.Scalars("train/reward")]
    samples = "".join(event.tensor_proto.string_val[0].decode() for event in events.Tensors("eval/sample"))
    return Mirrored("", rewards, samples)


READERS = {"swanlab": read_swanlab, "wandb": read_wandb, "tensorboard": read_tensorboard}


def read_trackers(run):
    return {name: read(run / "trackers" / name) for name, read in READERS.items()}


def test_trackers_mirror_one_run_across_a_resume_offline_and_without_the_keys(cli, tiny, tmp_path, monkeypatch):
    run = tmp_path / "run"
    with socket.create_server(("127.0.0.1", 0)) as service:
        for name in ("SWANLAB_API_HOST", "WANDB_BASE_URL"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{service.getsockname()[1]}")
        for name in ("SWANLAB", "WANDB"):
            monkeypatch.setenv(f"{name}_API_KEY", KEY)
            monkeypatch.setenv(f"{name}_MODE", "online")  # only our own setting counts

        track_flags = [f"--track={name}" for name in READERS]
        first = cli(*toy_flags(tmp_path, tiny(), 2), *track_flags)
        before_resume = read_trackers(run)
        second = cli("train", "--resume", "--out", run, "--steps=4")

        service.setblocking(False)
        with pytest.raises(BlockingIOError):  # nothing has connected
            service.accept()

    for status, out, err in (first, second):
        assert status == 0, err
        assert "tracker stopped" not in err
        assert KEY not in out + err

    steps = [line for line in read_lines(run / "metrics.jsonl") if "lr" in line]
    rewards = [(line["step"], pytest.approx(line["reward"])) for line in steps]
    for name, mirrored in read_trackers(run).items():
        assert mirrored.run_name == before_resume[name].run_name
        assert mirrored.rewards == rewards
        assert "user: Say 0" in mirrored.samples

    for path in run.rglob("*"):
        if path.is_file():
            assert KEY.encode() not in path.read_bytes(), path
