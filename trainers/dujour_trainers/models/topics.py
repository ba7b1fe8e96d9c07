"""`topics`: clusters places by their text, and ranks the most mentioned topics first. It is not personalized."""

import logging

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.cluster.hierarchy import fclusterdata
from sklearn.cluster import MiniBatchKMeans
from sklearn.feature_extraction.text import TfidfVectorizer

from dujour.core.array_utils import l2_normalize
from dujour_trainers.data.dataset import LikeDataset
from dujour_trainers.models.base import ServableModel, TimeBudget, Trainer
from dujour_trainers.models.config import TopicSettings
from dujour_trainers.models.popular import RegionEncoder
from dujour_trainers.training.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

MAX_VOCABULARY_SIZE = 20_000
MAX_CLUSTER_COUNT = 256
TOPIC_EMBEDDING_DIM = 16


class TopicsTrainer(Trainer):
    settings: TopicSettings

    def _assign_topics(self, tfidf: sp.csr_array) -> np.ndarray:
        """Return each place's topic index. k-means splits large topics, so similar clusters are then merged."""
        place_count = tfidf.shape[0]
        cluster_count = min(MAX_CLUSTER_COUNT, int(2 * place_count**0.5), place_count)
        seed = int(self.rng.integers(2**31))
        kmeans = MiniBatchKMeans(cluster_count, batch_size=4096, random_state=seed).fit(tfidf)
        centroids = l2_normalize(kmeans.cluster_centers_ + 1e-9)
        cluster_topics = fclusterdata(centroids, 1 - self.settings.likeness, "distance", "cosine", method="average")
        return np.asarray(np.unique(cluster_topics[kmeans.labels_], return_inverse=True)[1])

    def fit(self, likes: LikeDataset, budget: TimeBudget, checkpoint: Checkpoint) -> None:
        """Score a place by its topic's mentions divided by its rank in the topic, so that no topic fills a list."""
        texts = self.catalog.read_texts(*self.catalog.text_columns, "category")
        place_count = self.catalog.size - 1
        self.place_vectors = np.zeros((place_count, TOPIC_EMBEDDING_DIM + 1), np.float32)
        try:
            vectorizer = TfidfVectorizer(
                min_df=2, max_features=MAX_VOCABULARY_SIZE, token_pattern=r"[^\W\d]\w*", dtype=np.float32
            )
            tfidf = sp.csr_array(vectorizer.fit_transform(texts))
        except ValueError:
            logger.warning("No two places share a word in `name`, `description` or `category`, so there are no topics.")
            return
        topics = self._assign_topics(tfidf)
        is_eligible = self.catalog.read_column("open").to_numpy()
        membership = sp.csr_array((is_eligible.astype(np.float32), (topics, np.arange(place_count))))
        centroids = l2_normalize((membership @ tfidf).toarray())
        topic_count = len(centroids)
        rows, columns = tfidf.nonzero()
        products = tfidf[rows, columns] * centroids[topics[rows], columns]
        similarities = np.bincount(rows, products, place_count) * is_eligible
        ranks = pd.Series(similarities).groupby(topics).rank(method="first", ascending=False).to_numpy()
        topic_mentions = np.bincount(topics, similarities)
        self.place_vectors[:, -1] = np.log((topic_mentions[topics] + 1e-6) / ranks)
        self.place_vectors[:, :-1] = l2_normalize(self.rng.standard_normal((topic_count, TOPIC_EMBEDDING_DIM)))[topics]
        self.details["topics"] = topic_count
        self.report_metrics(0, {"topics": topic_count, "seconds": budget.elapsed_seconds})

    def fine_tune(self, likes: LikeDataset, cutoff_timestamp: int, budget: TimeBudget) -> None:
        """Do nothing, because this model does not use likes."""

    def build_servable(self) -> ServableModel:
        prior_only_query = np.eye(TOPIC_EMBEDDING_DIM + 1)[-1:]
        return ServableModel(RegionEncoder(prior_only_query), self.place_vectors, max_history=1)
