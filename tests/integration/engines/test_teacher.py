"""A teacher on a real server, with no flag that only training needs, gives what the local teacher gives."""

import shutil

from agentrl.engines.vllm.flags import CPU_FLAGS
from agentrl.engines.vllm.launch import CPU_ENVIRONMENT, ENVIRONMENT
from tests.helpers.launching import free_port
from tests.helpers.servers import running_server
from tests.helpers.sglang_real import KEY, users_server
from tests.helpers.teachers import assert_server_teaches_as_local, distill_flags, save_with_other_ids


def check_teacher_at(url, cli, student, teacher, folder, monkeypatch):
    monkeypatch.setenv("MY_KEY", KEY)
    server_flags = [f"--teacher.url={url}", "--teacher.key_env=MY_KEY"]
    assert_server_teaches_as_local(cli, folder, student, teacher, server_flags)

    other = shutil.copytree(student, folder / "other")
    save_with_other_ids(other)
    monkeypatch.setattr("agentrl.training.setup.teacher._load_served_tokenizer", None)  # so the server itself must tell
    status, _, err = cli(*distill_flags(folder, other), f"--teacher.model={teacher}", *server_flags)
    assert status == 2, err
    assert "different tokenizer: the id 300 is" in err


def test_a_teacher_on_sglang(cli, sglang_python, terse, tiny, tmp_path, monkeypatch):
    teacher = tiny("tied", 1)
    with users_server(sglang_python, teacher, tmp_path / "log") as url:
        check_teacher_at(url, cli, terse, teacher, tmp_path, monkeypatch)


def test_a_teacher_on_vllm(cli, vllm_python, terse, tiny, tmp_path, monkeypatch):
    teacher = tiny("tied", 1)
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    flags = f"serve {teacher} --enable-scale-out --host 127.0.0.1 --port {port} --api-key {KEY} {CPU_FLAGS}"
    flags += " --dtype float32 --max-model-len 512 --kv-cache-memory-bytes 50000000"
    command = [vllm_python, "-m", "vllm.entrypoints.cli.main", *flags.split()]
    variables = ENVIRONMENT | CPU_ENVIRONMENT | {"VLLM_SERVER_DEV_MODE": "0", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "0"}

    with running_server(command, f"{url}/health", tmp_path / "log", **variables):
        check_teacher_at(url, cli, terse, teacher, tmp_path, monkeypatch)
