"""Model cards, publishing, and the code that a published model or its Space runs."""

from mapvl.hub_cards.cards import TrainingSummary, WidgetExample, build_model_card

__all__ = ["TrainingSummary", "WidgetExample", "build_model_card"]
