"""The team's own retrieval model."""

import pandas as pd
from pydantic import Field
from sklearn.decomposition import TruncatedSVD

from dujour_trainers.custom import EmbeddingModel, Embeddings, ModelSettings, TrainingData


class SvdModel(EmbeddingModel):
    """A truncated SVD of the orders, smoothed among the restaurants of one cuisine and price level."""

    class Settings(ModelSettings):
        width: int = Field(16, ge=1)
        smoothing: float = Field(0.5, ge=0, le=1)

    def fit(self, data: TrainingData) -> Embeddings:
        svd = TruncatedSVD(self.settings.width, random_state=data.seed).fit(data.likes)
        factors = pd.DataFrame(svd.components_.T)
        peer_groups = factors.groupby([data.places["category"], data.places["price_level"]], dropna=False)
        smoothing = self.settings.smoothing
        return Embeddings((1 - smoothing) * factors + smoothing * peer_groups.transform("mean"))
