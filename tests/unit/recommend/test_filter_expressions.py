"""Tests `filter` expressions: their agreement with DuckDB, their refusals, and their cache."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from random import Random

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from dujour.core.answers import PlaceFilters
from dujour.core.errors import UsageError
from dujour.recommend import filter_cache, filter_evaluation
from dujour.recommend.catalog import Catalog, FeatureCutoff
from dujour.recommend.filter_parser import MAX_DEPTH, MAX_FILTER_LENGTH, parse_filter

PLACE_COUNT = 300
TIMEZONE = "Asia/Seoul"
TEXTS = ["Sushi", "sushi bar", "it's", "50%_off", "a\\b", "맛집", " ", "", "x'); --"]


def build_places():
    rng = Random(0)

    def sample_values(values):
        return [rng.choice([*values, None]) for _ in range(PLACE_COUNT)]

    return pa.table(
        {
            "place_id": [f"p{row}" for row in range(PLACE_COUNT)],
            "name": sample_values(TEXTS),
            "category": sample_values(["Cafe", "Cafe|Bar", "Barbecue"]),
            "region": sample_values(["north", "south"]),
            "kind": sample_values(["venue"]),
            "price": sample_values([-1.0, 0.0, 0.5, 2.0, 3.0]),
            "order": sample_values([0, 1, 2, 7]),
            "has_delivery": sample_values([True, False]),
            "date": sample_values([datetime(2026, 3, 19, hour, tzinfo=UTC) for hour in (14, 15, 16)]),
            "sales:total": sample_values([0, 3, 100]),
            "hourly_visits": [[1]] * PLACE_COUNT,
            "open": [row % 7 > 0 for row in range(PLACE_COUNT)],
            "private": [row % 11 == 0 for row in range(PLACE_COUNT)],
        }
    )


PLACES = build_places()


@pytest.fixture
def catalog():
    return Catalog.from_table(PLACES, cutoff=FeatureCutoff(0, TIMEZONE))


@pytest.fixture(scope="module")
def reference_db():
    with duckdb.connect() as db:
        db.execute(f"SET TimeZone = '{TIMEZONE}'")
        db.register("source", PLACES.append_column("row", pa.arange(0, PLACE_COUNT)))
        db.execute("CREATE TABLE places AS FROM source WHERE open AND NOT private")
        yield db


def select_reference_rows(db, text):
    return [row for (row,) in db.execute(f"SELECT row FROM places WHERE {text} ORDER BY row").fetchall()]


def select_rows(catalog, text):
    return catalog.filter_cache.find_rows(PlaceFilters(filter=text)).rows.tolist()


# For each symbol of a grammar, its terminal productions and its recursive ones. Operands are often not in
# parentheses, so that precedence is tested too.
GRAMMAR = {
    "number": (
        ["price", "PRICE", '"order"', '"sales:total"', "0", "2", ".5", "1e1", "-1", "NULL"],
        [
            *("{number} + {number}", "{number} - {number}", "{number} * {number}", "{number} / {number}"),
            *("{number} % 2", "({number})", "abs({number})", "round({number})", "floor({number})", "ceil({number})"),
            *("coalesce({number}, {number})", "least({number}, {number})", "greatest({number}, {number})"),
            *("length({text})", "try_cast({text} AS double)", "CASE WHEN {condition} THEN {number} ELSE 1 END"),
        ],
    ),
    "text": (
        ["name", "category", "region", *("'" + text.replace("'", "''") + "'" for text in TEXTS[:5]), "'north'"],
        ["lower({text})", "upper({text})", "trim({text})", "coalesce({text}, {text})", "(price)::varchar"],
    ),
    "pattern": (["'%s%'", "'S_shi'", "'%\\%'", "'__'", "'%Bar'", "'50!%%' ESCAPE '!'"], []),
    "comparison": (["=", "==", "<>", "!=", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM"], []),
    "negation": (["", "NOT"], []),
    "condition": (
        ["has_delivery", "price <= 2", "TRUE", "date >= '2026-03-20'", "date < TIMESTAMPTZ '2026-03-19 15:30:00Z'"],
        [
            *("{condition} AND {condition}", "{condition} OR {condition}", "{condition} AND NOT ({condition})"),
            *(
                "NOT {condition}",
                "({condition})",
                "({condition}) IS {negation} NULL",
                "has_delivery IS {negation} TRUE",
            ),
            *("{number} {comparison} {number}", "{text} {comparison} {text}", "price > 0 IS {negation} NULL"),
            *("price {negation} BETWEEN {number} AND {number}", "price {negation} IN ({number}, 2, {number})"),
            *("name {negation} IN ({text}, 'Sushi')", "{text} {negation} LIKE {pattern}", "{text} ILIKE {pattern}"),
            *("contains({text}, {text})", "starts_with({text}, {text})", "ends_with({text}, {text})"),
            "CASE region WHEN 'north' THEN {condition} END",
        ],
    ),
}


def generate_expression(rng, symbol, depth):
    class Expansions(dict):
        def __missing__(self, key):
            return generate_expression(rng, key, depth - 1)

    terminals, productions = GRAMMAR[symbol]
    is_recursive = productions and depth > 0 and rng.random() < 0.85
    return rng.choice(productions if is_recursive else terminals).format_map(Expansions())


def test_filter_selects_what_duckdb_selects(catalog, reference_db):
    rng = Random(0)
    distinct_results = set()
    for _ in range(400):
        text = generate_expression(rng, "condition", rng.randint(1, 4))
        expected_rows = select_reference_rows(reference_db, text)
        assert select_rows(catalog, text) == expected_rows, text
        distinct_results.add(tuple(expected_rows))
    assert len(distinct_results) > 50


@pytest.mark.parametrize(
    ("text", "reference_text"),
    [
        ("sales:total > 2", '"sales:total" > 2'),
        ("Sales.total>2", '"sales:total" > 2'),
        ("order=2 or price!=-1", '"order" = 2 OR price != -1'),
        ("list_contains(category, 'Bar')", "category = 'Cafe|Bar'"),
        ("NOT list_contains(category, 'Bar')", "category <> 'Cafe|Bar'"),
        ("date::date = DATE '2026-03-20'", "hour(date) < 2"),
        ("(" * MAX_DEPTH + "has_delivery" + ")" * MAX_DEPTH, "has_delivery"),
        ("abs(" * MAX_DEPTH + "price" + ")" * MAX_DEPTH + " = 1", "price = -1"),
        (f"place_id IN {tuple(f'p{row}' for row in range(1000))}", "true"),
        ("'" + "a" * 200 + "' NOT LIKE '" + "%a_" * 30 + "%b'", "true"),  # A backtracking matcher would not finish.
    ],
    ids=range(10),
)
def test_filter_accepts_documented_forms(catalog, reference_db, text, reference_text):
    assert select_rows(catalog, text) == select_reference_rows(reference_db, reference_text) != []


REFUSED_FRAGMENTS = [
    *("(SELECT true)", "(FROM places)", "EXISTS (SELECT 1)", "price IN (SELECT 1)", "price IN (VALUES (1))"),
    *("(WITH t AS (SELECT 1) FROM t)", "true UNION SELECT 1", "true; DROP TABLE places", "true; ", "(SHOW TABLES)"),
    *("read_text('places.csv') IS NULL", "getenv('HOME') = ''", "current_setting('threads') = 1", "version() = ''"),
    *('"getenv"(name) = name', "name.getenv() = ''", "main.lower(name) = ''", "current_user = ''", "error(name)"),
    *(
        "repeat(name, 1000000000) = ''",
        "range(1000000000) = []",
        "lpad(name, 2000000000, 'x') = ''",
        "name || name = ''",
    ),
    *(
        "regexp_matches(name, 'a')",
        "name ~ 'a'",
        "name SIMILAR TO 'a'",
        "name GLOB '*'",
        "random() < 1",
        "now() > date",
    ),
    *("sum(price) > 0", "row_number() OVER () = 1", "COLUMNS(*) IS NULL", "places IS NULL", "places.private", "#1 = 1"),
    *("list_transform([1], x -> x) = [1]", "{'a': 1}.a = 1", "price = ?", "price = $1", "price = :a", "@price = 1"),
    *("name = e'\\''", "name = $$a$$", "name = 'a' 'b'", "true -- comment\n", "true /* comment */", "name = '\0'"),
    *(
        "private",
        "bid > 0",
        "hourly_visits IS NULL",
        "name::json IS NULL",
        "name::int[] IS NULL",
        "(price, 1) = (1, 1)",
    ),
    *("name COLLATE nocase = ''", "price ** 99 > 1", "price = ANY([1])", "true) FROM places WHERE ((true"),
]


def test_hostile_text_is_refused_before_evaluation():
    rng = Random(0)
    column_names = filter_evaluation.list_filter_columns(PLACES)
    templates = ["{1}", "{0} AND {1}", "{1} OR {0}", "NOT ({1})", "CASE WHEN {0} THEN {1} END", "coalesce({0}, {1})"]
    for fragment in REFUSED_FRAGMENTS:
        for template in templates:
            text = template.format(generate_expression(rng, "condition", 2), rng.choice([fragment, fragment.upper()]))
            with pytest.raises(UsageError, match="`filter`"):
                parse_filter(text, column_names)


def test_mutated_text_is_refused_or_agrees_with_duckdb(catalog, reference_db):
    rng = Random(1)
    insertions = [*"'\"\\();,.:*-/$e0 \n\u00a0\u2019", "--", "/*", "''", " NOT ", " AS ", " IS ", " IN ", " END "]
    outcomes = []
    for _ in range(800):
        text = generate_expression(rng, "condition", 2)
        index = rng.randrange(len(text))
        text = text[:index] + rng.choice(insertions) + text[index + rng.randrange(2) :]
        try:
            rows = select_rows(catalog, text)
            expected_rows = select_reference_rows(reference_db, text)
        except UsageError:
            outcomes.append("refused")
        except duckdb.Error:  # Some spellings are valid only in a filter, such as `price!=-1`.
            outcomes.append("extension")
        else:
            assert rows == expected_rows, text
            outcomes.append("equal")
    assert min(outcomes.count("refused"), outcomes.count("equal")) > 50 > outcomes.count("extension")


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("prise < 2", "unknown column `prise`. Did you mean `price`?"),
        ('name = "Sushi"', "Write text in 'single quotes'"),
        ("bid > 1", "the column `bid`, which is not allowed"),
        ("price IN (SELECT 1)", "a subquery"),
        ("md5(name) = ''", "the function `md5`"),
        ("'Bar' IN category", "list_contains"),
        ("date > now()", "Pass a literal time"),
        ("price <", "syntax error"),
        ("name = 'a", "not closed"),
        ("price", "not boolean"),
        ("price = 'cheap'", "It reads `price` (double)"),
        ("name > 3", "It reads `name` (string)"),
        ("name = '" + "a" * MAX_FILTER_LENGTH + "'", "the limit is 10,000"),
        ("(" * 4000 + "true" + ")" * 4000, "nested more than 20"),
        ("CASE WHEN " * 21 + "true" + " THEN true END" * 21, "nested more than 20"),
        ("NOT " * 2000 + "true", "nested more than 20"),
        ("1" + "+1" * 4000 + "> 0", "the limit is 500"),
        ("(" * 19 + "true" + " BETWEEN false AND true)" * 19, "on the result of another"),
        ("cast(" * 19 + "price" + " as" * 19, "syntax error"),
        ("trim(" * 19 + "name name" + ")" * 19, "`filter`"),
        ("date '' + (" * 19 + "," + ")" * 19, "`filter`"),
    ],
    ids=range(21),
)
def test_invalid_filter_is_refused_quickly_with_cause(catalog, text, expected_text):
    start_seconds = time.process_time()
    with pytest.raises(UsageError) as error:
        select_rows(catalog, text)
    assert expected_text in str(error.value)
    assert time.process_time() - start_seconds < 2


def test_errors_do_not_depend_on_private_or_closed_places(catalog):
    template = "CASE WHEN place_id = '{}' THEN CAST(place_id AS int) = 1 END"
    with pytest.raises(UsageError, match="p1"):
        select_rows(catalog, template.format("p1"))
    assert select_rows(catalog, template.format("p11")) == select_rows(catalog, template.format("p7")) == []


def test_slow_filter_is_interrupted(monkeypatch):
    monkeypatch.setattr(filter_evaluation, "TIMEOUT_SECONDS", 0.05)
    places = pa.table({"name": pa.repeat("É" * 50, 200_000)})
    text = " OR ".join(f"name ILIKE '%{number}_%'" for number in range(100))
    with pytest.raises(UsageError, match="took more than"):
        filter_evaluation.evaluate_filter(text, places, np.ones(len(places), bool), "UTC")


def test_cache_evicts_least_recently_used_filter(monkeypatch, catalog):
    monkeypatch.setattr(filter_cache, "MAX_CACHE_BYTES", 50_000)
    filters = [PlaceFilters(filter=f"place_id <> 'p{number}'") for number in range(6)]
    first_rows = catalog.filter_cache.find_rows(filters[0])
    for other_filters in filters[1:]:
        catalog.filter_cache.find_rows(other_filters)
        assert catalog.filter_cache.find_rows(filters[0]) is first_rows
    assert [catalog.filter_cache.is_cached(item) for item in filters] == [True, False, False, False, True, True]


def test_new_filter_is_evaluated_once_and_blocks_no_other_filter(monkeypatch, catalog):
    evaluated_texts = []
    has_started, may_finish = threading.Event(), threading.Event()

    def evaluate_slowly(text, *arguments):
        evaluated_texts.append(text)
        if text == "price > 1":
            has_started.set()
            assert may_finish.wait(60)
        return filter_evaluation.evaluate_filter(text, *arguments)

    monkeypatch.setattr(filter_cache, "evaluate_filter", evaluate_slowly)
    select_rows(catalog, "true")
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(select_rows, catalog, "price > 1") for _ in range(3)]
        assert has_started.wait(60)
        assert select_rows(catalog, "has_delivery")
        may_finish.set()
    assert futures[0].result() == futures[2].result() != []
    assert evaluated_texts == ["true", "price > 1", "has_delivery"]
