"""Uploads a checkpoint or its Space in one commit, and to a public repository only with `public=True`."""

import logging
import re
import shutil
import sysconfig
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import metadata, resources
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, SpaceCard, SpaceCardData, get_token
from huggingface_hub.errors import HfHubHTTPError, RepositoryNotFoundError
from huggingface_hub.repocard import metadata_load, metadata_save
from huggingface_hub.utils import validate_repo_id
lazy from transformers import PreTrainedModel, ProcessorMixin

from mapvl.hub_cards.cards import LOCAL_CHECKPOINT_PATTERN, get_dataset_type

logger = logging.getLogger("mapvl")

EXAMPLE_FILE_PATTERN = re.compile(r"example-\d+\.(png|mp4)")
WEIGHT_FILE_PATTERN = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
REQUIREMENTS = ("torch", "pillow", "pillow-heif", "av", "sentencepiece", "protobuf")
GRADIO_VERSION = "6.34.0"  # The version that a Space runs app.py on.


class PublishError(OSError):
    """A repository was not published. The local checkpoint is unchanged."""


def is_example_file(path: Path) -> bool:
    return bool(EXAMPLE_FILE_PATTERN.fullmatch(path.name))


@dataclass(frozen=True)
class Destination:
    """A repository that may be written to. `existing_files` lists its files, if it exists."""

    api: HfApi
    repo_id: str
    kind: str
    public: bool
    existing_files: list[str] | None

    @classmethod
    def check(cls, repo_id: str, public: bool, token: str | None = None, kind: str = "model") -> Destination:
        """Returns the destination, or raises `PublishError` if it is not writable, or is public without `public`."""
        if not (token := token or get_token()):
            raise PublishError(
                "publishing needs a Hub token with write permission; run `hf auth login`, or set HF_TOKEN"
            )
        api = HfApi(token=token)
        with wrap_hub_errors(repo_id):
            validate_repo_id(repo_id)
            repo_id = repo_id if "/" in repo_id else api.get_full_repo_name(repo_id)
            repo_info = get_repo_info(api, repo_id, kind)
            if repo_info is None:
                check_create_permission(api.whoami(), repo_id)
                return cls(api, repo_id, kind, public, None)
            api.auth_check(repo_id, repo_type=kind, write=True)
        if not public and getattr(repo_info, "visibility", None) == "protected":
            raise PublishError(f"the Space {repo_id} is protected, so its app is public; pass --public, or rename it")
        if not repo_info.private and not public:
            raise PublishError(f"the {kind} {repo_id} exists and is public; pass --public, or choose another name")
        if repo_info.private and public:
            visibility = getattr(repo_info, "visibility", None) or "private"
            logger.warning(f"{repo_id} stays {visibility}, since its history would be published too; see its settings")
        return cls(api, repo_id, kind, public, [file.rfilename for file in repo_info.siblings or ()])

    def upload(self, directory: Path) -> str:
        """Uploads `directory`, deletes earlier weights and examples, and returns the repository's URL.

        The repository is checked again, because days of training may have passed since `check`.
        """
        api, repo_id, files = self.api, self.repo_id, sorted(path.name for path in directory.iterdir())
        existing_files = self.check(repo_id, self.public, str(api.token), self.kind).existing_files
        stale_files = [
            name
            for name in existing_files or ()
            if name not in files and (EXAMPLE_FILE_PATTERN.fullmatch(name) or WEIGHT_FILE_PATTERN.fullmatch(name))
        ]
        with wrap_hub_errors(repo_id):
            if existing_files is None:
                sdk = "gradio" if self.kind == "space" else None
                api.create_repo(repo_id, private=not self.public, repo_type=self.kind, space_sdk=sdk)
            operations: list[Any] = [
                *map(CommitOperationDelete, stale_files),
                *(CommitOperationAdd(name, directory / name) for name in files),
            ]
            api.create_commit(repo_id, operations, commit_message="Publish with mapvl", repo_type=self.kind)
        return f"{api.endpoint}/{'spaces/' * (self.kind == 'space')}{repo_id}"


def get_repo_info(api: HfApi, repo_id: str, repo_type: str) -> Any:
    """Returns `None` if the repository does not exist or the token may not read it."""
    try:
        return api.repo_info(repo_id, repo_type=repo_type)
    except HfHubHTTPError as error:
        if isinstance(error, RepositoryNotFoundError) or error.response.status_code == 404:
            return None
        raise


def check_create_permission(account: dict[str, Any], repo_id: str) -> None:
    """Checks `account`, the response of `whoami`, because `auth_check` applies only to a repository that exists."""
    namespace, token = repo_id.partition("/")[0], account.get("auth", {}).get("accessToken", {})
    if token.get("role") == "fineGrained":
        scopes = token.get("fineGrained", {}).get("scoped", ())
        writable = [scope["entity"].get("name", "") for scope in scopes if "repo.write" in scope["permissions"]]
    elif token.get("role") == "read":
        writable = []
    else:
        organizations = [org for org in account.get("orgs", ()) if org.get("roleInOrg") not in ("read", "no_access")]
        writable = [entity["name"] for entity in (account, *organizations)]
    if namespace.lower() not in map(str.lower, writable):
        raise PublishError(
            f"cannot create {repo_id}: the Hub token of {account['name']} has no write permission for {namespace}; "
            "run `hf auth login` with a token that has, or choose another namespace"
        )


@contextmanager
def wrap_hub_errors(repo_id: str) -> Iterator[None]:
    """Converts the errors that the Hub client propagates from several libraries, and hides its retry warnings."""
    client_log = logging.getLogger("huggingface_hub")
    level = client_log.level
    client_log.setLevel(logging.ERROR)
    try:
        yield
    except HfHubHTTPError as error:
        cause = error.server_message or error.response.reason_phrase
        raise PublishError(f"the Hub rejected {repo_id} with status {error.response.status_code}: {cause}") from None
    except PublishError:
        raise
    except Exception as error:
        raise PublishError(f"could not publish {repo_id}: {type(error).__name__}: {error}") from None
    finally:
        client_log.setLevel(level)


@contextmanager
def stage_checkpoint(
    model: PreTrainedModel, processor: ProcessorMixin, checkpoint: Path, repo_id: str
) -> Iterator[Path]:
    """Yields a temporary directory with the files to upload.

    The model and the processor are saved again. Only the card and its examples are copied from `checkpoint`.
    """
    with tempfile.TemporaryDirectory(prefix="mapvl-") as name:
        directory = Path(name)
        model.save_pretrained(name)
        processor.save_pretrained(name)
        if (card := checkpoint / "README.md").is_file():
            stage_card(card, directory / card.name, repo_id)
            named_examples = {match[0] for match in EXAMPLE_FILE_PATTERN.finditer(card.read_text(encoding="utf-8"))}
            for example in (checkpoint / name for name in named_examples):
                if example.is_file():
                    shutil.copy(example, directory)
        add_entry_point(directory, "handler.py")
        yield directory


def stage_card(source: Path, target: Path, repo_id: str) -> None:
    """Copies a card with `repo_id` in its code. Metadata that the Hub would reject or misread is corrected."""
    try:
        text = LOCAL_CHECKPOINT_PATTERN.sub(lambda _: f'checkpoint = "{repo_id}"', source.read_text(encoding="utf-8"))
        target.write_text(text, encoding="utf-8")
        card_data = metadata_load(target) or {}
        for model in card_data.get("model-index") or ():
            for dataset in (result["dataset"] for result in model["results"] if "dataset" in result):
                dataset["type"] = get_dataset_type(str(dataset["type"]))
    except (ValueError, TypeError, KeyError, yaml.YAMLError) as error:
        raise PublishError(f"{source} is not a valid model card: {type(error).__name__}: {error}") from None
    if card_data.get("base_model"):
        card_data.setdefault("base_model_relation", "finetune")
    if card_data != (metadata_load(target) or {}):
        metadata_save(target, card_data)


@contextmanager
def stage_space(repo_id: str) -> Iterator[Path]:
    """Yields a temporary directory with the demo of the model `repo_id`, which the Space reads from its own card."""
    with tempfile.TemporaryDirectory(prefix="mapvl-") as name:
        directory = Path(name)
        card_data = SpaceCardData(title=repo_id.rpartition("/")[2], sdk="gradio", app_file="app.py", models=[repo_id])
        card_data.sdk_version = GRADIO_VERSION
        card_data.python_version = (
            sysconfig.get_python_version()
        )  # A Space's default, 3.10, is too old for Transformers.
        SpaceCard(f"---\n{card_data.to_yaml()}\n---\n").save(directory / "README.md")
        add_entry_point(directory, "app.py")
        yield directory


def add_entry_point(directory: Path, name: str) -> None:
    """Adds the script `name` and its requirements. Only Transformers is pinned: a host has its own PyTorch build."""
    (directory / name).write_bytes((resources.files(__package__) / name).read_bytes())
    lines = [f"transformers=={metadata.version('transformers')}", *REQUIREMENTS]
    (directory / "requirements.txt").write_text("\n".join(lines) + "\n", encoding="utf-8")
