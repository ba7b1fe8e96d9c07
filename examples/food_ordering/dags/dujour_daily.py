"""dujour's daily Airflow DAG, with a gate and an export of the team's own."""

import pandas as pd
from airflow.sdk import task
from airflow.sdk.exceptions import AirflowFailException

import dujour
from dujour.dags import build_daily_dag, get_current_run

MIN_NDCG = 0.05


@task
def require_min_ndcg() -> float:
    """Stop the run unless the ranker reaches MIN_NDCG on the held-out days."""
    ndcg = get_current_run().read_offline_results()["ranker"]["scores"]["ndcg@10"]
    if ndcg < MIN_NDCG:
        raise AirflowFailException(f"The ranker's NDCG@10 is {ndcg:.3f}, below {MIN_NDCG}.")
    return ndcg


@task
def export_similar_restaurants() -> None:
    """Write the "You may also like" lists of the restaurant pages."""
    run = get_current_run()
    restaurants = pd.read_csv(run.workspace_directory / "data" / "restaurants.csv")
    workspace = dujour.open(run.workspace_directory)
    similar_restaurants = workspace.find_similar_places(restaurants.restaurant_id, k=3, filter="has_delivery")
    similar_restaurants["release"] = run.read_releases()["svd"]
    output_directory = run.workspace_directory / "exports"
    output_directory.mkdir(exist_ok=True)
    similar_restaurants.to_csv(output_directory / f"similar-{run.day}.csv", index=False)


dag = build_daily_dag(before_release=[require_min_ndcg], after_promote=[export_similar_restaurants])
