"""Vision-language models that know how sure they are.

Each public name is imported on first use, so `import mapvl` does not import torch.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

__version__ = "0.1.0"
__all__ = ["ImageIndex", "MapvlDataCollator", "MapvlTrainer", "MapvlTrainingArguments", "__version__", "evaluate_model"]

# In a source checkout the subpackages are beside this directory, not inside it.
_checkout = Path(__file__).resolve().parent.parent
if (_checkout / "setup.cfg").is_file() and (_checkout / "modeling").is_dir():
    __path__.append(str(_checkout))

if TYPE_CHECKING:
    from mapvl.search.image_index import ImageIndex
    from mapvl.training.arguments import MapvlTrainingArguments
    from mapvl.training.data.data_collator import MapvlDataCollator
    from mapvl.training.engine.trainer import MapvlTrainer
    from mapvl.training.evaluation.evaluator import evaluate_model
else:
    _EXPORTING_MODULES = {
        "ImageIndex": "mapvl.search.image_index",
        "MapvlDataCollator": "mapvl.training.data.data_collator",
        "MapvlTrainer": "mapvl.training.engine.trainer",
        "MapvlTrainingArguments": "mapvl.training.arguments",
        "evaluate_model": "mapvl.training.evaluation.evaluator",
    }

    def __getattr__(name: str) -> object:
        if name not in _EXPORTING_MODULES:
            raise AttributeError(f"module 'mapvl' has no attribute {name!r}")
        return getattr(import_module(_EXPORTING_MODULES[name]), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
