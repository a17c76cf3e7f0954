"""Cards, publishing to a mock Hub, and the endpoint's handler."""

import ast
import base64
import io
import json
import shutil
from importlib import metadata

import pytest
from huggingface_hub import ModelCard, SpaceCard
from markdown_it import MarkdownIt
from packaging.specifiers import SpecifierSet
from PIL import Image

from mapvl.hub_cards import TrainingSummary, WidgetExample, build_model_card
from mapvl.hub_cards.handler import EndpointHandler
from mapvl.training.engine.checkpoints import build_pipeline, load_checkpoint
from tests.helpers import (
    MARKUP_INJECTION_TEXT,
    ROOT,
    extract_python_blocks,
    make_tiny_map_config,
    make_tiny_univl_config,
    run_cli,
    run_cli_expecting_error,
    run_without_mapvl,
    write_noise_image,
)
from tests.mock_hub import TOKEN, Repo, serve_hub, validate_card

STORED_MAP = ROOT / "tests" / "stored" / "map-format-1"


@pytest.fixture
def hub(monkeypatch):
    with serve_hub(monkeypatch) as server:
        yield server


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_published_card_code_and_space_run_without_mapvl(hub, map_checkpoint, univl_runs, swinpde_checkpoint, tmp_path):
    sources = {"org/map-base": map_checkpoint, "org/univl": univl_runs["vqa"][0], "org/swinpde": swinpde_checkpoint}
    code, expected = [], []
    for name, directory in sources.items():
        assert run_cli("publish", directory, name, "--space")["model"] == f"{hub.url}/{name}"
        repo = hub.repos["model", name]
        assert repo.private and hub.repos["space", name].private
        card = ModelCard(repo.files["README.md"].decode())
        code += [
            *extract_python_blocks(card.text),
            f"transformers.AutoModel.from_pretrained({name!r}, trust_remote_code=True)",
        ]
        output = card.data.widget[0]["output"]
        expected.append(output["text"] if name == "org/swinpde" else output[0]["label"])
    for name, content in hub.repos["space", "org/map-base"].files.items():
        (tmp_path / name).write_bytes(content)
    space = SpaceCard.load(tmp_path / "README.md").data
    assert space.sdk == "gradio"
    assert metadata.version("gradio") in SpecifierSet(f"~={space.sdk_version.rpartition('.')[0]}")
    assert space.python_version in SpecifierSet(metadata.metadata("transformers")["Requires-Python"])
    code.append("import gradio, runpy; gradio.Blocks.launch = lambda self, **_: print('launched', self.title)")
    code.append("runpy.run_path('app.py', run_name='__main__')")

    lines = run_without_mapvl("\n".join(["import transformers", *code]), tmp_path).stdout.splitlines()
    assert [next(iter(ast.literal_eval(line)[0].values())) for line in lines if line.startswith("[{")] == expected
    assert lines[-1] == "launched mapvl"


def test_upload_excludes_training_state_and_private_files(hub, map_checkpoint, tmp_path):
    directory = shutil.copytree(map_checkpoint, tmp_path / "run")
    for name in ("training_args.bin", "optimizer.pt", "train.log", "notes.json", "secret.py", "modeling_map.py"):
        (directory / name).write_text("hf_secret")
    (directory / "example-7.png").write_text("hf_secret")
    file_sizes = run_cli("publish", directory, "org/name", "--dry_run")["model"]
    assert not hub.repos
    hub.repos["model", "org/name"] = Repo(True, {"example-9.png": b"", "model-1-of-2.safetensors": b"", "LICENSE": b""})
    run_cli("publish", directory, "org/name")
    files = hub.repos["model", "org/name"].files
    assert {name: len(content) for name, content in files.items()} == file_sizes | {"LICENSE": 0}
    assert {"handler.py", "model.safetensors", "pipelines.py"} <= files.keys()
    assert "trainer_state.json" not in files
    for private in (b"hf_secret", TOKEN.encode(), str(tmp_path.parent).encode()):
        assert not [name for name, content in files.items() if private in content]


def test_public_repository_requires_public_option(hub, map_checkpoint):
    run_cli("publish", map_checkpoint, "name", "--public")
    assert not hub.repos["model", "me/name"].private
    hub.repos["model", "me/name"].files.clear()
    assert "is public" in run_cli_expecting_error("publish", map_checkpoint, "me/name")
    assert not hub.repos["model", "me/name"].files


def test_failed_upload_reports_one_line_and_leaves_checkpoint_unchanged(hub, map_checkpoint, monkeypatch):
    before, command = read_files(map_checkpoint), ("publish", map_checkpoint, "org/name")
    hub.commit_error = 403
    assert "status 403: Storage limit reached" in run_cli_expecting_error(*command)
    hub.commit_error = "drop"
    assert "could not publish org/name" in run_cli_expecting_error(*command)
    monkeypatch.delenv("HF_TOKEN")
    assert "hf auth login" in run_cli_expecting_error(*command)
    assert read_files(map_checkpoint) == before


def test_push_to_hub_publishes_and_card_shows_data_only_with_card_examples(
    hub, caption_dataset, map_checkpoint, tmp_path
):
    command = (
        "pretrain",
        "--dataset",
        caption_dataset,
        "--max_steps",
        1,
        "--push_to_hub",
        "--output_dir",
        tmp_path / "mine",
    )
    hub.repos["model", "org/open"] = Repo(private=False)
    assert "is public" in run_cli_expecting_error(*command, "--hub_model_id", "org/open")
    assert not (tmp_path / "mine").exists()
    result = run_cli(*command, "--card_examples", 2, "--hub_token", TOKEN)
    repo = hub.repos["model", "me/mine"]
    assert repo.private and result["url"].endswith("me/mine")
    assert not [name for name, content in repo.files.items() if TOKEN.encode() in content]

    dataset_pixels = {Image.open(path).tobytes() for path in caption_dataset.rglob("*.png")}
    assert Image.open(io.BytesIO(repo.files["example-2.png"])).tobytes() in dataset_pixels
    assert [Image.open(path).tobytes() in dataset_pixels for path in map_checkpoint.glob("example-*")] == [False]
    results = ModelCard(repo.files["README.md"].decode()).data.eval_results
    assert {item.metric_type: item.metric_value for item in results}["ir_r5"] == result["validation"]["ir_r5"]


def make_fine_grained_token(name, permission):
    return {"role": "fineGrained", "fineGrained": {"scoped": [{"entity": {"name": name}, "permissions": [permission]}]}}


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize(
    ("repo_id", "settings"),
    [
        ("me/name", {"access_token": {"role": "read"}}),
        ("org/name", {"organization_role": "read"}),
        ("other/name", {}),
        ("org/name", {"access_token": make_fine_grained_token("me", "repo.write")}),
        ("org/name", {"access_token": make_fine_grained_token("org", "repo.content.read")}),
    ],
)
def test_missing_write_permission_is_reported_before_training(
    hub, caption_dataset, tmp_path, repo_id, settings, exists
):
    vars(hub).update(settings)
    if exists:
        hub.repos["model", repo_id] = Repo(private=True)
    options = ("--max_steps", 1, "--output_dir", tmp_path / "run", "--push_to_hub", "--hub_model_id", repo_id)
    assert "write permission" in run_cli_expecting_error("pretrain", "--dataset", caption_dataset, *options)
    assert not list(tmp_path.rglob("*.safetensors"))


@pytest.mark.parametrize("scope", ["org", "org/name"])
def test_fine_grained_token_publishes_within_its_scope(hub, scope):
    hub.access_token = make_fine_grained_token(scope, "repo.write")
    if scope == "org/name":
        hub.repos["model", scope] = Repo(private=True)
    run_cli("publish", STORED_MAP, "org/name")
    assert b"pillow-heif" in hub.repos["model", "org/name"].files["requirements.txt"].split()


def test_rejected_space_reports_model_url(hub):
    hub.has_paid_plan = False
    message = run_cli_expecting_error("publish", STORED_MAP, "org/name", "--space")
    assert f"{hub.url}/org/name " in message and "status 402" in message
    assert "model.safetensors" in hub.repos["model", "org/name"].files


def test_protected_space_requires_public_option(hub):
    hub.repos["space", "org/name"] = Repo(private=True, protected=True)
    assert "its app is public" in run_cli_expecting_error("publish", STORED_MAP, "org/name", "--space")
    assert not hub.repos["space", "org/name"].files


@pytest.mark.parametrize(
    ("datasets", "expected_type"),
    [
        (["org/my-data"], "org/my-data"),
        (["org/data:en"], "org/data"),
        (["org/data@refs/convert/parquet"], "org/data"),
        (["org/data:en", "scenes"], "org-data-en-scenes"),
        (["my photos"], "my-photos"),
        (["写真"], "custom"),
    ],
)
def test_card_metadata_is_valid_on_the_hub(datasets, expected_type):
    config = make_tiny_map_config(task="vqa", trained_parts=["vqa"], base_models=["org/image", "org/text"])
    summary = TrainingSummary("map-tiny", datasets, metrics={"examples": 1, "accuracy": 5})
    content = build_model_card(config, summary, [WidgetExample(["example-1.png"], ["what?"], [])])
    assert not validate_card(content)
    card = ModelCard(content)
    (result,) = card.data.eval_results
    assert (result.dataset_type, result.dataset_name) == (expected_type, " + ".join(datasets))
    assert card.data.base_model_relation == "finetune"
    assert f"Transformers {metadata.version('transformers')}" in card.text


@pytest.mark.parametrize("make_config", [make_tiny_map_config, make_tiny_univl_config])
@pytest.mark.parametrize("examples", [[], [WidgetExample(["example-1.png"], ["how many?"], [])]])
def test_card_of_unknown_task_has_valid_metadata_and_code(make_config, examples):
    config = make_config(task="counting <b>", trained_parts=["counter"])
    content = build_model_card(config, TrainingSummary("custom", ["data"], metrics={"error": 5}), examples)
    assert not validate_card(content)
    card = ModelCard(content)
    assert card.data.pipeline_tag is None
    assert [(result.task_type, result.metric_value) for result in card.data.eval_results] == [("counting-b", 5)]
    (code,) = extract_python_blocks(card.text)
    compile(code, "README.md", "exec")
    assert ("inputs" in code) == bool(examples)


def test_publish_names_repository_in_code_of_format_1_card(hub, tmp_path):
    directory = shutil.copytree(STORED_MAP, tmp_path / "run")
    (directory / "README.md").write_text('```python\ncheckpoint = "."  # this folder, or a Hub id\n```\n')
    run_cli("publish", directory, "org/name")
    assert hub.repos["model", "org/name"].files["README.md"] == b'```python\ncheckpoint = "org/name"\n```\n'


def test_publish_corrects_metadata_of_existing_card(hub, tmp_path):
    directory = shutil.copytree(STORED_MAP, tmp_path / "run")
    result = {"task": {"type": "x"}, "dataset": {"type": "a b", "name": "a b"}, "metrics": [{"type": "m", "value": 1}]}
    card_data = {"license": "mit", "base_model": ["a/b", "c/d"], "model-index": [{"name": "x", "results": [result]}]}
    (directory / "README.md").write_text(content := f"---\n{json.dumps(card_data)}\n---\nMy text\n")
    assert validate_card(content)
    run_cli("publish", directory, "org/name")
    card = ModelCard(hub.repos["model", "org/name"].files["README.md"].decode())
    assert (card.data.license, card.data.base_model_relation, card.text) == ("mit", "finetune", "My text\n")
    assert (directory / "README.md").read_text() == content
    (directory / "README.md").write_text("---\nlicense: [\n---\n")
    assert "README.md is not a valid model card" in run_cli_expecting_error("publish", directory, "org/name")


def test_markup_in_user_text_is_escaped_in_card():
    config = make_tiny_map_config(task="vqa", trained_parts=["vqa"])
    example = WidgetExample(
        ["example-1.png"],
        [MARKUP_INJECTION_TEXT],
        [{"answer": MARKUP_INJECTION_TEXT, "score": 1.0, "confidence": None}],
    )
    card = ModelCard(
        build_model_card(
            config,
            TrainingSummary(MARKUP_INJECTION_TEXT, [MARKUP_INJECTION_TEXT], metrics={"examples": 1, "accuracy": 5}),
            [example],
        )
    )
    assert (
        card.data.widget[0]["text"].split()
        == card.data.eval_results[0].dataset_name.split()
        == MARKUP_INJECTION_TEXT.split()
    )
    (line,) = [line for line in extract_python_blocks(card.text)[0].splitlines() if line.startswith("text = ")]
    assert ast.literal_eval(line.removeprefix("text = ")) == MARKUP_INJECTION_TEXT
    rendered = MarkdownIt().render(card.text)
    assert "<script>" not in rendered
    assert rendered.count("&lt;script&gt;") == 5 == rendered.count("{{ 7 * 7 }}")
    assert rendered.count("<h1>") == 1


def encode_base64(path):
    return base64.b64encode(path.read_bytes()).decode()


def test_handler_accepts_endpoint_payloads_and_rejects_paths_and_urls(
    map_checkpoint, finetuned_map_runs, univl_runs, swinpde_checkpoint, tmp_path
):
    image_file, video = write_noise_image(tmp_path / "photo.png", 0), swinpde_checkpoint / "example-1.mp4"
    image, labels = encode_base64(image_file), ["a red circle", "a blue square"]
    Image.open(image_file).save(heic := tmp_path / "photo.heic")
    cases = [
        (map_checkpoint, (image_file, labels), {"inputs": image, "parameters": {"candidate_labels": labels}}),
        (
            map_checkpoint,
            (image_file, labels),
            {"inputs": Image.open(image_file), "parameters": {"candidate_labels": ",".join(labels)}},
        ),
        (
            finetuned_map_runs["vqa"][0],
            (image_file, "how many?"),
            {"inputs": {"image": image, "question": "how many?"}},
        ),
        (
            finetuned_map_runs["reasoning"][0],
            ([image_file, image_file], "red"),
            {"inputs": {"images": [image, image], "text": "red"}},
        ),
        (
            univl_runs["classification"][0],
            ([image_file],),
            {"inputs": [f"data:image/png;base64,{image}"], "parameters": {"top_k": 5}},
        ),
        (univl_runs["caption"][0], (image_file,), {"inputs": image_file.read_bytes()}),
        (univl_runs["caption"][0], (heic,), {"inputs": encode_base64(heic)}),
        (swinpde_checkpoint, (video,), {"inputs": encode_base64(video)}),
    ]
    for directory, arguments, payload in cases:
        handler = EndpointHandler(str(directory))
        assert json.loads(json.dumps(handler(payload))) == build_pipeline(*load_checkpoint(str(directory)))(*arguments)
        for reference in (
            str(image_file),
            image_file.as_uri(),
            "http://127.0.0.1:9/a.png",
            {"image": str(image_file)},
            [[[str(video)]]],
        ):
            with pytest.raises(ValueError, match="base64"):
                handler({"inputs": reference})
    for parameters in ({"num_captions": 10**6}, {"cache_implementation": "x"}):
        with pytest.raises(ValueError, match=next(iter(parameters))):
            handler(payload | {"parameters": parameters})
