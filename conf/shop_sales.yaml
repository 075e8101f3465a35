# Quantiles of each product's daily sales, from a till's log. A day with no row had no sales.
name: shop_sales
workspace: work
data:
  source: transactions.csv
  joins:
    - {source: products.csv, key: product, static: true}
    - {source: holidays.csv, key: time}
series:
  id: product
  time: time
  target: units
  frequency: D
  season: 7
  horizon: 14
  aggregate: sum
  gaps: zero
  quantiles: [0.1, 0.5, 0.9]
  future: [holiday]
  static: [department]
  categorical: [holiday, department]
model: {type: nhits}
