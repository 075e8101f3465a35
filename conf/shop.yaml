# Two stages for a shop: four sources propose products, and a ranker orders them by what was known at the time.
name: shop
data:
  source: purchases.csv
  repeats: true
  joins: [{source: items.csv, key: itemId, static: true}]
candidates:
  query: userId
  item: itemId
  horizon: 14d
  from: [repeats, trending, neighbours, two_tower]
features:
  categorical: [brand]
  numeric: [price]
  counts: [{by: [userId, itemId]}, {by: [userId, brand]}, {by: userId}, {by: itemId}]
model: {type: dcn}
serving: {carry: [joins, past]}
