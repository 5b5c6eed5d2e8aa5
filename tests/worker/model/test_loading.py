"""What is refused at load, and in which words."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from tests.tiny_models import save_tiny_model, tiny_tokenizer
from tests.worker.backends.direct import complete, make_backend
from worker.model.errors import LoadError
from worker.model.load.loading import load_model

CUSTOM_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({mark!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def refusal(model, **options):
    with pytest.raises(LoadError) as caught:
        make_backend(model, **options)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("file", "given", "named"),
    [
        ("model_optim_rng.pt", "model_optim_rng.pt", "Megatron"),
        ("iter_0001000/mp_rank_00/model_optim_rng.pt", "", "Megatron"),
        ("model.Q4_K_M.gguf", "model.Q4_K_M.gguf", "GGUF"),
        ("model.Q4_K_M.gguf", "", "GGUF"),
        ("model.safetensors", "model.safetensors", "give the folder"),
        ("model.safetensors", "", "no config.json"),
        ("model.safetensors", "elsewhere", "no such folder"),
        ("adapter_config.json", "", "--adapter"),
    ],
)
def test_what_is_no_model_folder_is_refused_by_name(tmp_path, file, given, named):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).touch()
    assert named in refusal(tmp_path / given)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq", "gguf"])
def test_another_quantised_format_is_refused_before_its_weights_are_read(folder, method):
    edit_config(folder, quantization_config={"quant_method": method, "bits": 4})
    (folder / "model.safetensors").write_bytes(b"")
    message = refusal(folder)
    assert f"its quantization_config ({method}) is not supported" in message
    assert "--engine vllm" in message


def test_weights_are_never_made_up(folder):
    path = folder / "model.safetensors"
    weights = load_file(path)
    name = "model.layers.1.mlp.up_proj.weight"
    save_file(weights | {name: weights[name][:5].clone()}, path)
    assert f"the shape of {name}" in refusal(folder)
    save_file({key: weights[key] for key in weights if key != name}, path)
    assert f"lacks 1 of its weights, such as {name}" in refusal(folder)
    path.write_bytes(path.read_bytes()[:5000])
    assert "its weights cannot be loaded" in refusal(folder)


@pytest.mark.parametrize("family", ["llama", "gpt2", "qwen2", "gemma2"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, family):
    AutoConfig.for_model(family, num_hidden_layers=1, vocab_size=8).save_pretrained(tmp_path)
    assert "tokenizer" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("family", "head"), [("vit", "ViTModel"), ("bert", "BertForTokenClassification")]
)
def test_a_model_that_has_no_endpoint_is_refused(tmp_path, family, head):
    AutoConfig.for_model(family, architectures=[head]).save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    assert "does not generate text" in refusal(tmp_path)


def test_remote_code_runs_only_when_trusted(folder, tiny_llama, tmp_path, monkeypatch):
    mark = tmp_path / "mark"
    (folder / "own.py").write_text(CUSTOM_CODE.format(mark=str(mark)))
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    monkeypatch.setattr("builtins.input", lambda prompt: "y")
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )

    edit_config(folder, auto_map=auto_map)
    expected = complete(make_backend(folder), prompt="A")["choices"]  # As the stock Llama.
    edit_config(folder, model_type="own")
    assert "--trust-remote-code" in refusal(folder)
    assert not mark.exists()

    backend = make_backend(folder, trust_remote_code=True)
    assert mark.exists()
    assert complete(backend, prompt="A")["choices"] == expected


def test_every_file_comes_from_the_revision_in_the_download_dir(tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    cached, commit = tmp_path / "models--tests--tiny", "c0ffee" + "0" * 34
    shutil.copytree(tiny_llama, cached / "snapshots" / commit)
    (cached / "refs").mkdir()
    (cached / "refs" / "v2").write_text(commit)

    def move_branch_and_load(*arguments):
        (cached / "refs" / "v2").write_text("1" * 40)
        return load_model(*arguments)

    monkeypatch.setattr("worker.backends.selection.load_model", move_branch_and_load)
    backend = make_backend("tests/tiny", revision="v2", download_dir=str(tmp_path))
    assert backend.details()["fingerprint"] == f"{commit[:12]}-float32"
    assert "download cache" in refusal("tests/tiny", download_dir=str(tmp_path))
    assert "download cache" in refusal("tests/tiny", revision="v2")


def test_a_model_that_states_no_context_length_gets_one(tmp_path):
    save_tiny_model("bloom", tmp_path)
    assert make_backend(tmp_path).details()["context_length"] == 2048
    assert make_backend(tmp_path, max_model_len=9000).details()["context_length"] == 9000
