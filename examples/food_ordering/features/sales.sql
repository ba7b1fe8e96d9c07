SELECT
    place_id,
    count(*) FILTER (WHERE timestamp >= :as_of - INTERVAL 7 DAY) AS orders_7d,
    avg(order_value) AS mean_order_value
FROM events
WHERE order_value IS NOT NULL
GROUP BY place_id
