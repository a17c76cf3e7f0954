"""Publishes a checkpoint directory, and on request its demo, with the steps of `mapvl.hub_cards.publishing`."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from mapvl.hub_cards.publishing import Destination, PublishError, stage_checkpoint, stage_space
from mapvl.training.engine.checkpoints import load_checkpoint


def publish_checkpoint(checkpoint: Path, repo_id: str, public: bool = False, space: bool = False) -> dict[str, str]:
    """Uploads `checkpoint`, and with `space` its demo. Returns the URL of each repository by its type."""
    destination = Destination.check(repo_id, public, kind="model")
    space_destination = Destination.check(repo_id, public, kind="space") if space else None
    with stage_repositories(checkpoint, destination.repo_id, space) as directories:
        urls = {"model": destination.upload(directories["model"])}
        if space_destination is not None:
            try:
                urls["space"] = space_destination.upload(directories["space"])
            except PublishError as error:
                raise PublishError(f"the model is published at {urls['model']} but its Space is not: {error}") from None
    if space and not public:
        logging.getLogger("mapvl").info("the Space can read the private model once you give it a secret HF_TOKEN")
    return urls


def list_published_files(checkpoint: Path, repo_id: str, space: bool = False) -> dict[str, dict[str, int]]:
    """Returns the size in bytes of each file that `publish_checkpoint` would upload, by repository type."""
    with stage_repositories(checkpoint, repo_id, space) as directories:
        return {
            repo_type: {path.name: path.stat().st_size for path in sorted(directory.iterdir())}
            for repo_type, directory in directories.items()
        }


@contextmanager
def stage_repositories(checkpoint: Path, repo_id: str, space: bool) -> Iterator[dict[str, Path]]:
    """Yields a temporary directory with the files of each repository, by its type."""
    model, processor = load_checkpoint(str(checkpoint))
    with ExitStack() as stack:
        directories = {"model": stack.enter_context(stage_checkpoint(model, processor, checkpoint, repo_id))}
        if space:
            directories["space"] = stack.enter_context(stage_space(repo_id))
        yield directories
