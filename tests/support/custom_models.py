"""Custom models as a team would write them: one each with scikit-learn, implicit, NumPy and Keras."""

import numpy as np
from pydantic import PositiveInt

from dujour_trainers.custom import EmbeddingModel, Embeddings, ModelSettings


class SvdModel(EmbeddingModel):
    class Settings(ModelSettings):
        width: PositiveInt = 8

    def fit(self, data):
        from sklearn.decomposition import TruncatedSVD

        svd = TruncatedSVD(self.settings.width, random_state=data.seed).fit(data.likes)
        data.report_metrics(1, {"explained_variance": svd.explained_variance_ratio_.sum()})
        return Embeddings(svd.components_.T)


class BprModel(EmbeddingModel):
    def fit(self, data):
        from implicit.cpu.bpr import BayesianPersonalizedRanking

        bpr = BayesianPersonalizedRanking(16, learning_rate=0.05, num_threads=1, random_state=data.seed)
        bpr.fit(data.likes, show_progress=False)
        return Embeddings(bpr.item_factors[:, :-1], biases=bpr.item_factors[:, -1] / 10)


class PriceModel(EmbeddingModel):
    def fit(self, data):
        prices = data.places["price_level"].to_numpy()
        return Embeddings(prices[:, None] == np.unique(prices), biases=np.log1p(data.places["visitors"]) / 100)


class GruModel(EmbeddingModel):
    max_history = 6

    def fit(self, data):
        import keras

        place_count = len(data.places)
        table = keras.layers.Embedding(place_count, 16)
        self.gru = keras.layers.GRU(16)
        output = keras.layers.Dense(place_count)
        network = keras.Sequential([table, self.gru, output])
        network.compile(keras.optimizers.Adam(0.03), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        places = data.interactions["place_index"].to_numpy()
        windows = np.lib.stride_tricks.sliding_window_view(places, 3)
        network.fit(windows[:, :-1], windows[:, -1], batch_size=512, epochs=3, verbose=0)
        return Embeddings(output.kernel.numpy().T, output.bias.numpy(), history=table.embeddings.numpy())

    def encode_history(self, embeddings, mask):
        return self.gru(embeddings, mask=mask)
