# One model for a shop's home page, product page, cart and campaigns, which follows the day's events.
name: storefront
data:
  source: events  # a folder, a Delta table, or kafka://host:9092/topic
  time: timestamp
  repeats: true
  events: {column: event, target: purchase}
  basket: orderId
  joins: [{source: items.csv, key: itemId, static: true}]
features:
  categorical: [userId, itemId, brand]
model: {type: auto, query: [userId], candidate: [itemId, brand]}
serving: {live: true, every: 1m, context: [page_brand]}
